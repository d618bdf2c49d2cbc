"""Methods laid out on one model: their sites, and the stage for each pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, Objective, Run
from torchdrop.engine.method.sites import ReplacingSite, Site
from torchdrop.engine.scope import Mode
from torchdrop.engine.stage import Stage
from torchdrop.errors import TorchdropError


def _own_dropout(stage: Stage, module: Any, _forward: Any, input: Tensor) -> Tensor:
    return stage.own_dropout(input, module.p if module.training else 0.0, module.inplace)


class Layout:
    """Changes nothing in the model. ``problems`` says why the methods do not fit, if so."""

    def __init__(self, anatomy: Anatomy, noises: Sequence[Noise], objective: Objective) -> None:
        self.anatomy = anatomy
        self.objective = objective
        self.problems: list[str] = []
        self.caveats: list[str] = []
        self.has_misfit = False
        self._modes: defaultdict[nn.Module, Mode] = defaultdict(Mode)
        claims: dict[tuple[str, str], tuple[Site, Noise]] = {}
        for method in noises:
            for noise in method._parts():
                for site in self._sites_of(method, noise):
                    self._claim(claims, site, noise)
        self.sites = [site for site, _ in claims.values()]
        if objective._regularises and not self.problems and not self._has_noise():
            name = type(objective).__name__
            self.problems.append(
                f"{name} compares sub-models, but nothing would drop: {anatomy.name} has no noise "
                f"of its own above 0, and none was added. Give a rate, as in {name}(p=0.1), "
                "or add a noise."
            )

    def _sites_of(self, method: Noise, noise: Noise) -> list[Site]:
        name = method._label
        label = name if method is noise else f"{name}'s {noise._label}"
        try:
            sites = noise._sites(self.anatomy)
            caveat = noise._caveat(self.anatomy, sites) if sites else None
        except TorchdropError as error:
            self.problems.append(str(error))
            return []
        if not sites:
            self.has_misfit = True
            narrowed = noise.target is not None or noise.exclude is not None
            where = " within its target= and exclude=." if narrowed else "."
            way_out = f" If it has one, name it: {noise._label}(target='path.to.module')."
            self.problems.append(
                f"{label} found no {noise._needs} in {self.anatomy.name}{where}"
                + method._without(noise)
                + ("" if narrowed else way_out)
            )
        if caveat:
            self.caveats.append(caveat)
        for site in sites:
            site.method = name.lower()
        return sites

    def _claim(
        self, claims: dict[tuple[str, str], tuple[Site, Noise]], site: Site, noise: Noise
    ) -> None:
        """Of two noises that want one site, the one with a target has it."""
        key = (site.kind, site.path)
        rival_site, rival = claims.get(key, (site, noise))
        if rival_site is site or (noise.target is not None and rival.target is None):
            claims[key] = (site, noise)
        elif (noise.target is None) == (rival.target is None):
            problem = (
                f"{rival_site.method} and {site.method} both set the rate of the same "
                f"{site.kind} sites. Keep one of them, or part them with target= or exclude=."
            )
            if problem not in self.problems:
                self.problems.append(problem)

    def _has_noise(self) -> bool:
        # A rate that was set to 0 on purpose counts: it may be one end of a sweep.
        return bool(self.sites) or self.anatomy.own.is_active

    @property
    def changes_nothing(self) -> bool:
        return not self.sites and type(self.objective) is Default

    @property
    def head_site(self) -> Site | None:
        """The site that depends on a guess at the last linear layer."""
        replacing = (site for site in self.sites if isinstance(site, ReplacingSite))
        return next((site for site in replacing if site.part is self.anatomy.head), None)

    @property
    def effective_sites(self) -> list[Site]:
        """The sites, less the general ones that a more specific one replaces."""
        covered = {path for site in self.sites for path in site.covers}
        covered.update(knob.path for site in self.sites for knob in site.silences)
        return [site for site in self.sites if not (site.is_own and site.path in covered)]

    def stage(self, run: Run, progress: float, *, forced: bool = False) -> Stage:
        """``forced`` turns the noise on in modules that are in eval mode."""
        model = self.anatomy.model
        on_cpu = next(model.parameters(), Tensor()).is_cpu
        stage = Stage(
            noisy=run.noisy and not self.objective._head_only, on_cpu=on_cpu, modes=self._modes
        )
        if self.changes_nothing and not forced:
            return stage
        stage.norms = self.anatomy.own.statistics
        stage.moves_statistics = run.moves_statistics
        if stage.noisy:
            self._keep_own_noise(stage, forced)
        else:
            self._silence_own_noise(stage)
        if run.noisy:
            # The model's own rates first, so that a more specific site has the last word.
            for site in sorted(self.sites, key=lambda site: not site.is_own):
                rate = site.rate(progress)
                if (rate > 0 or site.acts_at_zero) and (forced or site.part.module.training):
                    for knob in site.silences:
                        stage.assign(knob.store, knob.key, 0.0)
                    site.install(stage, rate)
        return stage

    def rehearsal(self) -> Stage:
        """A dense pass that leaves no trace, for a call whose result will be thrown away."""
        return self.stage(Run(noisy=False), 0.0, forced=True)

    def _keep_own_noise(self, stage: Stage, forced: bool) -> None:
        own = self.anatomy.own
        for part in own.dropouts:
            stage.wrap(part.module, partial(_own_dropout, stage, part.module))
        for part in own.functional:
            stage.scope(part.module)
        for attention in self.anatomy.attentions:
            stage.scope(attention.part.module, attends=True)
        if forced:
            # In eval mode, torch's Transformer layers take a fused path that skips their children.
            layers = [layer.part for layer in self.anatomy.layers]
            for part in [*own.readers, *layers, *(a.part for a in self.anatomy.attentions)]:
                stage.assign(vars(part.module), "training", True)

    def _silence_own_noise(self, stage: Stage) -> None:
        # Not model.eval(): that would also freeze BatchNorm and turn checkpointing off.
        own = self.anatomy.own
        for knob in own.knobs:
            stage.assign(knob.store, knob.key, 0.0)
        for part in own.stateless:
            stage.assign(vars(part.module), "training", False)
        for part in own.functional:
            stage.scope(part.module).rate = 0.0

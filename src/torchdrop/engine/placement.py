"""Decides where each method acts on one model, and builds the patch for each pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from torchdrop.engine.anatomy import patterns
from torchdrop.engine.anatomy.origin import package_of
from torchdrop.engine.anatomy.own_noise import is_plain_dropout
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.anatomy.patterns import is_within, within_any
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.loss import embeddings, fused_head
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Default, Objective, Pass
from torchdrop.engine.method.rates import Schedule, peak_rate
from torchdrop.engine.method.sites import ArgumentSite, DropoutSite, Site
from torchdrop.engine.patching import common_start, masks
from torchdrop.engine.patching.carried_state import CarriedState
from torchdrop.engine.patching.intercept import WITHOUT_FUSED_DROPOUT, Mode
from torchdrop.engine.patching.patch import CHECKPOINT, Patch
from torchdrop.engine.recording import is_recorded, refuse_recording
from torchdrop.errors import TorchdropError

_Claims = dict[tuple[str, str], tuple[Site, Noise]]


def _select_sites(noise: Noise, view: ModelView) -> list[Site]:
    """The sites of a noise, after its ``target`` and ``exclude``."""
    owner, paths = noise.display_name, list(view.parts)
    sites = list(noise.find_sites(view))
    if noise.target is not None:
        targets = patterns.select(owner, "target", noise.target, paths)
        sites = [site for site in sites if within_any(site.path, targets)]
        # A noise that finds its own kind of site has not said what to do at any other module.
        kind = type(noise)
        extends = kind.sites_at is not Noise.sites_at or kind.find_sites is Noise.find_sites
        # Innermost first, so that a module and its parent do not both become sites.
        for path in reversed(targets):
            if extends and not any(is_within(site.path, path) for site in sites):
                for part in view.parts[path].called_parts():
                    sites += noise.sites_at(view, part)
        order = {path: index for index, path in enumerate(paths)}
        sites.sort(key=lambda site: order[site.part.path])
    excluded = patterns.select(owner, "exclude", noise.exclude, paths)
    return [site for site in sites if not within_any(site.path, excluded)]


def _keep_mode(module: nn.Module, training: bool, train: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = train(*args, **kwargs)
    module.training = training
    return result


def _in_mode(module: nn.Module, training: bool, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, module.training = module.training, training
    try:
        return forward(*args, **kwargs)
    finally:
        module.training = before


class Placement:
    """The sites of some methods on one model. Making one changes nothing in the model.

    Attributes:
        problems: Why the methods do not fit, if they do not.
        warnings: Where they fit only in part.
        lacks_sites: Whether a noise found no site at all.
        regularizes: Whether the objective changes the loss, so that a step needs one.
        changes_nothing: Whether the model trains exactly as it would without torchdrop.
    """

    def __init__(self, view: ModelView, noises: Sequence[Noise], objective: Objective) -> None:
        self.view = view
        self.noises = tuple(noises)
        self.objective = objective
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.lacks_sites = False
        self._strength = 1.0
        self._modes: defaultdict[nn.Module, Mode] = defaultdict(Mode)
        self._methods: dict[MethodType, MethodType] = {}
        claims: _Claims = {}
        self._of_objective: set[Site] = set()
        for method in noises:
            for field, noise in method.component_noises().items():
                for site in self._sites_of(method, noise, field):
                    self._claim(claims, site, noise)
                    if method in objective.own_noises():
                        self._of_objective.add(site)
        self.sites = [site for site, _ in claims.values()]
        self._kept: dict[tuple[Any, ...], tuple[tuple[Any, ...], Patch]] = {}
        self._checkpointable = [vars(part.module) for part in view.parts.values() if part.children]
        # A site of the user's may record other changes for each pass.
        methods = {method for s in self.sites for method in (type(s).install, type(s).prepare)}
        self._installs_alike = all(package_of(method) == "torchdrop" for method in methods)
        self.is_scheduled = any(isinstance(site.p, Schedule) for site in self.sites)
        self.can_replay_backbone: bool | None = None
        """What the latest eager step found, if its passes asked to share the backbone."""
        self.regularizes = not isinstance(objective, Default)
        self.changes_nothing = not self.sites and type(objective) is Default
        # The model's own rates go first, so that a more specific site has the last word.
        self._in_install_order = sorted(self.sites, key=lambda site: not site.is_own_noise)
        self._refuse_flex_attention()
        # A rate that was set to 0 on purpose counts as noise: it may be one end of a sweep.
        if self.regularizes and not (self.problems or self.sites or view.own_noise.is_active):
            name = type(objective).__name__
            self.problems.append(
                f"{name} compares sub-models, but nothing would drop: {view.name} has no noise "
                f"of its own above 0, and none was added. Give a rate, as in {name}(p=0.1), "
                "or add a noise."
            )

    def _refuse_flex_attention(self) -> None:
        if self.view.config("_attn_implementation") != "flex_attention":
            return
        parts = {attention.part for attention in self.view.attentions}
        for site in self.sites:
            is_rate = site.is_own_noise and not parts.isdisjoint((site.part, site.part.parent))
            if (is_rate or site.kind == "attention") and peak_rate(site.p) > 0:
                self.problems.append(
                    f"{site.noise_name} would drop attention weights at {site.path!r}, which "
                    "flex_attention cannot do. Load the model with attn_implementation='sdpa', or "
                    "leave attention out with exclude=."
                )
                return

    def _sites_of(self, method: Noise, noise: Noise, field: str) -> list[Site]:
        try:
            sites = _select_sites(noise, self.view)
            warning = noise.review_sites(self.view, sites) if sites else None
        except TorchdropError as error:
            self.problems.append(str(error))
            return []
        if not sites:
            self.lacks_sites = True
            self.problems.append(self._no_sites_message(method, noise, field))
        if warning:
            self.warnings.append(warning)
        for site in sites:
            site.noise_name = method.display_name
        return sites

    def _no_sites_message(self, method: Noise, noise: Noise, field: str) -> str:
        name, is_component = method.display_name, method is not noise
        narrowed = noise.target is not None or noise.exclude is not None
        message = f"{name}'s {noise.display_name}" if is_component else name
        message += f" found no {noise.looks_for} in {self.view.name}"
        message += " within its target= and exclude=." if narrowed else "."
        if is_component:
            message += f" {name}({field}=0) leaves that part out."
        if not narrowed:
            message += f" If it has one, name it: {noise.display_name}(target='path.to.module')."
        return message

    def _claim(self, claims: _Claims, site: Site, noise: Noise) -> None:
        """Of two noises that want one site, the one with a target gets it."""
        key = (site.kind, site.path)
        rival_site, rival = claims.get(key, (site, noise))
        if rival_site is site or (noise.target is not None and rival.target is None):
            claims[key] = (site, noise)
        elif (noise.target is None) == (rival.target is None):
            problem = (
                f"{rival_site.noise_name.lower()} and {site.noise_name.lower()} both set the rate "
                f"of the same {site.kind} sites. Remove one, or give them different modules with "
                "target= or exclude=."
            )
            if problem not in self.problems:
                self.problems.append(problem)

    def set_strength(self, strength: float) -> None:
        self._strength = strength
        for site in self.sites:
            site.strength = strength

    @property
    def head_site(self) -> Site | None:
        """The site that depends on a guess at the last linear layer."""
        replacing = (site for site in self.sites if isinstance(site, DropoutSite))
        return next((site for site in replacing if site.part is self.view.head), None)

    @cached_property
    def quiet_parts(self) -> list[Part]:
        """The largest modules that hold no noise, outside those that hold a site or a layer.

        There are none if they are all so small that sharing them would cost more than it saves.
        Nor are there if any module is unproved, since it may change the state of the others.
        """
        if self.view.unproved:
            return []
        own, placed = self.view.own_noise, {site.part for site in self.sites}
        noisy = placed.union(own.readers, own.dropouts, (rate.part for rate in own.rates))
        closed = {site.part for site in self.sites if not isinstance(site, ArgumentSite)}
        closed -= {site.part for site in self.sites if site.is_own_noise}
        closed.update(layer.part for layer in self.view.layers)
        closed.update(attention.part for attention in self.view.attentions)

        def within(part: Part) -> Iterator[Part]:
            for child in (called for c in part.children for called in c.called_parts()):
                if noisy.isdisjoint(child.walk()):
                    yield child
                elif child not in closed:
                    yield from within(child)

        found = [] if self.view.root in closed else list(within(self.view.root))
        inside = (inner for part in found if part is not self.view.head for inner in part.walk())
        return found if any(map(common_start.is_worth_sharing, inside)) else []

    @cached_property
    def carried_state(self) -> CarriedState:
        return CarriedState([part.module for part in self.view.root.walk() if part.is_own_code])

    @property
    def effective_sites(self) -> list[Site]:
        """The sites, less the general ones that a more specific one replaces."""
        replaced = {path for site in self.sites for path in site.overrides}
        replaced.update(rate.path for site in self.sites for rate in site.replaces)
        return [site for site in self.sites if not (site.is_own_noise and site.path in replaced)]

    def untouched_rates(self) -> list[float]:
        """The values above 0 among the model's own rates that no site sets or replaces."""
        taken = {site.path for site in self.sites if site.is_own_noise}
        taken.update(path for site in self.sites for path in site.overrides)
        taken.update(rate.path for site in self.sites for rate in site.replaces)
        own = (rate for rate in self.view.rates if rate.path not in taken)
        values = {rate.meaning.stored(rate.value, 0) for rate in own}
        return sorted(values - {0})

    def patch(
        self,
        step: Pass,
        progress: float,
        *,
        updates_statistics: bool,
        forced: bool,
        is_searched: bool,
    ) -> Patch:
        """Return the patch for one pass. On tested classes, each kind of pass is built once.

        Args:
            forced: Set the noise on or off whatever mode a module is in, or is put in meanwhile.
            is_searched: Whether such a pass has shown where the model's own dropouts are. The
                patch then leaves alone those that no site has to do with.
        """
        first = self.view.first_parameter
        replaces_kernels = first is None or first.device.type in WITHOUT_FUSED_DROPOUT
        is_on_cpu, is_searched = (
            first is None or masks.has_fast_path(first),
            is_searched and not forced,
        )
        flags = (updates_statistics, forced, is_searched, replaces_kernels, is_on_cpu)
        if not (self.view.is_tested and is_searched and self._installs_alike) or is_recorded():
            return self._build(step, progress, *flags)
        kind = (step.noisy, step.shares_backbone, step.own_noises, flags)
        state = (
            progress if self.is_scheduled else None,
            self._strength,
            [site.part.module.training for site in self.sites],
            fused_head.backbone_of(self.view),
            [CHECKPOINT in attributes for attributes in self._checkpointable],
        )
        kept = self._kept.get(kind)
        if kept is not None and kept[0] == state:
            kept[1].inputs = {}
            return kept[1]
        patch = self._build(step, progress, *flags)
        if patch.can_be_kept:
            patch.keep()
            self._kept[kind] = (state, patch)
        return patch

    def _build(
        self,
        step: Pass,
        progress: float,
        updates_statistics: bool,
        forced: bool,
        is_searched: bool,
        replaces_kernels: bool,
        is_on_cpu: bool,
    ) -> Patch:
        own, untouched = self.view.own_noise, self.changes_nothing and not forced
        is_traced = torch.compiler.is_compiling()  # and would depend on what eager passes cache
        patch = Patch(
            defaultdict(Mode) if is_traced else self._modes,
            {} if is_traced else self._methods,
            [] if untouched else own.running_norms,
            own_noise=step.noisy and not step.shares_backbone,
            replaces_kernels=replaces_kernels,
            updates_statistics=updates_statistics,
            is_forced=forced,
            is_on_cpu=is_on_cpu,
            has_fixed_path=self.view.is_tested and is_searched,
        )
        if untouched:
            return patch
        patch.own_dropout.is_scheduled = self.is_scheduled
        if not patch.own_dropout.enabled:
            self._silence_own_noise(patch, forced)
        elif forced:
            # In eval mode, torch's Transformer layers take a fused path that skips their children.
            blocks = [x.part for x in self.view.layers] + [x.part for x in self.view.attentions]
            self._hold_mode(patch, [*own.readers, *blocks], training=True)
        if self.regularizes and self.objective.needs_logits and self.view.embedder is not None:
            patch.wrap(self.view.embedder, partial(embeddings.record, patch), in_backward=False)
        for site in self.sites:
            if forced or site.part.module.training:
                site.prepare(patch)
        if step.noisy:
            left_out = set() if step.own_noises else self._of_objective
            sites = [site for site in self._in_install_order if site not in left_out]
            self._install(sites, patch, progress, forced)
            if (head := self.head_site) is not None and head not in left_out:
                self._reach_fused_head(head, patch, head.rate(progress))
        if patch.own_dropout.enabled:
            self._run_own_dropout(patch, is_searched)
        if patch.is_recorded and any(patch.rates.get(rate, rate.value) for rate in own.layer_drops):
            refuse_recording(
                f"{self.view.name} draws in Python which layers to skip. Add td.LayerDrop, which "
                "takes the place of its layerdrop, or set that to 0."
            )
        return patch

    def _reach_fused_head(self, site: Site, patch: Patch, rate: float) -> None:
        if not masks.is_zero(rate) and (backbone := fused_head.backbone_of(self.view)) is not None:
            drop = partial(site.call, patch, rate, lambda features: features)
            patch.wrap(backbone, partial(fused_head.with_dropped_features, patch, drop))

    def _install(self, sites: list[Site], patch: Patch, progress: float, forced: bool) -> None:
        for site in sites:
            rate = site.rate(progress)
            if (site.acts_at_zero or not masks.is_zero(rate)) and (
                forced or site.part.module.training
            ):
                for own in site.replaces:
                    patch.set_rate(own, 0.0)
                site.install(patch, rate)

    def _run_own_dropout(self, patch: Patch, is_searched: bool) -> None:
        """Take over the model's dropouts: all of them, or only those that a site replaces."""
        own, dropout = self.view.own_noise, patch.own_dropout
        speeds_up = dropout.replaces_kernels and not patch.is_recorded
        if is_searched and not (
            speeds_up or dropout.is_tracked or self.is_scheduled or patch.interceptions
        ):
            for module in dict.fromkeys(dropout.tracked):
                if is_plain_dropout(module):
                    patch.run_own_dropout(module)
                else:
                    patch.intercept(module, methods=own.observed_methods.get(module, ()))
            return
        for part in own.functional:
            patch.intercept(part.module, methods=own.observed_methods.get(part.module, ()))
        for part in own.dropouts:
            patch.run_own_dropout(part.module)
        for attention in self.view.attentions:
            patch.intercept(attention.part.module, attention=True)

    def _silence_own_noise(self, patch: Patch, forced: bool) -> None:
        # Not model.eval(): that would also freeze BatchNorm and turn checkpointing off.
        own = self.view.own_noise
        for part in own.hard_coded if patch.has_fixed_path else own.functional:
            methods = own.observed_methods.get(part.module, ())
            patch.intercept(part.module, methods=methods).rate = 0.0
        for rate in own.rates:
            patch.set_rate(rate, 0.0)
        if forced:
            self._hold_mode(patch, own.stateless, training=False)
        else:
            for part in own.stateless:
                patch.set(part.module, "training", False)

    def _hold_mode(self, patch: Patch, parts: list[Part], *, training: bool) -> None:
        """Keep modules in one mode, even if a framework's loop calls ``eval()`` or ``train()``."""
        for part in dict.fromkeys(parts):
            patch.set(part.module, "training", training)
            if part.parent is not None:
                patch.wrap(part.module, partial(_keep_mode, part.module, training), method="train")
            else:  # the model's own flag must still show what mode the user last asked for
                patch.wrap(part.module, partial(_in_mode, part.module, training))

    def add_observed_dropout(
        self, part: Part, methods: tuple[str, ...], elementwise: bool, patch: Patch, progress: float
    ) -> None:
        """Take in a functional dropout that a pass has just met, for that pass and later ones."""
        self.view.own_noise.add_observed(part, methods, elementwise)
        interception = patch.intercept(part.module, methods=methods)
        self.take_in(part, patch, progress)
        if not patch.own_dropout.enabled:
            interception.rate = 0.0

    def take_in(self, part: Part, patch: Patch, progress: float) -> list[Site]:
        """Place the noises again, now that a module has shown noise of its own.

        Returns:
            The new sites, which act in this pass already.
        """
        self._kept.clear()
        known = {(site.kind, site.path) for site in self.sites}
        again = Placement(self.view, self.noises, self.objective).sites
        new = [s for s in again if s.is_own_noise and (s.kind, s.path) not in known]
        # Dropout that was added since the model seemed to have none must not stay on top of it.
        wanted = {(site.kind, site.path) for site in again}
        for site in self.sites:
            if (site.kind, site.path) not in wanted:
                site.is_withdrawn = site.fired = True
        self.sites = [site for site in self.sites if not site.is_withdrawn] + new
        self._in_install_order = new + [s for s in self._in_install_order if not s.is_withdrawn]
        self.is_scheduled |= any(isinstance(site.p, Schedule) for site in new)
        self.set_strength(self._strength)
        if patch.own_dropout.enabled:
            self._install(new, patch, progress, forced=True)
            self._hold_mode(patch, [part] if patch.is_forced else [], training=True)
        return new

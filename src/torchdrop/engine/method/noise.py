"""The base of every noise."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from torchdrop.engine.anatomy import Anatomy
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.method import patterns
from torchdrop.engine.method.patterns import Patterns, is_within, within_any
from torchdrop.engine.method.rates import Rate, check_rate
from torchdrop.engine.method.sites import OutputSite, Site
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Noise:
    """What is dropped, and where. A subclass is a frozen dataclass with a rate ``p``.

    >>> @dataclass(frozen=True)
    ... class Jitter(td.Noise):
    ...     p: float = 0.1
    ...     def matches(self, module): return isinstance(module, nn.LayerNorm)
    ...     def drop(self, x, rate): return x * (1 + rate * torch.randn_like(x))

    Args:
        target: Act only within the modules that these patterns match. Where such a module holds
            no site that the noise knows, the module itself becomes one.
        exclude: Never act within the modules that these patterns match.
    """

    _: KW_ONLY
    target: Patterns = None
    exclude: Patterns = None

    _needs = "module that it matches"
    """What the noise looks for, to say so when a model has none."""

    @property
    def _label(self) -> str:
        """The name by which the user knows this noise."""
        return type(self).__name__

    def __post_init__(self) -> None:
        owner = self._label
        for name in ("target", "exclude"):
            object.__setattr__(self, name, patterns.normalise(owner, name, getattr(self, name)))
        if hasattr(self, "p"):
            check_rate(owner, "p", self.p)

    def matches(self, module: nn.Module) -> bool:
        """Whether to drop from this module's output."""
        return False

    def drop(self, x: Tensor, rate: float) -> Tensor:
        """Return ``x`` with noise at ``rate``, drawn from torch's generators. Leave ``x`` as is."""
        raise NotImplementedError

    @property
    def _rate(self) -> Rate:
        return self.p  # type: ignore[attr-defined]

    def _parts(self) -> list[Noise]:
        """The noises that this one stands for."""
        return [self]

    def _without(self, part: Noise) -> str:
        """A sentence on how to leave out one of those."""
        return ""

    def _find(self, anatomy: Anatomy) -> list[Site]:
        """The sites that the noise finds by itself."""
        if not hasattr(self, "p") or type(self).drop is Noise.drop:
            raise TorchdropError(
                f"{type(self).__name__} needs a field `p` and a method `drop(self, x, rate)`."
            )
        matching = [part for part in anatomy.root.walk() if self.matches(part.module)]
        return [site for part in matching for site in self._at(anatomy, part)]

    def _at(self, anatomy: Anatomy, part: Part) -> list[Site]:
        """The sites at a module that ``target`` names and ``_find`` did not."""
        return [OutputSite(type(self).__name__.lower(), part, self._rate, self.drop)]

    def _caveat(self, anatomy: Anatomy, sites: list[Site]) -> str | None:
        """A warning, where the noise fits only in part. May raise instead."""
        return None

    def _sites(self, anatomy: Anatomy) -> list[Site]:
        owner, paths = self._label, list(anatomy.parts)
        sites = self._find(anatomy)
        if self.target is not None:
            targets = patterns.select(owner, "target", self.target, paths)
            sites = [site for site in sites if within_any(site.path, targets)]
            # Innermost first, so that a module and its parent do not both become sites.
            for path in reversed(targets):
                if not any(is_within(site.path, path) for site in sites):
                    sites += self._called(anatomy, anatomy.parts[path])
            order = {path: index for index, path in enumerate(paths)}
            sites.sort(key=lambda site: order[site.part.path])
        excluded = patterns.select(owner, "exclude", self.exclude, paths)
        return [site for site in sites if not within_any(site.path, excluded)]

    def _called(self, anatomy: Anatomy, part: Part) -> list[Site]:
        """A list of modules is never called itself, so a target that names one means its items."""
        if isinstance(part.module, nn.ModuleList | nn.ModuleDict):
            return [site for child in part.children for site in self._called(anatomy, child)]
        return self._at(anatomy, part)

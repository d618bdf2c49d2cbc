"""The base class of every noise."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from torchdrop.engine.anatomy import patterns
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.anatomy.patterns import Patterns
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.method.rates import validate_rate
from torchdrop.engine.method.sites import OutputSite, Site
from torchdrop.errors import TorchdropError


@dataclass(frozen=True)
class Noise:
    """Says what is dropped, and where. A subclass is a frozen dataclass with a rate ``p``.

    To act on modules' outputs, override ``matches`` and ``drop``:

    >>> @dataclass(frozen=True)
    ... class Jitter(td.Noise):
    ...     p: float = 0.1
    ...     def matches(self, module): return isinstance(module, nn.LayerNorm)
    ...     def drop(self, x, rate): return x * (1 + rate * torch.randn_like(x))

    To act anywhere else, override ``find_sites`` and ``sites_at``, with ``torchdrop.extend``.

    Args:
        target: Act only within the modules that these patterns match. Where such a module holds
            no site that the noise knows, the module itself becomes one.
        exclude: Never act within the modules that these patterns match.

    Attributes:
        looks_for: What the noise needs in a model, for the error if there is none.

    Raises:
        TorchdropError: If ``p`` is no rate, or a pattern is no string.
    """

    _: KW_ONLY
    target: Patterns = None
    exclude: Patterns = None

    looks_for = "module that it matches"

    @property
    def display_name(self) -> str:
        """The name that messages give this noise."""
        return type(self).__name__

    def __post_init__(self) -> None:
        owner = self.display_name
        for name in ("target", "exclude"):
            object.__setattr__(self, name, patterns.normalise(owner, name, getattr(self, name)))
        if hasattr(self, "p"):
            validate_rate(owner, "p", self.p)

    def matches(self, module: nn.Module) -> bool:
        """Whether to drop from this module's output."""
        return False

    def drop(self, x: Tensor, rate: float) -> Tensor:
        """Return ``x`` with noise at ``rate``, drawn from torch's generators. Leave ``x`` as is."""
        raise NotImplementedError

    def find_sites(self, model: ModelView) -> list[Site]:
        """Return the sites in a model. ``target`` and ``exclude`` are applied afterwards."""
        overrides_sites = type(self).sites_at is not Noise.sites_at
        if not hasattr(self, "p") or not (overrides_sites or type(self).drop is not Noise.drop):
            raise TorchdropError(
                f"{type(self).__name__} needs a field `p` and a method `drop(self, x, rate)`."
            )
        matching = [part for part in model.root.walk() if self.matches(part.module)]
        return [site for part in matching for site in self.sites_at(model, part)]

    def sites_at(self, model: ModelView, part: Part) -> list[Site]:
        """Return the sites at a module that ``target`` names, and that holds none yet."""
        if not hasattr(self, "p") or type(self).drop is Noise.drop:
            return []
        return [OutputSite(type(self).__name__.lower(), part, self.p, self.drop)]

    def review_sites(self, model: ModelView, sites: list[Site]) -> str | None:
        """See the sites that ``target`` and ``exclude`` have left, to adjust or refuse them.

        Returns:
            A warning for the user, if the noise fits the model only in part.
        """
        return None

    def component_noises(self) -> dict[str, Noise]:
        """For a noise that combines others: each of them, by the field that holds its rate."""
        return {"p": self}

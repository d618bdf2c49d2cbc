"""``td.prune``: a shallower copy of a model that was trained with LayerDrop."""

from torchdrop.pruning.stacks import prune

__all__ = ["prune"]

"""Built-in models that train from nothing."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError, suggest
from torchdrop.tasks.task import Recipe

# Width, layers, heads, feed-forward width, learning rate.
_VITS = {
    "scratch/vit": (96, 4, 4, 192, 1e-3),
    "scratch/vit-tiny": (192, 12, 3, 768, 5e-4),
    "scratch/vit-small": (384, 12, 6, 1536, 3e-4),
    "scratch/vit-base": (768, 12, 12, 3072, 1e-4),
}


def is_scratch(name: str) -> bool:
    """Whether ``name`` is built in. A near miss is an error, unless a folder has that name."""
    if name in _VITS or not name.startswith("scratch/") or Path(name).is_dir():
        return name in _VITS
    raise TorchdropError(
        f"There is no built-in model {name!r}.{suggest(name, _VITS)} "
        f"The built-in models are: {', '.join(_VITS)}."
    )


def build_vit(name: str, side: int, head: dict[str, Any]) -> tuple[Any, Any, Recipe]:
    """Return a ViT for images about ``side`` pixels wide, its processor and its recipe."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    width, layers, heads, inner, lr = _VITS[name]
    patch = min(16, max(2, round(side / 8)))
    size = patch * max(2, round(min(side, 224) / patch))
    config = ViTConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=inner,
        hidden_dropout_prob=0.1,
        image_size=size,
        patch_size=patch,
        # The usual 0.02 suits a width of 768, and starts a narrow model too close to zero.
        initializer_range=0.02 * (768 / width) ** 0.5,
        **head,
    )
    processor = ViTImageProcessor(size={"height": size, "width": size})
    recipe = Recipe(lr=lr, epochs=30, batch_size=64, weight_decay=0.05)
    return ViTForImageClassification(config), processor, recipe

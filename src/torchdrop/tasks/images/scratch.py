"""The built-in image models."""

from __future__ import annotations

from typing import Any

from torchdrop.tasks.common.defaults import TrainingDefaults

# Width, layers, heads, feed-forward width, learning rate.
_VITS = {
    "scratch/vit": (96, 4, 4, 192, 1e-3),
    "scratch/vit-tiny": (192, 12, 3, 768, 5e-4),
    "scratch/vit-small": (384, 12, 6, 1536, 3e-4),
    "scratch/vit-base": (768, 12, 12, 3072, 1e-4),
}
# Channels in the first stage.
_RESNETS = {"scratch/resnet18": 64, "scratch/resnet18-half": 32, "scratch/resnet18-quarter": 16}
IMAGE_MODELS = (*_VITS, *_RESNETS)
LARGEST_SIDE = 224
_LARGEST_FOR_CIFAR_STEM = 64


def build_image_model(
    name: str, side: int, head: dict[str, Any]
) -> tuple[Any, Any, TrainingDefaults]:
    """Return a model for images about ``side`` pixels wide, its processor and its defaults."""
    from transformers import ViTImageProcessor

    model, size, defaults = (_vit if name in _VITS else _resnet)(name, side, head)
    return model, ViTImageProcessor(size={"height": size, "width": size}), defaults


def _vit(name: str, side: int, head: dict[str, Any]) -> tuple[Any, int, TrainingDefaults]:
    from transformers import ViTConfig, ViTForImageClassification

    width, layers, heads, inner, lr = _VITS[name]
    patch = min(16, max(2, round(side / 8)))
    size = patch * max(2, round(side / patch))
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
    defaults = TrainingDefaults(lr=lr, epochs=30, batch_size=64, weight_decay=0.05)
    return ViTForImageClassification(config), size, defaults


def _resnet(name: str, side: int, head: dict[str, Any]) -> tuple[Any, int, TrainingDefaults]:
    from transformers import ResNetForImageClassification

    from torchdrop.tasks.common.loading import register_built_in
    from torchdrop.tasks.images.cifar_resnet import CifarResNetForImageClassification

    kind: Any = ResNetForImageClassification
    if side <= _LARGEST_FOR_CIFAR_STEM:
        kind = CifarResNetForImageClassification
        register_built_in()
    width = _RESNETS[name]
    config = kind.config_class(
        embedding_size=width,
        hidden_sizes=[width, 2 * width, 4 * width, 8 * width],
        depths=[2, 2, 2, 2],
        layer_type="basic",
        **head,
    )
    defaults = TrainingDefaults(
        0.1, 30, 128, 5e-4, optimizer="sgd", schedule="cosine", augment=("crop",)
    )
    # Below 16, the last map has one pixel, and BatchNorm fails on a batch of one image.
    return kind(config), max(side, 16), defaults

"""Describes how a row becomes a model's input, in the terms that ``runtime.py`` reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer, normalizers

from torchdrop.errors import TorchdropError
from torchdrop.tasks.text.batches import TextBatches
from torchdrop.tasks.tokens.windows import WindowCutter
from torchdrop.tasks.tokens.words import WORD


def text_settings(batches: TextBatches, columns: int, folder: Path) -> dict[str, Any]:
    """Write ``tokenizer.json``, which also trims a text and adds its prefix."""
    tokenizer = _standalone(batches.tokenizer)
    steps = [normalizers.NFC(), normalizers.Replace("\xa0", " "), normalizers.Strip()]
    steps += [normalizers.Prepend(batches.prefix)] if batches.prefix else []
    steps += [tokenizer.normalizer] if tokenizer.normalizer is not None else []
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    several = "document" if batches.joined else "pairs apart" if batches.apart else "pair"
    return {"read_as": several if columns > 1 else "text"}


def word_settings(cutter: WindowCutter, folder: Path) -> dict[str, Any]:
    """Write ``tokenizer.json``, and return how a sentence is cut into words and windows."""
    _standalone(cutter.tokenizer).save(str(folder / "tokenizer.json"))
    names = ("space", "unknown", "room", "overlap", "before", "after")
    return {"words": {"pattern": WORD, **{name: getattr(cutter, name) for name in names}}}


def _standalone(tokenizer: Any) -> Any:
    """Return a copy that needs no transformers, and that pads and cuts by itself."""
    if not tokenizer.is_fast:
        raise TorchdropError(
            f"The model's {type(tokenizer).__name__} has no form that the tokenizers library can "
            "run, so it cannot be exported. Fit again with another --model."
        )
    own = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    own.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    own.enable_padding(
        direction=tokenizer.padding_side,
        pad_id=tokenizer.pad_token_id,
        pad_token=tokenizer.pad_token,
    )
    return own


def image_settings(processor: Any, white: float) -> dict[str, Any]:
    """``resize`` is a height and a width, or the length of the shorter side."""
    is_timm = hasattr(processor, "data_config")
    own = _of_timm(processor.data_config) if is_timm else _of_transformers(processor.to_dict())
    return {"image": own | {"rounds_crop": is_timm, "white_level": white}}


def _of_timm(config: dict[str, Any]) -> dict[str, Any]:
    crop = list(config["input_size"][1:])
    size = [int(side / config["crop_pct"]) for side in crop]
    return {
        "resize": size if config["crop_mode"] == "squash" else min(size),
        "resample": config["interpolation"],
        "crop": crop,
        "scale": 1 / 255,
        "mean": config["mean"],
        "std": config["std"],
    }


def _of_transformers(config: dict[str, Any]) -> dict[str, Any]:
    def sides(size: dict[str, int]) -> Any:
        return size.get("shortest_edge") or [size["height"], size["width"]]

    size, crop = (
        sides(config["size"]),
        sides(config["crop_size"]) if config.get("do_center_crop") else None,
    )
    if config.get("crop_pct") and isinstance(size, int):  # as ConvNeXt and ResNet resize
        size, crop = (
            (int(size / config["crop_pct"]), [size] * 2) if size < 384 else ([size] * 2, None)
        )
    normalises = config.get("do_normalize")
    return {
        "resize": size,
        "resample": Image.Resampling(config["resample"]).name.lower(),
        "crop": crop,
        "scale": config["rescale_factor"] if config.get("do_rescale") else 1,
        "mean": config["image_mean"] if normalises else 0,
        "std": config["image_std"] if normalises else 1,
    }

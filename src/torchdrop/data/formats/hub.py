"""Reads data sets from the Hugging Face Hub, or from a local folder with the same layout."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torchdrop.data.formats.arrow import from_arrow
from torchdrop.data.table import Table
from torchdrop.errors import TorchdropError

_USAGE = "Write hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT, as in hf:nyu-mll/glue:mrpc:train."


def is_hub_name(path: Path) -> bool:
    """Return whether the path starts with ``hf:``."""
    return path.as_posix().startswith("hf:")


def read_hub(path: Path, expected: Collection[str]) -> Table:
    """Read the split that ``hf:NAME:SPLIT`` or ``hf:NAME:CONFIG:SPLIT`` names.

    Raises:
        TorchdropError: If the name is malformed, or `datasets` cannot load it.
    """
    # The colon in a slice, as in train[:100], separates nothing.
    name, *rest = re.split(r":(?![^\[]*\])", path.as_posix().removeprefix("hf:"))
    if not name or len(rest) > 2 or not all(rest):
        raise TorchdropError(f"{path} does not name a data set. {_USAGE}")
    try:
        rows = _load(name, rest[0] if len(rest) == 2 else None, rest[-1] if rest else "train")
    except Exception as error:  # the Hub client and each file format raise types of their own
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise TorchdropError(f"{path} cannot be loaded. {_USAGE} The cause: {cause}") from error
    table = rows.with_format("arrow")[:]
    return from_arrow(path, table.replace_schema_metadata(rows.features.arrow_schema.metadata))


def _load(name: str, config: str | None, split: str) -> Any:
    import datasets

    if (Path(name) / "state.json").is_file():
        return datasets.load_from_disk(name)
    if (Path(name) / "dataset_dict.json").is_file():
        splits = datasets.load_from_disk(name)
        if split not in splits:
            raise ValueError(f"it has no split {split!r}, only {', '.join(splits)}.")
        return splits[split]
    return datasets.load_dataset(name, config, split=split)

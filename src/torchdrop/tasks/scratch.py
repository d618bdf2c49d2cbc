"""The names of the built-in models, which train from nothing."""

from __future__ import annotations

from pathlib import Path

from torchdrop.errors import TorchdropError, suggest
from torchdrop.tasks.scratch_images import IMAGE_MODELS
from torchdrop.tasks.scratch_transformer import TRANSFORMERS

_BUILT_IN = {"images": [*IMAGE_MODELS], "translation": [*TRANSFORMERS]}
_READS = {"images": "reads images", "translation": "translates"}
_INSTEAD = {
    "images": "scratch/resnet18",
    "text": "sentence-transformers/all-MiniLM-L6-v2. To translate, pass --source and --target",
    "translation": "scratch/transformer",
}


def scratch_kind(name: str) -> str | None:
    """What a built-in model is for. A near miss is an error, unless a folder has that name."""
    kind = next((kind for kind, names in _BUILT_IN.items() if name in names), None)
    if kind or not name.startswith("scratch/") or Path(name).is_dir():
        return kind
    known = [known for names in _BUILT_IN.values() for known in names]
    raise TorchdropError(
        f"There is no built-in model {name!r}.{suggest(name, known)} "
        f"The built-in models are: {', '.join(known)}."
    )


def is_scratch(name: str, data: str) -> bool:
    """Whether ``name`` is built in. One that is for other data is an error."""
    kind = scratch_kind(name)
    if kind not in (None, data):
        raise TorchdropError(
            f"The data is {data}, and {name} {_READS[str(kind)]}. "
            f"Choose another --model, such as {_INSTEAD[data]}."
        )
    return kind is not None

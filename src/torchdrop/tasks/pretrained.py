"""Loads a model from the Hub or a folder, or says in one message why it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.utils import logging

from torchdrop.errors import TorchdropError


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' long report that a new head is new, and its bars. Downloads still show."""
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except TorchdropError:
        raise
    except Exception as error:  # the Hub client and each file format raise types of their own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise TorchdropError(
            f"The model {name!r} cannot be loaded. --model takes a name on the Hugging Face Hub, "
            f"a model folder, or scratch/vit. The cause: {cause}"
        ) from error


def load_classifier(
    name: str, auto_class: Any, supported: Mapping[Any, Any], reads: str, head: dict[str, Any]
) -> Any:
    """Load in full precision, with a head as ``head`` describes it."""
    path = Path(name)
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        if (path / "result.json").is_file() and (path / "model").is_dir():
            raise TorchdropError(f"{path} is a run folder. Its model is {path / 'model'}.")
        if not (path / "config.json").is_file():
            cause = "it has no config.json" if path.is_dir() else "there is no such folder"
            raise TorchdropError(f"The model {name!r} cannot be loaded: {cause}.")
    with loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in supported:
            raise TorchdropError(
                f"The data holds {reads}, and {name!r}, a {config.model_type} model, cannot "
                f"classify {reads}. Choose another --model."
            )
        config.num_labels = len(head["id2label"])
        if hasattr(config, "label_names"):  # timm's own list, which it prefers when loading
            config.label_names = list(head["id2label"].values())
        config.update(head)
        model, report = auto_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
        )
    fresh = len(report["missing_keys"]) + len(report["mismatched_keys"])
    if fresh > len(model.state_dict()) / 2:
        raise TorchdropError(
            f"The model {name!r} cannot be loaded: {fresh} of its {len(model.state_dict())} "
            "weights are missing or do not fit its config.json."
        )
    return model

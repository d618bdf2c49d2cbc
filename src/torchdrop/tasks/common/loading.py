"""Loads a model from the Hub or a folder, or says in one message why it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)
from transformers.utils import logging

from torchdrop.errors import TorchdropError, warn
from torchdrop.tasks.common.hub import local_folder

_TOKENIZER_PACKAGES = ("sentencepiece", "tiktoken", "sacremoses")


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
    """Turn any failure to load a model's files into one ``TorchdropError``."""
    try:
        with quietly():
            yield
    except TorchdropError:
        raise
    except Exception as error:  # the Hub client and each file format raise types of their own
        cause = " ".join(str(error).split()) or type(error).__name__
        if "trust_remote_code" in cause:  # transformers names its argument, and users need the flag
            cause = "it runs code of its own. If you trust its author, pass --trust-remote-code."
        elif missing := [p for p in _TOKENIZER_PACKAGES if p in cause.lower() and not find_spec(p)]:
            cause = f"it needs a package that is not installed: pip install {missing[0]}"
        raise TorchdropError(f"The model {name!r} cannot be loaded: {cause[:300]}") from error


def load_config(name: str, trust: bool) -> Any:
    path = Path(local_folder(name, trust))
    if (path / "result.json").is_file() and (path / "model").is_dir():
        raise TorchdropError(f"{path} is a run folder. Its model is {path / 'model'}.")
    if not (path / "config.json").is_file():
        cause = "it has no config.json" if path.is_dir() else "there is no such folder"
        raise TorchdropError(f"The model {name!r} cannot be loaded: {cause}.")
    register_built_in()
    with loading(name):
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
    config.name_or_path = name  # transformers chooses some tokenizers by their model's name
    return config


def register_built_in() -> None:
    """Make saved models that bring code run this package's classes, not their folder's copies."""
    from torchdrop.tasks.images.cifar_resnet import (
        CifarResNetConfig,
        CifarResNetForImageClassification,
    )
    from torchdrop.tasks.text.pooled_classifier import (
        PooledConfig,
        PooledForSequenceClassification,
    )

    built_in: list[tuple[Any, Any, Any]] = [
        (CifarResNetConfig, CifarResNetForImageClassification, AutoModelForImageClassification),
        (PooledConfig, PooledForSequenceClassification, AutoModelForSequenceClassification),
    ]
    for config, model, auto_class in built_in:
        AutoConfig.register(config.model_type, config, exist_ok=True)
        auto_class.register(config, model, exist_ok=True)
        # This makes save_pretrained copy their file into the folder.
        config.register_for_auto_class()
        model.register_for_auto_class(auto_class.__name__)


def load_classifier(
    name: str,
    auto_class: Any,
    supported: Mapping[Any, Any],
    reads: str,
    head: dict[str, Any],
    trust: bool,
) -> Any:
    """Load a model with a head as ``head`` describes it."""
    config = load_config(name, trust)
    if type(config) not in supported and auto_class.__name__ not in getattr(config, "auto_map", ()):
        raise TorchdropError(
            f"The data holds {reads}, and {name!r}, a {config.model_type} model, cannot "
            f"classify {reads}. Choose another --model."
        )
    trained = [str(label) for _, label in sorted(config.id2label.items())]
    with loading(name):
        config.num_labels = len(head["id2label"])
        if hasattr(config, "label_names"):  # timm's own list, which it prefers when loading
            config.label_names = list(head["id2label"].values())
        config.update(head)
    model = load_weights(name, auto_class, config, trust)
    _match_classes(model, trained, list(head["id2label"].values()))
    return model


def find_last_linear(model: Any) -> nn.Linear | None:
    """Return the linear layer that writes a classifier's logits, or None if it has none."""
    linears = (m for m in reversed(list(model.modules())) if isinstance(m, nn.Linear))
    return next((m for m in linears if m.out_features == model.config.num_labels), None)


@torch.no_grad()
def _match_classes(model: Any, trained: Sequence[str], wanted: Sequence[str]) -> None:
    """Reorder a head that was kept, so that each class gets the row that has its name, or zeros."""
    layer = find_last_linear(model)
    is_unnamed = all(name == f"LABEL_{i}" for i, name in enumerate(trained))  # as a new head is
    if layer is None or len(trained) != len(wanted) or len(wanted) == 1 or is_unnamed:
        return
    free = dict(enumerate(trained))
    rows: dict[str, int] = {}
    for spelling in (str, str.casefold):
        by_name = {spelling(name): row for row, name in free.items()}
        for name in wanted:
            if name not in rows and spelling(name) in by_name:
                rows[name] = by_name.pop(spelling(name))
                del free[rows[name]]
    new = [i for i, name in enumerate(wanted) if name not in rows]
    for parameter in layer.parameters():
        parameter.copy_(parameter[[rows.get(name, 0) for name in wanted]])
        parameter[new] = 0
    if new:
        warn(
            f"The model's head has no class named as {len(new)} of your {len(wanted)}, such as "
            f"{wanted[new[0]]!r}, so those start untrained. To keep what it has learnt, use its "
            f"names, such as {next(iter(free.values()))!r}."
        )


def check_weights(name: str, folder: Path, trust: bool) -> None:
    """Refuse weights that are only pickled. A pickle can hold code, so it is read on request."""
    if not trust and not any(folder.glob("*.safetensors")):
        raise TorchdropError(
            f"The model {name!r} cannot be loaded: it has no safetensors weights in {folder}. If "
            "it has pickled ones, which can hold code, and you trust their author, pass "
            "--trust-remote-code."
        )


def load_weights(name: str, auto_class: Any, config: Any, trust: bool) -> Any:
    """Load a model in full precision."""
    check_weights(name, folder := Path(local_folder(name, trust)), trust)
    with loading(name):
        model, report = auto_class.from_pretrained(
            str(folder),
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=trust,
            use_safetensors=None if trust else True,
        )
    fresh = len(report["missing_keys"]) + len(report["mismatched_keys"])
    if fresh > len(model.state_dict()) / 2:
        raise TorchdropError(
            f"The model {name!r} cannot be loaded: {fresh} of its {len(model.state_dict())} "
            "weights are missing or do not fit its config.json."
        )
    return model

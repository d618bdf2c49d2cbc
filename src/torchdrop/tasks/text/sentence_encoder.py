"""Reads what a sentence-transformers checkpoint does before and after its transformer."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchdrop.errors import TorchdropError, warn
from torchdrop.tasks.common.hub import local_folder, never_fetched
from torchdrop.tasks.common.loading import check_weights, loading

_MODEL_FILE = "config_sentence_transformers.json"
# Settings of the Transformer module that must have these values.
_PLAIN_TRANSFORMER = {
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "model_args": {"add_pooling_layer": False},
}
# These act only on queries and documents, or only on speed.
_WITHOUT_EFFECT = {"query_length", "document_length", "query_expansion", "unpad_inputs"}


@dataclass
class SentenceSteps:
    """The steps around a transformer that turn a text into a vector."""

    config: dict[str, Any] = field(default_factory=dict)
    """Entries of a ``PooledConfig``."""
    weights: list[dict[str, Tensor]] = field(default_factory=list)
    """The state of each of its ``vector_layers``."""
    max_length: int | None = None


class Checkpoint:
    """A text model's files, in sentence-transformers' layout or in transformers' own."""

    def __init__(self, name: str, trust: bool) -> None:
        self.name, self._trust, self._folder = name, trust, local_folder(name, trust)
        with loading(name):
            self._settings = self._read(_MODEL_FILE) or {}
            self._modules = [
                (_short_name(module["type"]), module["path"])
                for module in self._read("modules.json") or ()
            ]
        # That library also saves rerankers and sparse encoders, which make no vector of this kind.
        if self._settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
            self._modules = []
        self.embeds_sentences = bool(self._modules)
        self._subfolder = dict(self._modules).get("Transformer", "")
        self.transformer = str(Path(self._folder, self._subfolder)) if self._subfolder else name
        """The name under which transformers finds the model and its tokenizer."""
        if self._modules and not Path(self._folder, self._subfolder, "config.json").is_file():
            raise TorchdropError(
                f"The model {name!r} starts with a {self._modules[0][0]} module, and has no "
                "transformer to fine-tune. Choose another --model."
            )

    def steps(self, only_pooling: bool) -> SentenceSteps:
        """Return the checkpoint's own steps, or with ``only_pooling`` one plain pooling.

        Raises:
            TorchdropError: If a step is unknown, or cannot be reproduced.
        """
        pooling_folder = dict(self._modules).get("Pooling")
        needed = ["modules.json", *([f"{pooling_folder}/config.json"] if pooling_folder else [])]
        if absent := never_fetched(self.name, needed):
            raise TorchdropError(
                f"The cache lacks {absent[0]} of {self.name!r}, which says how it pools its "
                "tokens, and the Hugging Face Hub did not send it. Run this once while online."
            )
        if not self._modules:
            return SentenceSteps()
        from sentence_transformers.sentence_transformer import modules

        with loading(self.name):
            pooling = modules.Pooling.load_config(self._folder, pooling_folder or "")
            mode = pooling.get("pooling_mode", "mean")
            modes = [mode] if isinstance(mode, str) else list(mode)
            if only_pooling:
                plain = (mode for mode in ("mean", "cls", "lasttoken", "max") if mode in modes)
                return SentenceSteps({"pooling": next(plain, "mean"), "embeds_sentences": True})
            for unknown in set(modes) - set(modules.Pooling.POOLING_MODES):
                raise self._refusal(f"the pooling mode {unknown!r}")
            steps = self._text_steps(modules.Transformer.load_config(self._folder, self._subfolder))
            layers = self._vector_layers(modules)
        steps.weights = [weights for _, weights in layers]
        steps.config |= {
            "pooling": modes[0] if len(modes) == 1 else modes,
            "include_prompt": pooling.get("include_prompt", True),
            "vector_layers": [layer for layer, _ in layers],
            "embeds_sentences": True,
        }
        return steps

    def _text_steps(self, transformer: dict[str, Any]) -> SentenceSteps:
        """Return what happens to a text before the transformer reads it."""
        files = [_MODEL_FILE, Path(self._subfolder, "sentence_bert_config.json").as_posix()]
        if absent := never_fetched(self.name, files):
            warn(
                f"The cache lacks {' and '.join(absent)} of {self.name!r}, so any prompt, length "
                "or lower-casing set there is not applied. Run this once while online."
            )
        length = transformer.pop("max_seq_length", None)
        config = {"lower_case": transformer.pop("do_lower_case", False)}
        for key, value in transformer.items():
            if value and key not in _WITHOUT_EFFECT and value != _PLAIN_TRANSFORMER.get(key):
                raise self._refusal(f"the setting {key}={value!r}")
        prompts = self._settings.get("prompts") or {}
        config["text_prefix"] = prompts.get(self._settings.get("default_prompt_name")) or ""
        return SentenceSteps(config, max_length=length)

    def _vector_layers(self, modules: Any) -> list[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Return the description and the weights of each layer that follows the pooling."""
        listed = [each for each in self._modules if each[0] not in ("Transformer", "Dropout")]
        if (first := listed[0][0] if listed else "Transformer") != "Pooling":
            raise self._refusal(f"a {first} module with no Pooling before it")
        layers = []
        for kind, path in listed[1:]:
            if kind not in ("Dense", "LayerNorm", "Normalize"):
                raise self._refusal(f"a {kind} module")
            if kind != "Normalize":
                check_weights(self.name, Path(self._folder, path), self._trust)
            module = getattr(modules, kind).load(self._folder, path, trust_remote_code=self._trust)
            for end in ("module_input_name", "module_output_name"):
                if getattr(module, end, "sentence_embedding") != "sentence_embedding":
                    raise self._refusal(f"a {kind} module on {getattr(module, end)}")
            own = self._describe_dense(module) if kind == "Dense" else {}
            layers.append(({"kind": kind, **own}, module.state_dict()))
        if size := self._settings.get("truncate_dim"):
            layers.append(({"kind": "Truncate", "size": size}, {}))
        return layers

    def _describe_dense(self, dense: Any) -> dict[str, Any]:
        activation = type(dense.activation_function)
        if getattr(nn, activation.__name__, None) is not activation:
            raise self._refusal(f"the activation {activation.__name__}")
        return {
            "size": dense.out_features,
            "bias": dense.bias,
            "activation": activation.__name__,
            "residual": dense.use_residual,
        }

    def _read(self, file: str) -> Any:
        path = Path(self._folder, file)
        return json.loads(path.read_bytes()) if path.is_file() else None

    def _refusal(self, what: str) -> TorchdropError:
        return TorchdropError(
            f"The model {self.name!r} has {what}, which a probe cannot reproduce. Choose another "
            "--model, or pass --features pooled to use its pooled tokens alone."
        )


def _short_name(module: str) -> str:
    """Return the class name of one of that library's modules. Others keep their whole name."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module

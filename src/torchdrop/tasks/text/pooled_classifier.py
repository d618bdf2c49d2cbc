"""A text classifier that pools an encoder's tokens, as sentence-embedding models do.

transformers has no such class. This file is saved beside the weights, so that they load with
transformers alone, and so it imports nothing else of this package.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import SequenceClassifierOutput

T5_FAMILY = ("t5", "mt5", "umt5")
_TOKENS_AT_ONCE = 4096


def encoder_class(config: Any) -> Any:
    """Return the class that loads a model without any head or decoder."""
    return AutoModelForTextEncoding if config.model_type in T5_FAMILY else AutoModel


class PooledConfig(PreTrainedConfig):
    """The encoder's own config is ``text_config``.

    Attributes:
        pooling: A mode that ``pool`` knows, or a list of modes whose vectors are joined.
        include_prompt: Whether the tokens of a prefix are pooled too.
        prompt_length: How many tokens at the start of each text are not pooled.
        vector_layers: The arguments of each ``VectorLayer`` that follows the pooling.
        lower_case: Whether the tokenizer is to fold case first.
        embeds_sentences: Whether the encoder was trained to make vectors that can be compared.
        pairs_apart: Whether a row is two texts, of which each is encoded alone.
        window: The most tokens that the encoder reads at once, if longer texts are read in parts.
        window_ends: How many tokens at a text's start and end, such as its prefix and special
            tokens, are repeated in each window.
    """

    model_type = "pooled_classifier"
    sub_configs = {"text_config": AutoConfig}  # noqa: RUF012

    text_config: Any = None
    pooling: Any = "mean"
    include_prompt: bool = True
    prompt_length: int = 0
    vector_layers: Any = None
    lower_case: bool = False
    embeds_sentences: bool = False
    pairs_apart: bool = False
    window: int | None = None
    window_ends: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.text_config, dict):
            self.text_config = AutoConfig.for_model(**self.text_config)
        super().__post_init__(**kwargs)


def pool(mode: str, tokens: Tensor, pooled: Tensor, positions: Tensor) -> Tensor:
    """Return one vector for each row, from the tokens that ``pooled`` marks with 1."""
    if mode == "max":
        return tokens.masked_fill(pooled[..., None] == 0, -torch.inf).amax(1)
    if mode in ("cls", "lasttoken"):  # the padding may be on either side
        position = (pooled if mode == "cls" else pooled.cumsum(1)).argmax(1)
        return tokens[torch.arange(len(tokens), device=tokens.device), position]
    weights = pooled * positions if mode == "weightedmean" else pooled
    total = weights.sum(1, keepdim=True).clamp(min=1)
    return (tokens * weights[..., None]).sum(1) / (
        total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    )


def find_windows(mask: Tensor, window: int, head: int, tail: int) -> tuple[Tensor, ...]:
    """Divide each row, padded on the right, into the fewest windows of equal size.

    Returns:
        For each window: its row, its tokens' positions there, its mask, and its share of the row.
    """
    room, places = window - head - tail, torch.arange(window, device=mask.device)
    bodies = (mask.sum(1) - head - tail).clamp(min=0)
    counts = ((bodies + room - 1) // room).clamp(min=1)
    rows, parts = (torch.ones_like(mask).cumsum(1) <= counts[:, None]).nonzero().unbind(1)
    body, count = bodies[rows, None], counts[rows, None]
    start, end = parts[:, None] * body // count, (parts[:, None] + 1) * body // count
    places, size = places[None, : mask.shape[1]], end - start
    skipped = torch.where(places < head + size, start, body - size) * (places >= head)
    positions = (places + skipped).clamp(max=mask.shape[1] - 1)
    is_token = (places < head + size + tail) * mask[rows[:, None], positions]
    return rows, positions, is_token, size.clamp(min=1) / body.clamp(min=1)


class VectorLayer(nn.Module):
    """A step on a pooled vector of ``width``: Dense, LayerNorm, Normalize or Truncate."""

    def __init__(
        self,
        width: int,
        kind: str,
        size: int | None = None,
        bias: bool = True,
        activation: str = "Identity",
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.kind, self.size = kind, size or width
        if kind == "Dense":
            self.linear = nn.Linear(width, self.size, bias)
            self.activation_function = getattr(nn, activation)()
            self.residual: nn.Module | None = None
            if residual:
                is_square = width == self.size
                self.residual = nn.Identity() if is_square else nn.Linear(width, self.size, False)
        elif kind == "LayerNorm":
            self.norm = nn.LayerNorm(width)
        else:
            self.size = min(self.size, width)

    def forward(self, vectors: Tensor) -> Tensor:
        if self.kind == "Dense":
            changed = self.activation_function(self.linear(vectors))
            return changed if self.residual is None else changed + self.residual(vectors)
        if self.kind == "Normalize":
            return nn.functional.normalize(vectors, dim=-1)
        return self.norm(vectors) if self.kind == "LayerNorm" else vectors[:, : self.size]


class PooledForSequenceClassification(PreTrainedModel):
    """Pools the tokens, centres the vector, scales it to one length, and applies a linear layer.

    With ``pairs_apart``, the inputs have the shape (rows, 2, tokens).
    """

    config_class = PooledConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False
    _supports_sdpa = True
    centre: Tensor

    def __init__(self, config: PooledConfig, backbone: Any = None) -> None:
        super().__init__(config)
        if backbone is None:
            backbone = encoder_class(config.text_config).from_config(config.text_config)
        self.backbone = backbone
        if "add_pooling_layer" in inspect.signature(type(self.backbone).__init__).parameters:
            self.backbone.pooler = None
        self.modes = [config.pooling] if isinstance(config.pooling, str) else config.pooling
        width, self.vector_layers = (
            config.text_config.hidden_size * len(self.modes),
            nn.Sequential(),
        )
        for arguments in config.vector_layers or ():
            self.vector_layers.append(layer := VectorLayer(width, **arguments))
            width = layer.size
        self.register_buffer("centre", torch.zeros(width))
        features = 2 * width + 1 if config.pairs_apart else width
        self.classifier = nn.Linear(features, len(config.id2label or ()))
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def embed(self, input_ids: Tensor, attention_mask: Tensor | None = None, **more: Any) -> Tensor:
        """Return one vector for each text."""
        if self.config.pairs_apart and (input_ids.ndim != 3 or input_ids.shape[1] != 2):
            raise ValueError(
                "This model encodes the two texts of a pair apart, and takes inputs of the shape "
                "(rows, 2, tokens). Its README.md shows the call."
            )
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        inputs = {"input_ids": input_ids, "attention_mask": mask, **more}
        inputs = {k: v.flatten(0, -2) if torch.is_tensor(v) else v for k, v in inputs.items()}
        window = self.config.window
        # An exported graph must serve every length, and a short text is its own only window.
        if window and (torch.compiler.is_exporting() or input_ids.shape[-1] > window):
            vectors = self._pool_windows(inputs)
        else:
            vectors = self._pool(inputs)
        vectors = self.vector_layers(vectors.to(self.classifier.weight.dtype)).float()
        return vectors.unflatten(0, input_ids.shape[:-1])

    def _pool(self, inputs: dict[str, Any]) -> Tensor:
        tokens, mask = self.backbone(**inputs)[0].float(), inputs["attention_mask"]
        positions = mask.cumsum(1)
        pooled = mask * (positions > self.config.prompt_length)
        return torch.cat([pool(mode, tokens, pooled, positions) for mode in self.modes], -1)

    def _pool_windows(self, inputs: dict[str, Any]) -> Tensor:
        """Return the mean of each text's windows, weighted by their lengths."""
        whole, config = inputs["attention_mask"], self.config
        rows, positions, mask, shares = find_windows(whole, config.window or 0, *config.window_ends)
        cut = {k: v[rows[:, None], positions] for k, v in inputs.items() if torch.is_tensor(v)}
        cut["attention_mask"] = mask
        if torch.is_grad_enabled() or torch.compiler.is_exporting():
            vectors = self._pool(inputs | cut)
        else:  # a few at a time, so that memory does not grow with the text
            step = max(1, _TOKENS_AT_ONCE // mask.shape[1])
            parts = zip(*(values.split(step) for values in cut.values()), strict=True)
            vectors = torch.cat(
                [self._pool(inputs | dict(zip(cut, p, strict=True))) for p in parts]
            )
        is_own = torch.arange(whole.shape[0], device=rows.device)[:, None] == rows
        return (is_own * shares.T) @ vectors

    def features(self, vectors: Tensor) -> Tensor:
        """Return the linear layer's input.

        Its entries are about 1 in size, as after a LayerNorm, so that the layer's weights suit
        the encoder's learning rate.
        """
        length = len(self.centre) ** 0.5
        vectors = nn.functional.normalize(vectors - self.centre.to(vectors), dim=-1) * length
        if not self.config.pairs_apart:
            return vectors
        first, second = vectors.unbind(1)
        product = first * second
        # The cosine says most about a pair, so it is made to vary as much as all the rest.
        cosine = product.mean(-1, keepdim=True) * 4 * length
        return torch.cat([product, (first - second).abs(), cosine], -1)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **more: Any,
    ) -> SequenceClassifierOutput:
        features = self.features(self.embed(input_ids, attention_mask, **more))
        logits, loss = self.classifier(features.to(self.classifier.weight.dtype)), None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)

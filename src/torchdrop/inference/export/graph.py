"""Turns a model into an ONNX graph, in 32 or in 8 bits."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from torchdrop.errors import TorchdropError

_OPSET = 18
_BLOCK = 128
_INT8_ARITHMETIC = 4
"""onnxruntime's ``accuracy_level``."""
_FEWEST_TO_QUANTISE = 1024


class _Answering(nn.Module):
    """A model that returns probabilities, and needs no token types.

    Args:
        separator: The token after which the second text of a pair starts, if that has its own type.
    """

    def __init__(self, model: nn.Module, task: str, separator: int | None) -> None:
        super().__init__()
        self.model, self.task, self.separator = model, task, separator

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        if self.separator is not None:
            is_end = (inputs["input_ids"] == self.separator).long()
            types = (is_end.cumsum(1) - is_end).clamp(max=1) * inputs["attention_mask"]
            inputs = inputs | {"token_type_ids": types}
        logits = self.model(**inputs).logits
        if self.task == "regression":
            return logits
        return logits.sigmoid() if self.task == "multilabel" else logits.softmax(-1)


def write_graph(
    model: Any, task: str, batch: dict[str, Tensor], separator: int | None, file: Path
) -> None:
    """Export for any number of rows and of tokens, given a ``batch`` of several of each.

    Raises:
        TorchdropError: If torch cannot export the architecture.
    """
    free = torch.export.Dim.DYNAMIC
    shapes = {
        name: {0: free} if name == "pixel_values" else {0: free, values.ndim - 1: free}
        for name, values in batch.items()
    }
    try:
        with _quietly():
            program = torch.onnx.export(
                _Answering(model, task, separator).eval(),
                (),
                kwargs={"inputs": batch},
                input_names=list(batch),
                output_names=["values" if task == "regression" else "probabilities"],
                dynamic_shapes={"inputs": shapes},
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise TorchdropError(
            f"torch cannot export this {type(model).__name__} to ONNX. Use td.load, or fit again "
            f"with another --model. The cause: {cause}"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they name files of this machine
    program.model.graph.metadata_props.clear()
    program.save(file)


def quantise(file: Path) -> None:
    """Store the weights in 8 bits, and multiply matrices in 8 bits.

    Each block of a token's features gets a scale of its own. One scale for the whole batch, as in
    the usual dynamic quantisation, would make a row's answer depend on the other rows.
    """
    with _quietly():
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(
            str(file), bits=8, block_size=_BLOCK, is_symmetric=True, accuracy_level=_INT8_ARITHMETIC
        )
        quantiser.process()
    _store_in_eight_bits(quantiser.model.model.graph)
    onnx.save(quantiser.model.model, file)


def _store_in_eight_bits(graph: Any) -> None:
    """Shrink embeddings and convolutions. onnxruntime expands them once, as it loads the model."""
    wanted = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    wanted |= {node.input[1] for node in graph.node if node.op_type == "Conv"}
    for tensor in list(graph.initializer):
        name, is_float = tensor.name, tensor.data_type == onnx.TensorProto.FLOAT
        if name in wanted and is_float and np.prod(tensor.dims) >= _FEWEST_TO_QUANTISE:
            weights = numpy_helper.to_array(tensor)
            scale = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True) / 127 + 1e-12
            whole = (weights / scale).round().astype(np.int8)
            tensor.CopyFrom(numpy_helper.from_array(whole, f"{name}.int8"))
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
            steps = [
                helper.make_node(
                    "Cast", [f"{name}.int8"], [f"{name}.float"], to=onnx.TensorProto.FLOAT
                ),
                helper.make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]),
            ]
            for step in reversed(steps):
                graph.node.insert(0, step)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's notes on its own workings. The check shows if its result is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)

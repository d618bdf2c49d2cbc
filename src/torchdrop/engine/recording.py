"""Tells a step that is recorded for replay from one that runs afresh in Python.

``torch.compile``, a CUDA graph and a trace all run the Python code once, and then repeat only its
tensor operations. Whatever should differ from step to step must therefore be a tensor.
"""

from __future__ import annotations

import torch

from torchdrop.engine import torch_internals
from torchdrop.errors import TorchdropError


def is_recorded() -> bool:
    """Whether the running code is being compiled, captured in a CUDA graph, or traced."""
    if torch.compiler.is_compiling() or torch_internals.is_tracing():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_recording(cause: str) -> None:
    """Keep the code that follows out of a graph, since a replay would be wrong.

    ``torch.compile`` then runs it in Python, and raises under ``fullgraph=True``. A capture or a
    trace raises a ``TorchdropError``. An ordinary step just goes on.

    Args:
        cause: A sentence or two that name the method, and the way out.
    """
    if is_recorded():
        message = f"torchdrop cannot record this step as one graph. {cause}"
        if not torch.compiler.is_dynamo_compiling():
            raise TorchdropError(message)
        torch_internals.break_graph(message)

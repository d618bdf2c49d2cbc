"""Everything that a method is written with. The built-in methods use nothing else.

A noise picks sites from a ``ModelView``, and each ``Site`` records its changes in the ``Patch`` of
a pass. An objective yields passes and combines their results. ``docs/extending.md`` has examples.

Of these classes, the members that the manual lists are public. The rest belong to the engine.
"""

from torchdrop.engine import tensors
from torchdrop.engine.anatomy.attention import Attention
from torchdrop.engine.anatomy.layers import Layer
from torchdrop.engine.anatomy.own_noise import RateAttribute
from torchdrop.engine.anatomy.parts import Part
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.method import validate
from torchdrop.engine.method.batch_axis import BatchAxis
from torchdrop.engine.method.noise import Noise
from torchdrop.engine.method.objective import Objective, Outcome, Pass, Passes
from torchdrop.engine.method.rates import Rate, peak_rate, validate_rate
from torchdrop.engine.method.result import Result
from torchdrop.engine.method.sites import (
    ArgumentSite,
    AttentionSite,
    DropoutSite,
    InputSite,
    OutputSite,
    Site,
)
from torchdrop.engine.method.weights import Weight, WeightSite
from torchdrop.engine.patching import masks
from torchdrop.engine.patching.patch import Patch
from torchdrop.engine.recording import is_recorded, refuse_recording
from torchdrop.engine.torch_internals import uncompiled
from torchdrop.errors import TorchdropError, TorchdropWarning

__all__ = [
    "ArgumentSite",
    "Attention",
    "AttentionSite",
    "BatchAxis",
    "DropoutSite",
    "InputSite",
    "Layer",
    "ModelView",
    "Noise",
    "Objective",
    "Outcome",
    "OutputSite",
    "Part",
    "Pass",
    "Passes",
    "Patch",
    "Rate",
    "RateAttribute",
    "Result",
    "Site",
    "TorchdropError",
    "TorchdropWarning",
    "Weight",
    "WeightSite",
    "is_recorded",
    "masks",
    "peak_rate",
    "refuse_recording",
    "tensors",
    "uncompiled",
    "validate",
    "validate_rate",
]

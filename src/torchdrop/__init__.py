"""Add any dropout regulariser to an existing PyTorch model in one line.

>>> import torchdrop as td
>>> handle = td.apply(model, td.UniDrop(), td.MoReDrop())

The names here, in ``torchdrop.extend``, ``torchdrop.callbacks`` and ``torchdrop.study`` are public.
Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchdrop.old_pickles import register_old_modules as _register_old_modules

if TYPE_CHECKING:
    from torchdrop.applying import apply as apply
    from torchdrop.applying import handle_of as handle_of
    from torchdrop.diagnostics.calibration import calibrate as calibrate
    from torchdrop.diagnostics.inspection import inspect as inspect
    from torchdrop.diagnostics.monte_carlo import mc_predict as mc_predict
    from torchdrop.diagnostics.monte_carlo import shift as shift
    from torchdrop.engine.method.noise import Noise as Noise
    from torchdrop.engine.method.objective import Objective as Objective
    from torchdrop.engine.method.objective import Pass as Pass
    from torchdrop.engine.method.rates import Schedule as Schedule
    from torchdrop.engine.method.result import Result as Result
    from torchdrop.errors import TorchdropError as TorchdropError
    from torchdrop.errors import TorchdropWarning as TorchdropWarning
    from torchdrop.estimators.supervised import Classifier as Classifier
    from torchdrop.estimators.supervised import Regressor as Regressor
    from torchdrop.estimators.supervised import load as load
    from torchdrop.noises.cutout import Cutout as Cutout
    from torchdrop.noises.drop_block import DropBlock as DropBlock
    from torchdrop.noises.drop_connect import DropConnect as DropConnect
    from torchdrop.noises.drop_head import DropHead as DropHead
    from torchdrop.noises.drop_path import DropPath as DropPath
    from torchdrop.noises.dropout import Dropout as Dropout
    from torchdrop.noises.feature_dropout import FeatureDropout as FeatureDropout
    from torchdrop.noises.layer_drop import LayerDrop as LayerDrop
    from torchdrop.noises.mixout import Mixout as Mixout
    from torchdrop.noises.patch_dropout import PatchDropout as PatchDropout
    from torchdrop.noises.spatial_dropout import SpatialDropout as SpatialDropout
    from torchdrop.noises.token_dropout import TokenDropout as TokenDropout
    from torchdrop.noises.unidrop import UniDrop as UniDrop
    from torchdrop.objectives.consistency import Consistency as Consistency
    from torchdrop.objectives.eld import ELD as ELD
    from torchdrop.objectives.fraternal import Fraternal as Fraternal
    from torchdrop.objectives.moredrop import MoReDrop as MoReDrop
    from torchdrop.objectives.moredropl import MoReDropL as MoReDropL
    from torchdrop.objectives.rdrop import RDrop as RDrop
    from torchdrop.objectives.simcut import SimCut as SimCut
    from torchdrop.objectives.worst_case_drop import WorstCaseDrop as WorstCaseDrop
    from torchdrop.pruning import prune as prune
    from torchdrop.spec import parse as parse

# Loaded on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    "apply": "applying",
    "handle_of": "applying",
    "parse": "spec",
    "prune": "pruning",
    "Schedule": "engine.method.rates",
    "Noise": "engine.method.noise",
    "Objective": "engine.method.objective",
    "Pass": "engine.method.objective",
    "Result": "engine.method.result",
    "TorchdropError": "errors",
    "TorchdropWarning": "errors",
    "calibrate": "diagnostics.calibration",
    "inspect": "diagnostics.inspection",
    "mc_predict": "diagnostics.monte_carlo",
    "shift": "diagnostics.monte_carlo",
    "Dropout": "noises.dropout",
    "FeatureDropout": "noises.feature_dropout",
    "LayerDrop": "noises.layer_drop",
    "TokenDropout": "noises.token_dropout",
    "UniDrop": "noises.unidrop",
    "DropPath": "noises.drop_path",
    "DropBlock": "noises.drop_block",
    "SpatialDropout": "noises.spatial_dropout",
    "DropConnect": "noises.drop_connect",
    "DropHead": "noises.drop_head",
    "Cutout": "noises.cutout",
    "Mixout": "noises.mixout",
    "PatchDropout": "noises.patch_dropout",
    "MoReDrop": "objectives.moredrop",
    "MoReDropL": "objectives.moredropl",
    "RDrop": "objectives.rdrop",
    "Fraternal": "objectives.fraternal",
    "ELD": "objectives.eld",
    "WorstCaseDrop": "objectives.worst_case_drop",
    "Consistency": "objectives.consistency",
    "SimCut": "objectives.simcut",
}
__all__ = list(_HOMES)
# These need the plain install, and `from torchdrop import *` must work with torch alone.
_HOMES |= dict.fromkeys(("Classifier", "Regressor", "load"), "estimators.supervised")
_register_old_modules()


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "extend", "study"):
        return import_module(f"torchdrop.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'torchdrop' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"torchdrop.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(_HOMES)

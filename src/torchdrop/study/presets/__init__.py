"""The papers' tables as presets: a model, its settings, and an arm for each row."""

from torchdrop.study.presets.loading import all_presets, load_preset
from torchdrop.study.presets.preset import Preset, PresetArm

__all__ = ["Preset", "PresetArm", "all_presets", "load_preset"]

import json
from dataclasses import replace

import pytest

from torchdrop.errors import TorchdropError
from torchdrop.inference.prediction import PredictionRequest, predict
from torchdrop.study.comparison.preflight import Preflight
from torchdrop.training.inputs import divide, read
from torchdrop.training.reporter import Reporter
from torchdrop.training.run import run

PLUGIN = """
from dataclasses import dataclass
import torchdrop as td

@dataclass(frozen=True)
class {name}(td.Dropout):
    pass
"""


def write_plugin(folder, name):
    """A plugin stays imported, so each test needs a method of another name."""
    path = folder / f"{name}.py"
    path.write_text(PLUGIN.format(name=name))
    return (str(path),)


def test_a_run_imports_its_plugin_and_predict_imports_only_those_it_is_given(setups, tmp_path):
    plugin, out = write_plugin(tmp_path, "InRun"), tmp_path / "run"
    settings = replace(setups["bert"], method="inrun:p=0.3", plugin=plugin, max_steps=1)
    result = run(settings, out)
    assert result["method"] == "inrun:p=0.3"

    # The same folder, as a process that has not imported its plugin would find it.
    plugin = write_plugin(tmp_path, "InPredict")
    result["method"], result["settings"]["plugin"] = "inpredict:p=0.3", plugin
    (out / "result.json").write_text(json.dumps(result))
    request = PredictionRequest(out, settings.train)
    assert predict(request, Reporter())[-1].name == "confidence"
    with pytest.raises(TorchdropError, match=r"'inpredict:p=0\.3', is not known.*Pass --plugin"):
        predict(replace(request, samples=2), Reporter())
    uncertainty = predict(replace(request, samples=2, plugin=plugin), Reporter())[-1]
    assert uncertainty.name == "uncertainty" and min(uncertainty.cells) > 0


def test_the_preflight_imports_the_plugins(setups, tmp_path):
    settings = replace(setups["bert"], plugin=write_plugin(tmp_path, "InPreflight"))
    preflight = Preflight(settings, divide(read(settings), settings), Reporter())
    with pytest.raises(TorchdropError, match=r"^dropblock: ") as raised:
        preflight.check(["inpreflight:p=0.3", "dropblock"])
    assert "inpreflight:p=0.3:" not in str(raised.value)

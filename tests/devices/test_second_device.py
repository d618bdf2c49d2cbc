import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration

import torchdrop as td
from tests import families
from tests.devices.steps import OPTIMIZERS, SPLIT, WHOLE
from tests.helpers import assert_same

# One worker runs them all, so that the process starts once.
pytestmark = pytest.mark.xdist_group("devices")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch has no backends written in Python")
    path = tmp_path_factory.mktemp("devices") / "found.pt"
    command = [sys.executable, "-m", "tests.devices.steps", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return torch.load(path)


@pytest.mark.parametrize("case", WHOLE, ids=" ".join)
def test_a_steady_step_trains_and_never_waits_for_the_device(found, case):
    assert found[case]["trains"]
    # WorstCaseDrop must know which mask was the worst before it can run that one again.
    assert len(found[case]["waits"]) == ("worstcasedrop" in case[1]), found[case]["waits"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_training_loop_never_waits_in_a_steady_step(found, optimizer):
    step = found[optimizer]
    assert step["waits"] == []
    assert step["copies"] and all(step["copies"])
    assert 0 < step["loss"] < torch.inf
    assert step["draws"][0] == step["draws"][1]


@pytest.mark.parametrize("case", SPLIT, ids=str)
def test_over_two_devices_checkpointing_changes_no_gradient(found, case):
    plain, recomputed = found[case]
    assert plain.any()
    assert_same(recomputed, plain)


class RefusesAsMPS(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and not torch.is_grad_enabled():
            assert not kwargs.get("dropout_p"), "MPS refuses dropout without gradients"
        return func(*args, **kwargs)


@pytest.mark.parametrize("spec", ["moredrop:stop_gradient=true", "worstcasedrop", "unidrop"])
def test_fused_attention_gets_no_dropout_without_gradients(monkeypatch, spec):
    monkeypatch.setattr("torchdrop.engine.patching.masks.has_fast_path", lambda x: False)
    model, batch = families.build("bert"), families.batch("bert")
    with RefusesAsMPS():
        with pytest.raises(AssertionError, match="MPS refuses"), torch.no_grad():
            model(**batch)
        td.apply(model, spec)
        model(**batch).loss.backward()
        td.mc_predict(model, batch, 2)
        td.shift(model, batch, 1)


def test_attention_dropout_is_refused_under_flex_attention():
    model = families.build("llama", attention="flex_attention")
    with pytest.raises(td.TorchdropError, match="attn_implementation='sdpa'"):
        td.apply(model, td.UniDrop())

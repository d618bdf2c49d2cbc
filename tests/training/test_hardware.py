import pytest
import torch

from torchdrop.training.hardware import choose_precision


@pytest.mark.parametrize(("has", "precision"), [({"amx_bf16": True}, "bf16"), ({}, "fp32")])
def test_a_cpu_gets_bf16_only_where_it_computes_in_it(monkeypatch, has, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has, raising=False)
    assert choose_precision("auto", "cpu") == precision
    assert choose_precision("fp32", "cpu") == "fp32"


def test_a_torch_that_cannot_ask_the_cpu_gets_fp32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert choose_precision("auto", "cpu") == "fp32"

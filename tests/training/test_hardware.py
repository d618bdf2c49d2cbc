import os

import pytest
import torch

from torchdrop.training.hardware import choose_precision, kernels_for


@pytest.mark.parametrize(("has", "precision"), [({"amx_bf16": True}, "bf16"), ({}, "fp32")])
def test_a_cpu_gets_bf16_only_where_it_computes_in_it(monkeypatch, has, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has, raising=False)
    assert choose_precision("auto", "cpu") == precision
    assert choose_precision("fp32", "cpu") == "fp32"


def test_a_torch_that_cannot_ask_the_cpu_gets_fp32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert choose_precision("auto", "cpu") == "fp32"


def test_kernel_caches_are_small_for_text_unless_the_user_sized_them(monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "500")
    with kernels_for("bf16", has_many_shapes=False):
        assert "LRU_CACHE_CAPACITY" not in os.environ
    with kernels_for("bf16", has_many_shapes=True):
        assert os.environ["LRU_CACHE_CAPACITY"] == "32"
        assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "500"
        assert torch.backends.mkldnn.enabled
    assert "LRU_CACHE_CAPACITY" not in os.environ
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "500"

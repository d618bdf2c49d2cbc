import os
from types import SimpleNamespace

import pytest
import torch

from torchdrop.training import hardware
from torchdrop.training.hardware import choose_precision, kernels_for, usable_threads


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


@pytest.fixture
def machine(monkeypatch):
    """Four cores with a clock that ``work`` moves on, while others and we keep some busy."""
    state = SimpleNamespace(now=0.0, busy=0.0, own=0.0, threads=4, quota=4)

    def work(seconds, others, ours=1):
        state.now += seconds
        state.own += ours * seconds
        state.busy += (others + ours) * seconds

    def cpu_times(percpu):
        return [SimpleNamespace(user=state.busy / 4, system=0)] * 4

    clock = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: state.own)
    monkeypatch.setattr(hardware, "time", clock)
    monkeypatch.setattr("psutil.cpu_times", cpu_times)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: state.quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: state.threads)
    monkeypatch.setattr(hardware, "_watch", hardware._CoreWatch())
    state.work = work
    return state


@pytest.mark.parametrize(("threads", "quota", "usable"), [(4, 4, 4), (1, 4, 1), (4, 2, 2)])
def test_threads_stay_within_torchs_count_and_the_quota(machine, threads, quota, usable):
    machine.threads, machine.quota = threads, quota
    machine.work(5, others=0.1, ours=3)
    assert usable_threads() == usable


def test_threads_give_way_to_other_processes_and_come_back(machine):
    answers = []
    for seconds, others in (1, 0.5), (0.01, 0), (1, 2), (1, 4), (1, 0):
        machine.work(seconds, others)
        machine.threads = usable_threads()
        answers.append(machine.threads)
    assert answers == [3, 3, 2, 1, 4]

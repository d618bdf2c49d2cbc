"""The contract. Every method must act on every family; each other test takes a third of the pairs.

Set TORCHDROP_ALL_CASES=1 to run every test on every pair.
"""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import torch

import torchdrop as td
from tests import families
from tests.helpers import (
    IMAGE_NOISES,
    METHODS,
    OBJECTIVES,
    apply_then_move,
    assert_same,
    gradients,
    snapshot,
    step,
)

GRID = [(family, spec) for family in families.TRANSFORMERS for spec in METHODS]
CASES = [("resnet", spec) for spec in (*IMAGE_NOISES, "droppath:p=0.5+moredrop", "moredropl")]
CASES += [("vit", "cutout"), ("vit", "patchdropout")]
# MoReDropL takes no noise.
_PAIRED = [spec for spec in OBJECTIVES if "moredropl" not in spec]
CASES += [("vit", f"patchdropout+{objective}") for objective in _PAIRED]
CASES += [("bert", f"droppath:p=0.5+{objective}") for objective in _PAIRED]
CASES += [("bart", "unidrop+simcut:p=0.3")]
every_case = pytest.mark.parametrize(("family", "spec"), GRID + CASES)


def some_cases(turn, without=None):
    """Every third diagonal of the grid, so that each method and each family is in it."""
    every = 1 if os.environ.get("TORCHDROP_ALL_CASES") else 3
    rows = list(families.TRANSFORMERS)
    share = [(f, s) for f, s in GRID if (rows.index(f) + METHODS.index(s) + turn) % every == 0]
    cases = [case for case in share + CASES if case[0] != without]
    return pytest.mark.parametrize(("family", "spec"), cases)


@some_cases(0)
def test_model_at_rest_is_the_untouched_model(family, spec):
    model, batch = families.build(family), families.batch(family)
    untouched = copy.deepcopy(model)
    untouched(**batch)  # transformers notes the problem type in the config
    td.apply(model, spec)
    step(model, batch)
    untouched.load_state_dict(model.state_dict())  # BatchNorm's statistics have moved
    assert type(model) is type(untouched)
    assert list(model.state_dict()) == list(untouched.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(untouched.forward)
    assert model.config.to_json_string() == untouched.config.to_json_string()
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            ours, theirs = model.eval()(**batch), untouched.eval()(**batch)
        assert list(ours) == list(theirs)
        assert torch.equal(ours.logits, theirs.logits)
        assert torch.equal(ours.loss, theirs.loss)


@every_case
def test_method_acts_and_follows_the_seed(family, spec):
    model, batch = families.build(family, dropout=0), families.batch(family)
    plain, _ = step(model, batch)
    before = copy.deepcopy(batch)
    handle = apply_then_move(model, spec)
    steps, state = [], handle.state_dict()
    for seed in (0, 1, 2, 3, 0):
        handle.load_state_dict(state)
        steps.append(step(model, batch, seed))
    assert any(abs(loss - plain) > 1e-5 for loss, _ in steps)
    assert len({float(loss) for loss, _ in steps}) > 1
    torch.testing.assert_close(steps[-1], steps[0], rtol=0, atol=0)
    torch.testing.assert_close(batch, before, rtol=0, atol=0)
    for _, grads in steps:
        assert grads.keys() == dict(model.named_parameters()).keys()


@some_cases(1)
def test_remove_restores_the_model_exactly(family, spec):
    model, batch = families.build(family), families.batch(family)
    expected, before = step(model, batch), snapshot(model)
    with td.apply(model, spec):
        step(model, batch)
    assert snapshot(model) == before
    torch.testing.assert_close(step(model, batch), expected, rtol=0, atol=0)


@some_cases(2)
def test_copies_are_independent_and_train_alike(family, spec):
    model, batch = families.build(family), families.batch(family)
    handle = apply_then_move(model, spec)
    step(model, batch, seed=2)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected, metrics = step(model, batch), handle.metrics
    for twin in twins:
        model.zero_grad()
        torch.testing.assert_close(step(twin, batch), expected, rtol=0, atol=0)
        step(twin, batch, seed=1)
        assert td.handle_of(twin) is not handle
        assert handle.metrics == metrics
        assert all(p.grad is None for p in model.parameters())
        td.handle_of(twin).remove()
        assert not any(module._forward_pre_hooks for module in twin.modules())
    assert td.handle_of(model) is handle


@some_cases(0, without="resnet")
def test_checkpointing_changes_no_gradient(family, spec):
    batch, results = families.batch(family), []
    for reentrant in (None, False, True):
        model = families.build(family)
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        apply_then_move(model, spec)
        results.append([step(model, batch, seed) for seed in (0, 1)])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@some_cases(1)
def test_every_parameter_gets_a_finite_gradient_under_autocast(family, spec):
    model, batch = families.build(family), families.batch(family)
    td.apply(model, spec)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            loss = model(**batch).loss
        grads = gradients(model, loss)
        assert grads.keys() == dict(model.named_parameters()).keys()
        assert all(grad.isfinite().all() for grad in grads.values())


@some_cases(2)
def test_bypassing_the_call_is_an_error(family, spec):
    model, batch = families.build(family), families.batch(family)
    td.apply(model, spec)
    with pytest.raises(td.TorchdropError, match=r"handle\.loss"):
        model.forward(**batch)


ZERO_RATES = [
    "dropout:p=0",
    "featuredropout:p=0",
    "layerdrop:p=0",
    "tokendropout:p=0",
    "unidrop:feature=0,structure=0,data=0",
    "moredrop:p=0",
    "moredropl:p=0",
    "rdrop:p=0",
    "droppath:p=0",
    "dropconnect:p=0",
    "drophead:p=0",
    "mixout:p=0",
    "moredrop:p=0,single_pass=true",
    "fraternal:p=0",
    "eld:p=0",
    "consistency:p=0",
    "worstcasedrop:p=0",
    "simcut:p=0",
    "none",
    "default",
]


@pytest.mark.parametrize("spec", ZERO_RATES)
@pytest.mark.parametrize("family", families.TRANSFORMERS)
def test_zero_rates_give_the_untouched_loss_and_gradients(family, spec):
    model, batch = families.build(family, dropout=0), families.batch(family)
    expected = step(model, batch)
    apply_then_move(model, spec)
    assert_same(step(model, batch), expected)


@pytest.mark.parametrize("spec", ["default", "unidrop:feature=0,structure=0,data=0"])
def test_no_method_leaves_even_the_masks_alone(spec):
    model, batch = families.build("bert"), families.batch("bert")
    expected = step(model, batch)
    td.apply(model, spec)
    torch.testing.assert_close(step(model, batch), expected, rtol=0, atol=0)


def test_saved_models_load_without_torchdrop(tmp_path):
    for family in families.TRANSFORMERS:
        model, batch = families.build(family), families.batch(family)
        td.apply(model, "dropout:p=0.3+unidrop+moredrop")
        step(model, batch)
        model.save_pretrained(tmp_path / family)
        torch.save((batch, model.eval()(**batch).logits.detach()), tmp_path / family / "case.pt")
    script = """
import pathlib, sys, torch, transformers
sys.modules["torchdrop"] = None
for folder in pathlib.Path(sys.argv[1]).iterdir():
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    batch, logits = torch.load(folder / "case.pt")
    model = getattr(transformers, name).from_pretrained(folder)
    torch.testing.assert_close(model(**batch).logits, logits)
    print(folder.name)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert sorted(done.stdout.split()) == sorted(families.TRANSFORMERS), done.stderr


def test_the_library_imports_nothing_heavier_than_torch():
    script = """
import sys, torch
before = set(sys.modules)
import torchdrop
for name in torchdrop.__all__:
    getattr(torchdrop, name)
print(*sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["torchdrop"], done.stderr

"""The maths and the contract, on whichever device is given. The test suite runs on a CPU alone."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing import assert_close

import torchdrop as td
from tests import families
from tests.helpers import IMAGE_NOISES, METHODS, apply_then_move, gradients, record_outputs, step

Failures = dict[str, list[str]]
_CASES = [(family, spec) for family in ("bert", "llama", "bart") for spec in METHODS]
_CASES += [("vit", "patchdropout"), ("vit", "patchdropout+rdrop")]
_CASES += [("resnet", spec) for spec in (*IMAGE_NOISES, "dropblock+moredrop")]
_same = partial(assert_close, rtol=1e-3, atol=1e-3)


def _built(family: str, device: torch.device, dropout: float = 0.1) -> tuple[nn.Module, Any]:
    batch = {name: value.to(device) for name, value in families.batch(family, size=8).items()}
    return families.build(family, dropout).to(device), batch


def _leaves_eval_mode_alone(device: torch.device, family: str, spec: str) -> None:
    model, batch = _built(family, device)
    with td.apply(model, spec):
        step(model, batch)
        applied = model.eval()(**batch).logits
    assert torch.equal(applied, model(**batch).logits)


def _acts_and_follows_the_seed(device: torch.device, family: str, spec: str) -> None:
    model, batch = _built(family, device, dropout=0)
    handle = apply_then_move(model, spec)
    state, steps = handle.state_dict(), []
    for seed in (0, 1, 2, 3, 4, 5, 6, 7, 0):
        handle.load_state_dict(state)
        steps.append(step(model, batch, seed))
    assert len({float(loss) for loss, _ in steps}) > 1, "every seed gave the same loss"
    _same(steps[-1], steps[0])


def _checkpoints(device: torch.device, family: str, spec: str) -> None:
    found = []
    for reentrant in (None, False, True):
        model, batch = _built(family, device)
        if reentrant is not None:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        apply_then_move(model, spec)
        found.append(step(model, batch))
    _same(found[1:], [found[0]] * 2)


def _trains_in_half_precision(device: torch.device, family: str, spec: str) -> None:
    model, batch = _built(family, device)
    td.apply(model, spec)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device.type, dtype):
            loss = model(**batch).loss
        grads = gradients(model, loss)
        assert grads.keys() == dict(model.named_parameters()).keys()
        assert all(grad.isfinite().all() for grad in grads.values()), f"not finite in {dtype}"


def _kl(a: Tensor, b: Tensor) -> Tensor:
    return (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1).mean()


# From both passes' losses and logits.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "moredrop": lambda dense, sub, a, b: dense + torch.tanh((sub - dense) / 2),
    "moredropl": lambda dense, sub, a, b: dense + torch.tanh((sub - dense) / 2),
    "rdrop": lambda one, two, a, b: (one + two) / 2 + (_kl(a, b) + _kl(b, a)) / 2,
    "simcut": lambda one, two, a, b: one + 3 * _kl(a, b),
    "fraternal": lambda one, two, a, b: (one + two) / 2 + 0.15 * (a - b).square().mean(),
    "eld": lambda dense, sub, a, b: sub + 0.25 * (a - b).square().mean(),
}


def _follows_its_formula(device: torch.device, spec: str) -> None:
    model, batch = _built("bert", device)
    logits = record_outputs(model.classifier)
    td.apply(model, spec)
    loss = model(**batch).loss
    losses = [nn.functional.cross_entropy(x, batch["labels"]) for x in logits]
    expected, weights = _FORMULAS[spec](*losses, *logits), list(model.parameters())
    _same(*((x, torch.autograd.grad(x, weights, retain_graph=True)) for x in (loss, expected)))


def _divides_in_chunks(device: torch.device, method: str) -> None:
    rows = 40 if device.type == "cpu" else 1000  # more than a chunk
    a, b = (torch.randn(rows, 20_000, device=device, requires_grad=True) for _ in "ab")
    mask, zero = torch.arange(rows, device=device) % 3 > 0, a.new_zeros(())
    found = getattr(td.Result(zero, a, mask), method)(td.Result(zero, b, mask))
    there, back = _kl(a[mask], b[mask]), _kl(b[mask], a[mask])
    expected = there if method == "kl" else (there + back) / 2
    _same(*((x, torch.autograd.grad(x * a.numel(), (a, b))) for x in (found, expected)))


def _drops_its_share(device: torch.device, name: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity())
    td.apply(model, f"{name}:p=0.3,target=0")
    x = model(torch.ones(2000, 8, 14, 14, device=device))
    assert_close(
        torch.stack([x.eq(0).float().mean(), x.mean()]).tolist(), [0.3, 1.0], rtol=0, atol=0.05
    )


def _skips_rows_exactly(device: torch.device, family: str) -> None:
    model, batch = _built(family, device, dropout=0)
    by_hand = copy.deepcopy(model)
    handle = td.apply(model, td.DropPath(0.5, by_depth=False))

    def mask(_module: nn.Module, _args: Any, x: Tensor) -> Tensor:
        return x * (torch.rand(len(x), 1, 1) < 0.5).to(x.device) / 0.5

    for site in handle.sites:
        by_hand.get_submodule(site.path).register_forward_hook(mask)
    _same(step(model, batch), step(by_hand, batch))
    assert "masks" not in td.inspect(model), "it fell back to masking"


CHECKS: dict[str, tuple[Callable[..., None], list[tuple[str, ...]]]] = {
    "Loss and gradients follow the formula": (_follows_its_formula, [(s,) for s in _FORMULAS]),
    "Divergences in chunks follow it": (_divides_in_chunks, [("kl",), ("divergence",)]),
    "A noise drops its share, and keeps the mean": (
        _drops_its_share,
        [("dropout",), ("droppath",), ("dropblock",), ("spatialdropout",)],
    ),
    "DropPath on kept rows equals masking": (
        _skips_rows_exactly,
        [("bert",), ("llama",), ("bart",), ("vit",)],
    ),
    "Eval mode is untouched": (_leaves_eval_mode_alone, _CASES),
    "A method acts, and follows the seed": (_acts_and_follows_the_seed, _CASES),
    "Checkpointing changes no gradient": (_checkpoints, [c for c in _CASES if c[0] != "resnet"]),
    "Gradients are finite in bf16 and fp16": (_trains_in_half_precision, _CASES),
}


def run(device: torch.device) -> Failures:
    """Return, for each check, the cases that failed and why."""
    failures: Failures = {}
    for name, (check, cases) in CHECKS.items():
        failures[name] = []
        for case in cases:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", td.TorchdropWarning)
                    check(device, *case)
            except Exception as error:
                why = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                failures[name].append(f"{' '.join(case)}: {why}")
    return failures


def table(failures: Failures) -> Iterator[str]:
    yield "### Checks\n\n| Check | Cases | Failed |\n|---|--:|--:|"
    for name, failed in failures.items():
        yield f"| {name} | {len(CHECKS[name][1])} | {len(failed)} |"
    for name, failed in failures.items():
        yield from (f"\nFAILED. {name}, {case}" for case in failed)

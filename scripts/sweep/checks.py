"""Whether a method works on a model, judged without torchdrop's own idea of its structure."""

from __future__ import annotations

import copy
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

import torchdrop as td
from scripts.sweep.zoo import Subject
from torchdrop.objectives.moredrop import LargeGapWarning

_LAYER = r"(Layer|Block\w*|Bottleneck|Residual|MBConv|Basic)$"
_FEED_FORWARD = r"(?i)mlp|feed_?forward|ffn|intermediate|moe|expert|densereludense|fc2"


class WrongError(Exception):
    """The method was accepted without a word, and did not do what it says."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise WrongError(failure)


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-6)


def _main(output: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))


def _pickles(model: nn.Module) -> bool:
    try:
        pickle.dumps(model)
    except Exception:  # some do not, with or without torchdrop
        return False
    return True


class _Softmaxes(TorchFunctionMode):
    """Counts the softmaxes over keys."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        self.count += "attention" in name or (name == "softmax" and result.ndim > 2)
        return result


class Trial:
    """One model, and each of its layers with the input that it gets in a dense pass."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.model = subject, subject.model
        self.layers: dict[str, tuple[nn.Module, Any]] = {}
        self.attending: set[str] = set()
        self.ran: set[str] = set()
        self.idle: list[str] | None = None
        self.pickles = _pickles(self.model)
        with ExitStack() as stack, warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            handle = stack.enter_context(self.applied("none"))
            for path, layer in self._repeated():
                # Not a hook, as some models call their layers' forward directly.
                stack.enter_context(patch.object(layer, "forward", self._keeper(path, layer)))
            for path, module in self.model.named_modules():
                stack.enter_context(
                    module.register_forward_hook(lambda *_, path=path: self.ran.add(path))
                )
            self.model(**subject.batch)
            self.dense = {}
            for path in self.layers:
                with handle.dense(), _Softmaxes() as softmaxes:
                    self.dense[path] = self._run(path)
                if softmaxes.count and re.search(r"(?i)atten|attn", repr(self.layers[path][0])):
                    self.attending.add(path)
        self.expected = self._predict()
        self.idle = self._idle_towers() or None
        self.note = "with `exclude=` for its idle tower" if self.idle else ""
        self.is_transformer = bool(self.attending)

    def _repeated(self) -> list[tuple[str, nn.Module]]:
        modules = dict(self.model.named_modules())
        found = [p for p, m in modules.items() if isinstance(m, GradientCheckpointingLayer)]
        found = [p for p in found if not re.search("Conv|Stage", type(modules[p]).__name__)] or [
            path
            for path, module in modules.items()
            if re.search(_LAYER, type(module).__name__)
            and re.search(r"\d$", path)
            and sum(p.ndim > 1 for p in module.parameters()) > 1
        ]
        # A few have no layer class, only lists of attentions, feed-forwards or convolutions.
        listed = r"(attentions|ffns|layers?|features)\.\d+$"
        found = found or [
            p for p, m in modules.items() if re.search(listed, p) and [*m.parameters()]
        ]
        outermost = [p for p in found if not any(p.startswith(f"{other}.") for other in found)]
        return [(path, modules[path]) for path in outermost]

    def _idle_towers(self) -> list[str]:
        """The parts for images or sound, which get no input from a batch of text."""
        paths = [
            path
            for path, module in self.model.named_modules()
            if re.search(r"vision|audio|visual|speech|image|encoder|projector|adapter", path)
            and not any(f"{ran}.".startswith(f"{path}.") for ran in self.ran)
            and sum(p.ndim > 1 for p in module.parameters()) > 3
        ]
        outermost = [p for p in paths if not any(p.startswith(f"{other}.") for other in paths)]
        is_text = "input_ids" in self.subject.batch
        return [p for p in outermost if is_text and not any(p.startswith(q) for q in self.layers)]

    def _keeper(self, path: str, layer: nn.Module) -> Callable[..., Any]:
        forward = layer.forward

        def keep(*args: Any, **kwargs: Any) -> Any:
            self.layers.setdefault(path, (layer, copy.deepcopy((args, kwargs))))
            return forward(*args, **kwargs)

        return keep

    def _run(self, path: str) -> Tensor:
        layer, arguments = self.layers[path]
        args, kwargs = copy.deepcopy(arguments)
        return _main(layer(*args, **kwargs))

    @torch.no_grad()
    def _predict(self, model: nn.Module | None = None) -> Tensor:
        model = model or self.model
        plain = {
            k: v for k, v in self.subject.batch.items() if k != "labels" or not self.subject.loss_fn
        }
        torch.manual_seed(0)
        output = model.eval()(**plain)
        model.train()
        return getattr(output, "logits", output)

    @contextmanager
    def applied(self, *methods: Any) -> Iterator[Any]:
        saved = copy.deepcopy(dict(self.model.named_buffers()))
        methods = tuple(
            replace(m, exclude=self.idle) if self.idle and isinstance(m, td.Noise) else m
            for m in methods
        )
        try:
            with td.apply(self.model, *methods, loss_fn=self.subject.loss_fn) as handle:
                yield handle
        finally:
            self._restore(saved)

    def _restore(self, buffers: dict[str, Tensor]) -> None:
        for name, buffer in self.model.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.data = buffers[name].clone()

    @torch.no_grad()
    def untouched_layers(self, *noises: Any) -> set[str]:
        """The layers whose output these noises alone never change."""
        silent = [] if any(isinstance(n, td.Dropout) for n in noises) else self._silence()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with self.applied(*silent, *noises) as handle, handle.noisy():
                return {
                    path
                    for path, dense in self.dense.items()
                    if not any(_differ(self._run(path), dense) for _ in range(3))
                }

    def _silence(self) -> list[Any]:
        """The model's own noise must not be taken for the method's."""
        for module in self.model.modules():
            if re.search("DropPath|StochasticDepth", type(module).__name__):
                module.p = module.drop_prob = 0.0
        has_rates = "found no" not in td.inspect(self.model, td.Dropout(0))
        return [td.Dropout(0)] if has_rates else []

    def _step(self, model: nn.Module, seed: int) -> tuple[Any, list[Tensor]]:
        torch.manual_seed(seed)
        np.random.seed(seed)  # SpecAugment draws from NumPy
        model.zero_grad()
        output = model(**self.subject.batch)
        output.loss.backward()
        return output, [p.grad.clone() for p in model.parameters() if p.grad is not None]

    def contract(self, *methods: Any) -> None:
        """``methods`` end in MoReDrop, so the output is the dense pass's."""
        model, keys = self.model, list(self.model.state_dict())
        buffers = copy.deepcopy(dict(model.named_buffers()))
        with self.applied(*methods) as handle:
            output, grads = self._step(model, 0)
            gap = handle.metrics["gap"]
            other, _ = self._step(model, 1)
            require(all(grad.isfinite().all() for grad in grads), "a gradient is not finite")
            require(not _differ(other.logits, output.logits), "the dense pass is random")
            require(gap != handle.metrics["gap"], "the sub-model is not random")
            self._restore(buffers)
            require(torch.equal(self._predict(), self.expected), "eval output changed")
            require(list(model.state_dict()) == keys, "state_dict keys changed")
            model.zero_grad()
            twin = self._copy()
            if getattr(twin, "supports_gradient_checkpointing", False):
                twin.activation_checkpointing_enable()
            _, again = self._step(twin, 0)
            scale = max(float(grad.abs().max()) for grad in grads)
            same = len(again) == len(grads) and all(
                torch.allclose(a, b, atol=1e-4 * scale) for a, b in zip(again, grads, strict=True)
            )
            require(same, "a copy, with checkpointing, has other gradients")
        require(not any(m._forward_pre_hooks for m in [model, *model.children()]), "hooks remain")

    def _copy(self) -> Any:
        return pickle.loads(pickle.dumps(self.model)) if self.pickles else copy.deepcopy(self.model)


def moredrop(trial: Trial) -> str:
    """With dropout, or with DropConnect where some layer has no dropout rate to set."""
    stages = [name for name, child in trial.model.named_children() if "Conv" in repr(child)]
    for noise in (
        td.Dropout(0.2),
        td.DropConnect(0.2),
        td.SpatialDropout(0.2, target=stages or None),
    ):
        if "Problems" not in td.inspect(trial.model, noise) and not trial.untouched_layers(noise):
            trial.contract(noise, td.MoReDrop())
            return "" if isinstance(noise, td.Dropout) else f"with {type(noise).__name__}"
    raise WrongError("no noise reached every layer")


def unidrop(trial: Trial) -> str:
    trial.contract(td.UniDrop(structure=0.3), td.MoReDrop())
    with_ffn = {
        p for p, (layer, _) in trial.layers.items() if re.search(_FEED_FORWARD, repr(layer))
    }
    wanted = {"attention": trial.attending, "qkv": trial.attending, "activation": with_ffn}
    for position, layers in wanted.items():
        if layers:
            missed = trial.untouched_layers(td.FeatureDropout(0, **{position: 0.5})) & layers
            require(not missed, f"no {position} dropout in {min(missed, default='')}")
    # Only the first layer of a stack may be one that the others depend on.
    kept = trial.untouched_layers(td.LayerDrop(0.999))
    require(all(re.search(r"\b0$", path) for path in kept), f"never skips {max(kept, default='')}")
    for noise in (td.TokenDropout(0.5, keep=0), td.FeatureDropout(0, output=0.5)):
        with trial.applied(*trial._silence(), noise, td.MoReDrop()) as handle:
            trial.model(**trial.subject.batch)
            require(handle.metrics["gap"] != 0, f"{type(noise).__name__} changed nothing")
    return ""


def droppath(trial: Trial) -> str:
    trial.contract(td.DropPath(0.5, by_depth=False), td.MoReDrop())
    # A block that changes its input's shape may have no shortcut, and so no branch to drop.
    same_shape = {
        p for p, out in trial.dense.items() if out.shape == _main(trial.layers[p][1]).shape
    }
    missed = trial.untouched_layers(td.DropPath(0.5, by_depth=False)) & same_shape
    require(not missed, f"no branch dropped in {min(missed, default='')}")
    return ""


CHECKS = {"MoReDrop": moredrop, "UniDrop": unidrop, "DropPath": droppath}


def verdict(check: Callable[[Trial], str], trial: Trial) -> tuple[str, str]:
    """``works``, ``refused``, ``broken`` (an error of another kind) or ``silently wrong``."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", td.TorchdropWarning)
            warnings.simplefilter("ignore", LargeGapWarning)  # random weights can give any gap
            require(trial.layers, "the script found no layer to check")
            return "works", " and ".join(filter(None, [check(trial), trial.note]))
    except (td.TorchdropError, td.TorchdropWarning) as error:
        sentence = re.split(r"(?<=[a-z')]{2})\. |\n", str(error))[0].rstrip(".")
        return "warns" if isinstance(error, Warning) else "refused", sentence
    except WrongError as error:
        return "silently wrong", str(error)
    except Exception as error:
        return "broken", f"{type(error).__name__}: {str(error).splitlines()[0][:120]}"

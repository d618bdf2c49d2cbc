"""Finds, in the graph of a real call, the modules that end a layer's residual branches."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

from torchdrop.extend import Part, Patch, tensors

# Past one of these, a factor on the operand is no longer a factor on the branch.
_HEAVY = re.compile(r"(?i)mm|linear|convolution|norm|rnn|attention|embedding")
_GATE = re.compile(r"(?i)sigmoid|softmax")


def _inputs_of(node: Any) -> list[Any]:
    return [below for below, _ in node.next_functions if below is not None]


class LayerGraph:
    """The autograd graph of one dry run of a layer.

    A residual sum adds two values that follow from the layer's input. Its shortcut is the one with
    fewer weights or norms on the way, and its branch is the other.
    """

    def __init__(self, layer: Part, patch: Patch, args: Any, kwargs: Any) -> None:
        self._outputs: dict[Part, list[Any]] = {}
        self._depths: dict[Any, int] = {}
        """For each node that follows from the input, the fewest heavy operations up to it."""
        self._sums: list[tuple[Any, Any]] = []
        """Each residual sum and its branch, in the order in which they were computed."""
        if found := tensors.main_input(args, kwargs):
            # A checkpoint around the layer must not see what this run saves for backward.
            unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x)
            with patch.dry_run(layer.module, isolated=True), torch.enable_grad(), unsaved:
                for part in layer.walk():
                    vars(part.module)["forward"] = partial(self._record, part, part.module.forward)
                x = found[1].detach().requires_grad_().clone()
                self._depths[x.grad_fn] = 0
                args, kwargs = tensors.with_input(args, kwargs, found[0], x)
                layer.module.forward(*args, **kwargs)
            for node in self._outputs.pop(layer):
                self._measure(node)

    def _record(self, part: Part, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        nodes = [x.grad_fn for x in tensors.tensors_in(output)[:1] if x.grad_fn is not None]
        self._outputs.setdefault(part, []).extend(nodes)
        return output

    def _measure(self, last: Any) -> None:
        waiting, seen = [last], set(self._depths)
        while waiting:
            node = waiting[-1]
            if unseen := [below for below in _inputs_of(node) if below not in seen]:
                waiting += unseen
                continue
            waiting.pop()
            operands = [below for below in _inputs_of(node) if below in self._depths]
            if operands and node not in seen:
                depths = [self._depths[operand] for operand in operands]
                self._depths[node] = min(depths) + bool(_HEAVY.search(node.name()))
                if node.name().startswith("AddBackward") and len(operands) == 2:
                    deepest = (
                        operand for operand in operands if self._depths[operand] == max(depths)
                    )
                    self._sums += [(node, operand) for operand in deepest]
            seen.add(node)

    def _tail(self, node: Any) -> Iterator[Any]:
        """A branch's last operations, back to the last heavy one."""
        waiting, seen = [node], {node}
        while waiting:
            yield (node := waiting.pop())
            if not (_HEAVY.search(node.name()) or _GATE.search(node.name())):
                found = [b for b in _inputs_of(node) if b in self._depths and b not in seen]
                waiting += found
                seen.update(found)

    def end_for(self, guess: Part) -> Part | None:
        """Return the guess if it ends a branch, or else the end of the branch that it lies beside.

        A run that shows no residual sum, as through an opaque function, leaves the guess as it is.
        """
        nodes = {node for node in self._outputs.get(guess, ()) if node in self._depths}
        tails = [(total, set(self._tail(branch))) for total, branch in self._sums]
        if not (nodes and tails) or any(nodes & tail for _, tail in tails):
            return guess

        @cache
        def follows(node: Any) -> bool:
            return node in nodes or any(follows(b) for b in _inputs_of(node) if b in self._depths)

        tail = next((tail for total, tail in tails if follows(total)), set())
        ends = (
            part for part, found in self._outputs.items() if len(found) == 1 and found[0] in tail
        )
        return next((part for part in ends if any(True for _ in part.module.parameters())), None)

"""Listens to the backward pass of one compiled call, if the program ever runs it.

Running that backward ourselves would compile it early, use up its donated buffers and add
launches to the report.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..base.interrupts import reraise_interrupt
from ..base.skips import Reason, Skip
from ..graphs.call import BASE, copy_of
from ..trace.graph_outputs import GRADIENT, INPUT
from ..trace.subclasses import flattened, is_wrapper
from .writes import WriteWatch


@dataclass(frozen=True)
class Observed:
    """One backward pass. `read` gives its tangents and gradients by label, or raises Skip."""

    read: Callable[[], tuple[dict[str, Tensor], dict[str, Tensor | None]]]
    changed: Sequence[str]  # the inputs and outputs that were written to since the forward


class BackwardTap:
    """Made before the call, since a write to an input changes where its gradient goes."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._first_number = torch.autograd._get_sequence_nr()
        self._edges = {
            name: get_gradient_edge(value)
            for name, value in inputs.items()
            if isinstance(value, Tensor) and value.requires_grad
        }
        self._lossy = _lossy_saved_tensor_hooks()

    def attach(
        self,
        values: Mapping[str, Any],
        listener: Callable[[Observed], None],
        on_start: Callable[[Callable[[], dict[str, Tensor]]], None] | None = None,
    ) -> bool:
        """Whether the call, whose labelled `values` these are, has a backward pass to hear.

        `listener` is called after that pass. `on_start` is called before it, with a function that
        gives the tangents or raises Skip.
        """
        ends = list(self._ends(values))
        if not ends:
            return False
        node = ends[0][0]
        arrivals = {slot: end for other, slot, *end in reversed(ends) if other is node}
        names = {(edge.node, edge.output_nr): name for name, edge in self._edges.items()}
        departures = [names.get(edge) for edge in node.next_functions]
        # AOTAutograd cuts off an input that it believes to have no gradient, which eager may deny.
        all_named = all(edge in names for edge in node.next_functions if edge[0] is not None)
        cut_off = [name for name in self._edges if name not in departures] if all_named else []
        hooks = _NodeHooks(arrivals, departures, cut_off, WriteWatch(values), listener)
        hooks.on_start = on_start
        if self._lossy:
            hooks.problem = "saved-tensor hooks may change what the backward reads"
        elif len(names) < len(self._edges) or not any(departures):
            hooks.problem = "inputs share their history"
        node.register_prehook(hooks.before)
        node.register_hook(hooks.after)
        return True

    def _ends(self, values: Mapping[str, Any]) -> Iterator[tuple[Any, int, str, dict[str, Any]]]:
        """The compiled function's node, and which of its outputs each label is."""
        for label, value in values.items():
            if not isinstance(value, Tensor) or not value.requires_grad:
                continue
            options: list[Any] = [(value.grad_fn, value.output_nr, label, value)]
            if (base := value._base) is not None:
                options.append((base.grad_fn, base.output_nr, BASE + label, base))
            elif label.startswith(INPUT) and self._is_new(value.grad_fn):
                # AOTAutograd copies an input's new value into it, outside its function.
                options += [(*edge, label, value) for edge in value.grad_fn.next_functions]  # type: ignore[union-attr]
            for node, slot, name, tensor in options:
                if self._is_new(node) and type(node).__name__ == "CompiledFunctionBackward":
                    form = {"size": tensor.shape, "dtype": tensor.dtype, "device": tensor.device}
                    yield node, slot, name, {} if is_wrapper(tensor) else form
                    break

    def _is_new(self, node: Any) -> bool:
        return node is not None and node._sequence_nr() >= self._first_number


class _NodeHooks:
    """They hold no node and no tensor of the caller's, and let go of the listener after one use."""

    def __init__(
        self,
        arrivals: Mapping[int, Any],
        departures: Sequence[str | None],
        cut_off: Sequence[str],
        watch: WriteWatch,
        listener: Callable[[Observed], None],
    ) -> None:
        self.problem: str | None = None
        self.on_start: Callable[[Callable[[], dict[str, Tensor]]], None] | None = None
        self._arrivals, self._departures, self._cut_off = arrivals, departures, cut_off
        self._listener: Callable[[Observed], None] | None = listener
        self._tangents: dict[int, Tensor] = {}
        self._watch = watch
        self._changed: list[str] = []

    def before(self, tangents: Sequence[Tensor | None]) -> None:
        # Compiled autograd traces hooks instead of running them.
        if torch.compiler.is_dynamo_compiling() or self._listener is None:
            return
        try:
            self._tangents = {i: copy_of(t) for i, t in enumerate(tangents) if t is not None}
            self._changed = self._watch.changed()
        except RuntimeError as error:
            reraise_interrupt(error)
            self.problem = f"the backward's inputs cannot be read ({type(error).__name__})"
        on_start, self.on_start = self.on_start, None
        if on_start:
            on_start(lambda: self._labelled(self._tangents))

    def after(self, gradients: Sequence[Tensor | None], _: object) -> None:
        if torch.compiler.is_dynamo_compiling() or self._listener is None:
            return
        listener, self._listener = self._listener, None
        tangents, self._tangents = self._tangents, {}
        listener(
            Observed(lambda: (self._labelled(tangents), self._by_input(gradients)), self._changed)
        )

    def _labelled(self, tangents: Mapping[int, Tensor]) -> dict[str, Tensor]:
        if self.problem:
            raise Skip(Reason.GRADIENTS, self.problem)
        if tangents.keys() - self._arrivals.keys():
            raise Skip(Reason.GRADIENTS, "a gradient arrives through a view of a mutated input")
        if any(
            type(tangent) is not Tensor
            or torch._C._functorch.is_functorch_wrapped_tensor(tangent)
            or torch._C._functorch.is_legacy_batchedtensor(tangent)
            for tangent in flattened({str(slot): t for slot, t in tangents.items()}).values()
        ):
            raise Skip(Reason.GRADIENTS, "a tangent is not a plain tensor")
        # The compiled backward is given zeros for an output that nothing used.
        return {
            label: tangents[slot] if slot in tangents else torch.zeros(**form)
            for slot, (label, form) in sorted(self._arrivals.items())
            if slot in tangents or form
        }

    def _by_input(self, gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
        found = dict(zip(self._departures, gradients, strict=True)) | dict.fromkeys(self._cut_off)
        return {GRADIENT + name: gradient for name, gradient in found.items() if name}


def _lossy_saved_tensor_hooks() -> bool:
    """Those of torch itself, for checkpointing and offloading, give back what they were given."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and not all(
        getattr(hook, "__module__", "").startswith(("torch.utils.", "torch.autograd."))
        for hook in hooks
    )

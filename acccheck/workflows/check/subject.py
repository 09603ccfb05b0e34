"""Runs the user's model any number of times from the same state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from ...base.contents import contents, fact
from ...base.errors import InputError
from ...base.interrupts import reraise_interrupt
from ...base.isolation import unobserved
from ...inductor import frontend
from ...trace.graph_outputs import INPUT, OUTPUT, GraphOutputs
from ...trace.graph_recorder import Run, record
from .copying import copied
from .gradients import gradients
from .keywords import Options, signature
from .restoring import ExternalTensors, same_python_state, same_random_numbers

_MODEL = "model"


@dataclass(frozen=True)
class RunResult:
    """What the caller sees of one run: its results, its arguments afterwards, and gradients."""

    outcome: GraphOutputs
    facts: dict[str, Any] = field(default_factory=dict)  # the values that are no tensors


class UserModel:
    """The model and arguments given to `check`, with a method for each way of running them.

    Every run gets fresh copies and the same random state, and what it changes outside those is put
    back afterwards. So the runs can be compared, and the user's objects stay as they were.
    """

    def __init__(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
    ) -> None:
        self._model, self._options = model, options
        self._names, self._keywords = _names(callable_of(model), len(args)), list(kwargs)
        self._arguments = dict(zip(self._names, args, strict=True)) | dict(kwargs)
        self._externals = ExternalTensors()
        self._other_leaves: dict[int, Tensor] = {}
        self._backward = options.backward and torch.is_grad_enabled()
        self.no_gradients = ""  # why, if eager's backward pass raised
        if options.compile and frontend.is_compiled(model):
            raise InputError(
                "the model is compiled already, so torch.compile's options would not apply. "
                "Leave them out, or pass the model that you gave to torch.compile"
            )

    def eager(self) -> RunResult:
        """Runs without compiling. Call it first: it finds what the other runs must restore."""
        with self._fresh_copy() as copy, frontend.uncompiled():
            with self._externals.besides(value for _, value in contents(copy.roots)):
                values = copy.forward(copy.model)
                try:
                    values |= self._gradients(copy, values)
                except (RuntimeError, NotImplementedError) as error:
                    reraise_interrupt(error)
                    self._backward, self.no_gradients = False, str(error).partition("\n")[0]
            return copy.result(values)

    def compiled(self, ready: Callable[[], object] = lambda: None, leaving: str = "") -> RunResult:
        """Runs under `torch.compile`. `ready` is called after the `earlier` calls.

        `leaving` names a submodule to leave uncompiled.
        """
        with self._fresh_copy() as copy:
            if leaving:
                module = getattr(copy.model, "_orig_mod", copy.model).get_submodule(leaving)
                module.forward = torch.compiler.disable(module.forward)
            values = copy.forward(self._compile(copy.model), ready)
            return copy.result(values | self._gradients(copy, values))

    def traced(self) -> RunResult:
        """Runs Dynamo's graphs with no backend, which shows a fault in tracing alone."""
        with frontend.graphs_only():
            return self.compiled()

    def recorded(self, max_bytes: int) -> Run:
        """Runs eagerly and records the ATen ops, which the verdict needs. May raise `Skip`."""
        with self._fresh_copy() as copy, frontend.uncompiled():

            def observe(_: object) -> dict[str, Any]:
                values = copy.forward(copy.model)
                values |= self._gradients(copy, values)
                return {k: v for k, v in values.items() if isinstance(v, Tensor)}

            run = record(observe, {}, max_bytes=max_bytes)
            return Run(
                run.trace,
                copy.result(run.outcome.values).outcome,
                run.random,
                run.elements,
                run.error,
            )

    def _compile(self, model: Any) -> Any:
        return (
            model if frontend.is_compiled(model) else torch.compile(model, **self._options.compile)
        )

    def _gradients(self, copy: _ModelCopy, values: Mapping[str, Any]) -> dict[str, Tensor]:
        if not self._backward:
            return {}
        outputs = [v for k, v in values.items() if k.startswith(OUTPUT) and isinstance(v, Tensor)]
        return gradients(outputs, copy.leaves, self._other_leaves, copy.first)

    @contextlib.contextmanager
    def _fresh_copy(self) -> Iterator[_ModelCopy]:
        first = torch.autograd._get_sequence_nr()
        # An exported program is not copied: each of its modules is new, on the program's tensors.
        exported = isinstance(self._model, torch.export.ExportedProgram)
        name = _MODEL + "_" * (_MODEL in self._arguments)
        roots, leaves = copied(self._arguments | ({} if exported else {name: self._model}))
        model = callable_of(self._model) if exported else roots[name]
        if exported:
            leaves |= {f"{name}.{k}": v for k, v in model.named_parameters() if v.requires_grad}
        earlier = [copied({"": call})[0][""] for call in self._options.earlier]
        args, kwargs = [roots[k] for k in self._names], {k: roots[k] for k in self._keywords}
        state = {name: model} if exported else {}
        try:
            with same_random_numbers(), same_python_state(roots):
                yield _ModelCopy(model, args, kwargs, earlier, roots, state, leaves, first)
        finally:
            self._externals.restore()


@dataclass(frozen=True)
class _ModelCopy:
    """The copies of the model and its arguments that one run works on."""

    model: Any
    args: list[Any]
    kwargs: dict[str, Any]
    earlier: list[tuple[Any, ...]]
    roots: dict[str, Any]  # the copies
    borrowed: dict[str, Any]  # what the run may change, though it is no copy
    leaves: dict[str, Tensor]
    first: int

    def forward(self, model: Any, ready: Callable[[], object] = lambda: None) -> dict[str, Any]:
        for args in self.earlier:
            model(*args, **self.kwargs)
        ready()
        result = model(*self.args, **self.kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        outputs = {f"{OUTPUT}{index}": value for index, value in enumerate(results)}
        inputs = {INPUT + name: value for name, value in (self.roots | self.borrowed).items()}
        found: dict[str, Any] = {f"{OUTPUT}count": len(results)}
        met: set[int] = set()  # an optimizer leads to the model's parameters a second time
        for label, value in contents(outputs | inputs, into_code=True):
            if label.startswith(INPUT) and isinstance(value, Tensor):
                if id(value) in met:
                    continue
                met.add(id(value))
            found[label] = value
        return found

    def result(self, values: Mapping[str, Any]) -> RunResult:
        """Collects the run's values, and copies those that are about to be restored."""
        arrays = {k: _as_tensor(v) for k, v in values.items() if isinstance(v, numpy.ndarray)}
        tensors = {k: v for k, v in (dict(values) | arrays).items() if _is_real(v)}
        outcome = GraphOutputs.of(tensors)
        own = {id(value) for _, value in contents(self.roots)}
        with unobserved():
            kept = {
                k: v if id(values.get(k)) in own and not self.borrowed else v.detach().clone()
                for k, v in outcome.values.items()
            }
        facts = {k: _tensor_fact(v) if k in tensors else fact(v) for k, v in values.items()}
        return RunResult(GraphOutputs(kept, outcome.aliases), facts)


def callable_of(model: Any) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model):
        raise InputError(
            f"check takes a function, a module or an ExportedProgram, not a {type(model).__name__}"
        )
    return model


def _names(function: Any, count: int) -> list[str]:
    """For the positional arguments: the parameters' own, as far as they have any."""
    found = signature(function)
    parameters = found.parameters.values() if found else ()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if any(p.kind == p.POSITIONAL_ONLY for p in parameters):
        names = []
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]


def _tensor_fact(value: Any) -> str:
    return "a tensor that requires grad" if getattr(value, "requires_grad", False) else "a tensor"


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_meta or value.is_nested)


def _as_tensor(array: Any) -> Tensor | None:
    return torch.from_numpy(array.copy()) if array.dtype.kind in "biufc" else None

"""Runs the user's model any number of times from the same state, and leaves it as it was.

Each run works on copies of the model and its arguments. What it changes outside those is put back
afterwards: random generators, closures, globals, and the tensors that it reaches through them.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.comparing import is_equal
from ...base.contents import contents, fact, is_users_class
from ...base.copies import copy_values, has_memory, raw_bytes
from ...base.errors import InputError, ignoring, reraise_interrupt
from ...base.isolation import unobserved
from ...base.sources import shorten
from ...graphs.call import Interior, random_tangents
from ...inductor import frontend
from ...trace.graph_recorder import Run, record
from ...trace.graph_trace import GRADIENT, INPUT, OUTPUT, GraphOutputs
from ...trace.ops import leaves, written_tensors
from ...trials import call

_OF_COMPILE = ("fullgraph", "dynamic", "backend", "mode", "options")


@dataclass(frozen=True)
class Options:
    """The keywords of `acccheck.check` itself, which docs/check.md describes."""

    comparator: Callable[[Any, Any], bool] | None = None
    compile: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = True
    earlier: Sequence[tuple[Any, ...]] = ()


def split(function: Any, keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Returns `check`'s options and the model's keywords. An ambiguous keyword is an error."""
    parameters = call.parameters_of(function)
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    named -= set(getattr(function, "keywords", ()))  # those that a `partial` has bound
    own = {f.name: keywords[f.name] for f in fields(Options) if f.name in keywords}
    for name in own.keys() & named:
        raise InputError(
            f"{name}= is a keyword of both acccheck.check and the model. Give the model its own "
            f"with functools.partial(model, {name}=...), or wrap it in a function"
        )
    direct = {name: keywords[name] for name in _OF_COMPILE if name in keywords.keys() - named}
    for name in direct if any(p.kind is p.VAR_KEYWORD for p in parameters) else ():
        raise InputError(
            f"{name}= may be meant for torch.compile or for the model's **kwargs. Write "
            f"compile={{{name!r}: ...}} for the one, or functools.partial(model, {name}=...)"
        )
    for name in ("compile", "settings"):
        if not isinstance(own.get(name, {}), Mapping):
            raise InputError(f"{name}= takes a dict of keywords")
    for name in direct.keys() & own.get("compile", {}).keys():
        raise InputError(f"{name} is given twice: by itself and in compile=")
    if not all(isinstance(args, tuple) for args in own.get("earlier", ())):
        raise InputError("earlier= takes a list with a tuple of arguments for each call")
    rest = {name: value for name, value in keywords.items() if name not in (*own, *direct)}
    own["compile"] = {**own.get("compile", {}), **direct}
    return Options(**own), rest


@dataclass(frozen=True)
class RunResult:
    """What the caller sees of one run: its results, its arguments afterwards, and gradients."""

    outcome: GraphOutputs
    facts: dict[str, Any] = field(default_factory=dict)  # the values that are no tensors

    def unlike(self, other: RunResult) -> list[str]:
        """The labels of the tensors that both runs have, and that are not the same in both."""
        values = self.outcome.values
        pairs = ((k, values[k], v) for k, v in other.outcome.values.items() if k in values)
        return [label for label, a, b in pairs if not (has_form(a, b) and is_equal(a, b))]


def has_form(actual: Tensor, expected: Tensor) -> bool:
    return all(getattr(actual, a) == getattr(expected, a) for a in ("shape", "dtype", "device"))


class UserModel:
    """The model and arguments given to `check`, with a method for each way of running them.

    Every run gets fresh copies and the same random state, and what it changes outside those is put
    back afterwards. So the runs can be compared, and the user's objects stay as they were.
    """

    def __init__(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
    ) -> None:
        self._model, self._options = model, options
        inner = getattr(model, "_orig_mod", model)
        self.name = str(getattr(inner, "__name__", type(inner).__name__))
        function = inspect.unwrap(getattr(inner, "forward", getattr(inner, "func", inner)))
        code = getattr(function, "__code__", None)
        self.source = code and shorten(f"{code.co_filename}:{code.co_firstlineno}")
        self.modules = dict(inner.named_modules() if isinstance(inner, torch.nn.Module) else ())
        names = [name for name in call.positional_names(callable_of(model)) if name not in kwargs]
        names += (f"args[{at}]" for at in range(len(names), len(args)))
        self._positional, self._keywords = dict(zip(names, args, strict=False)), dict(kwargs)
        self._externals = _ExternalTensors()
        # The leaves that are no argument or parameter, so that every run numbers them alike.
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
            self._externals.inside = {_storage(own) for own in copy.objects if has_memory(own)}
            with self._externals:
                values = self._forward(copy, copy.model)
                try:
                    values |= self._gradients(copy, values)
                except RuntimeError as error:
                    reraise_interrupt(error)
                    self._backward, self.no_gradients = False, str(error).partition("\n")[0]
            return copy.result(values)

    def compiled(self, ready: Callable[[], object] = lambda: None, leaving: str = "") -> RunResult:
        """Runs under `torch.compile`. `ready` is called after the `earlier` calls.

        `leaving` names a submodule to leave uncompiled.
        """
        with self._fresh_copy() as copy:
            model = copy.model
            if leaving:
                module = getattr(model, "_orig_mod", model).get_submodule(leaving)
                module.forward = torch.compiler.disable(module.forward)
            if not frontend.is_compiled(model):
                model = torch.compile(model, **self._options.compile)
            values = self._forward(copy, model, ready)
            return copy.result(values | self._gradients(copy, values))

    def recorded(self, max_bytes: int) -> Run:
        """Runs eagerly and records the ATen ops, which the verdict needs. May raise `Skip`."""
        with self._fresh_copy() as copy, frontend.uncompiled():

            def observe(_: object) -> dict[str, Any]:
                values = self._forward(copy, copy.model)
                values |= self._gradients(copy, values)
                return {k: v for k, v in values.items() if isinstance(v, Tensor)}

            run = record(observe, {}, max_bytes=max_bytes)
            return replace(run, outcome=copy.result(run.outcome.values).outcome)

    @contextlib.contextmanager
    def _fresh_copy(self) -> Iterator[_ModelCopy]:
        """Copying a function copies no closure or global, so what it reaches there is put back."""
        copy = _ModelCopy(self._model, self._positional | self._keywords, self._options.earlier)
        own = {id(value) for value in copy.objects if not isinstance(value, FunctionType)}
        reached = {id(v): v for _, v in contents(copy.roots, into_code=True) if id(v) not in own}
        users = (v for v in reached.values() if is_users_class(type(v)) and not torch.is_tensor(v))
        state = [*reached.values(), *(getattr(value, "__dict__", None) for value in users)]
        with call.same_random_numbers(), call.putting_back(state) as stack:
            stack.callback(self._externals.restore)
            yield copy

    def _forward(
        self, copy: _ModelCopy, model: Any, ready: Callable[[], object] = lambda: None
    ) -> dict[str, Any]:
        """Makes the call, and labels all that is in its results and its arguments afterwards."""
        kwargs = {name: copy.roots[name] for name in self._keywords}
        for args in copy.earlier:
            model(*args, **kwargs)
        ready()
        result = model(*(copy.roots[name] for name in self._positional), **kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        outputs = {f"{OUTPUT}{index}": value for index, value in enumerate(results)}
        inputs = {INPUT + name: value for name, value in (copy.roots | copy.borrowed).items()}
        found: dict[str, Any] = {f"{OUTPUT}count": len(results)}
        first: dict[int, str] = {}  # an optimizer leads to the model's parameters a second time
        for label, value in contents(outputs | inputs, into_code=True):
            is_input = label.startswith(INPUT) and isinstance(value, Tensor)
            if not is_input or first.setdefault(id(value), label) == label:
                found[label] = value
        return found

    def _gradients(self, copy: _ModelCopy, values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Backpropagates fixed random tangents from the outputs, without touching any `.grad`."""
        outputs = (v for k, v in values.items() if self._backward and k.startswith(OUTPUT))
        ends = [v for v in outputs if call.requires_grad(v) and v.layout == torch.strided]
        reached = copy.outside_leaves(ends)
        self._other_leaves |= reached
        numbered = enumerate(self._other_leaves.items())
        roots = copy.leaves | {f"outside tensor {n}": v for n, (k, v) in numbered if k in reached}
        if not (ends and roots):
            return {}
        with torch.autograd.set_multithreading_enabled(False):
            tangents = random_tangents(ends)
            found = torch.autograd.grad(ends, [*roots.values()], tangents, allow_unused=True)
        pairs = zip(roots.items(), found, strict=True)
        return {GRADIENT + k: torch.zeros_like(v) if own is None else own for (k, v), own in pairs}


class _ModelCopy:
    """The copies of the model and its arguments that one run works on."""

    def __init__(self, model: Any, arguments: dict[str, Any], earlier: Sequence[Any]) -> None:
        self._first = torch.autograd._get_sequence_nr()  # older autograd nodes are the caller's
        self.earlier = [copied({"": args})[0][""] for args in earlier]
        self.borrowed: dict[str, Any] = {}  # what the run may change, though it is no copy
        name = "model_" if "model" in arguments else "model"
        if isinstance(model, torch.export.ExportedProgram):
            # It is not copied: each of its modules is new, on the program's own tensors.
            self.roots, self.leaves = copied(arguments)
            self.model = self.borrowed[name] = callable_of(model)
            self.leaves |= {k: v for k, v in self.model.named_parameters(name) if v.requires_grad}
        else:
            self.roots, self.leaves = copied(arguments | {name: model})
            self.model = self.roots[name]

    @property
    def objects(self) -> Iterator[Any]:
        return (value for _, value in contents(self.roots))

    def outside_leaves(self, ends: Sequence[Tensor]) -> dict[int, Tensor]:
        """By id, the leaves of `ends` that are no copies.

        Those behind the caller's own graph are left out, since a backward pass would free it.
        """
        new = call.autograd_nodes((end.grad_fn for end in ends), self._first)
        behind = set(call.autograd_nodes(n for n in new if n._sequence_nr() < self._first))
        found = (node.variable for node in new if call.is_leaf(node) and node not in behind)
        own = set(map(id, self.leaves.values()))
        return {id(leaf): leaf for leaf in found if id(leaf) not in own}

    def result(self, values: Mapping[str, Any]) -> RunResult:
        """Collects the run's values, and copies those that are about to be restored."""
        tensors, facts = {}, {}
        for label, value in values.items():
            facts[label] = fact(value)
            if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
                value = torch.from_numpy(value.copy())
            if isinstance(value, Tensor) and not (value.is_meta or value.is_nested):
                tensors[label] = value
                facts[label] = "a tensor that requires grad" if value.requires_grad else "a tensor"
        outcome, own = GraphOutputs.of(tensors), set(map(id, () if self.borrowed else self.objects))
        with unobserved():
            shared = (label for label in outcome.values if id(values.get(label)) not in own)
            kept = outcome.values | {k: outcome.values[k].detach().clone() for k in shared}
        return RunResult(GraphOutputs(kept, outcome.aliases), facts)


def callable_of(model: Any) -> Any:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model):
        kind = type(model).__name__
        raise InputError(f"check takes a function, a module or an ExportedProgram, not a {kind}")
    return model


def copied(roots: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a deep copy of the roots, and the copy's autograd leaves by path.

    Unlike `deepcopy` alone, it accepts tensors that have an autograd history, and it shares the
    objects that cannot be copied.
    """
    objects = {id(value): (path, value) for path, value in reversed(list(contents(roots)))}
    tensors = {p: v for p, v in reversed(objects.values()) if type(v) in (Tensor, Parameter)}
    memo, leaves = dict[int, Any](), {}
    with unobserved(), torch.enable_grad():
        values = copy_values(list(tensors.values()), margin=None)
        for (path, tensor), data in zip(tensors.items(), values, strict=True):
            leaf = Parameter(data, False) if type(tensor) is Parameter else data.detach()
            if tensor.requires_grad:
                leaves[path] = leaf.requires_grad_()
            if tensor.is_leaf and tensor.grad is not None:
                leaf.grad = tensor.grad.clone()
            memo[id(tensor)] = own = leaf if tensor.is_leaf else Interior.apply(leaf)
            vars(own).update(vars(tensor))  # such as the marks of `mark_dynamic`
    with ignoring(Exception):
        return copy.deepcopy(dict(roots), dict(memo)), leaves
    memo |= {key: value for key, (_, value) in objects.items() if not _has_copy(value)}
    try:
        return copy.deepcopy(dict(roots), memo), leaves
    except Exception as error:
        reraise_interrupt(error)
        raise InputError(
            f"check runs on copies of the model and its arguments, and copying them raised "
            f"{type(error).__name__}: {error}. Pass a function that calls the model"
        ) from None


def _has_copy(value: Any) -> bool:
    """False if `deepcopy` would refuse it, as it does a lock, a file or a process group."""
    is_known = isinstance(value, (Tensor, torch.nn.Module)) or hasattr(type(value), "__deepcopy__")
    with ignoring(Exception):
        return is_known or bool(value.__reduce_ex__(4))
    return False


class _ExternalTensors(TorchDispatchMode):
    """Watches an eager run for tensors that are not among its copies, and can restore them.

    A model may write to a global or to a tensor in a closure, which copying the model does not
    protect. The mode saves such a storage before the first write to it, along with each tensor's
    `.grad` and version counter, so that every later run starts from the same state.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.inside: set[int] = set()  # the run's own storages, which need no restoring
        self._met: dict[int, tuple[Tensor, Tensor | None, int]] = {}  # with .grad and version
        self._bytes: dict[int, tuple[Tensor, Tensor]] = {}

    def restore(self) -> None:
        with unobserved():
            for memory, saved in self._bytes.values():
                memory.copy_(saved)
            for tensor, gradient, version in self._met.values():
                if tensor.is_leaf and tensor.grad is not gradient:
                    tensor.grad = gradient
                if tensor._version != version:
                    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [value for value in leaves((args, kwargs)) if _is_plain(value)]
        for tensor in given:
            if _storage(tensor) not in self.inside and not tensor.is_inference():
                gradient = tensor.grad if tensor.is_leaf else None
                self._met.setdefault(id(tensor), (tensor, gradient, tensor._version))
        written = written_tensors(op, args, kwargs) if isinstance(op, torch._ops.OpOverload) else ()
        for tensor in filter(_is_plain, written):
            if (key := _storage(tensor)) not in self.inside and key not in self._bytes:
                with torch.inference_mode(False):
                    memory = raw_bytes(tensor, 0, tensor.untyped_storage().nbytes())
                    self._bytes[key] = memory, memory.clone()
        result = op(*args, **kwargs)
        made = {_storage(value) for value in leaves(result) if _is_plain(value)}
        self.inside |= made.difference(map(_storage, given))
        return result


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, Parameter) and has_memory(value)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)

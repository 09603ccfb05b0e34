"""Runs the user's model any number of times from the same state, and leaves it as it was.

Each run works on copies of the model and its arguments. What it changes outside those is put back
afterwards: random generators, closures, globals, and the tensors that it reaches through them.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.comparing import is_equal
from ...base.contents import contents, fact, global_names, is_users_class
from ...base.copies import copy_values, has_memory, raw_bytes
from ...base.devices import is_in_use
from ...base.errors import InputError, reraise_interrupt
from ...base.isolation import unobserved
from ...base.sources import shorten
from ...graphs.call import GraphCall, random_tangents
from ...inductor import frontend
from ...trace.graph_recorder import Run, record
from ...trace.graph_trace import GRADIENT, INPUT, OUTPUT, GraphOutputs
from ...trace.ops import leaves, written_tensors

_OF_COMPILE = ("fullgraph", "dynamic", "backend", "mode", "options")
_Parameter = inspect.Parameter
_MODEL = "model"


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
    named, takes_any = _parameters(function)
    own = {f.name: keywords[f.name] for f in fields(Options) if f.name in keywords}
    for name in own.keys() & named:
        raise InputError(
            f"{name}= is a keyword of both acccheck.check and the model. Give the model its own "
            f"with functools.partial(model, {name}=...), or wrap it in a function"
        )
    direct = {name: keywords[name] for name in _OF_COMPILE if name in keywords.keys() - named}
    for name in direct if takes_any else ():
        raise InputError(
            f"{name}= may be meant for torch.compile or for the model's **kwargs. Write "
            f"compile={{{name!r}: ...}} for the one, or functools.partial(model, {name}=...)"
        )
    for name in ("compile", "settings"):
        if not isinstance(own.get(name, {}), Mapping):
            raise InputError(f"{name}= takes a dict of keywords")
    for name in direct.keys() & own.get("compile", {}).keys():
        raise InputError(f"{name} is given twice: by itself and in compile=")
    if not all(isinstance(call, tuple) for call in own.get("earlier", ())):
        raise InputError("earlier= takes a list with a tuple of arguments for each call")
    rest = {name: value for name, value in keywords.items() if name not in (*own, *direct)}
    own["compile"] = {**own.get("compile", {}), **direct}
    return Options(**own), rest


def _signature(function: Any) -> inspect.Signature | None:
    function = getattr(function, "_orig_mod", function)
    try:
        return inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        )
    except (TypeError, ValueError):  # a builtin
        return None


def _parameters(function: Any) -> tuple[set[str], bool]:
    """The keywords that it names, less those a `partial` has bound; and whether it takes any."""
    found = _signature(function)
    kinds = {name: p.kind for name, p in found.parameters.items()} if found else {}
    by_keyword = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)
    named = {name for name, kind in kinds.items() if kind in by_keyword}
    return named.difference(getattr(function, "keywords", ())), (
        _Parameter.VAR_KEYWORD in kinds.values()
    )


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
        self._names, self._keywords = _names(callable_of(model), len(args)), list(kwargs)
        self._arguments = dict(zip(self._names, args, strict=True)) | dict(kwargs)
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
            with self._externals.besides(value for _, value in contents(copy.roots)):
                values = self._forward(copy, copy.model)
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
            model = copy.model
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
        copy = _ModelCopy(self._model, self._arguments, self._options.earlier)
        try:
            with same_random_numbers(), _same_python_state(copy.roots):
                yield copy
        finally:
            self._externals.restore()

    def _forward(
        self, copy: _ModelCopy, model: Any, ready: Callable[[], object] = lambda: None
    ) -> dict[str, Any]:
        """Makes the call, and labels all that is in its results and its arguments afterwards."""
        kwargs = {name: copy.roots[name] for name in self._keywords}
        for args in copy.earlier:
            model(*args, **kwargs)
        ready()
        result = model(*(copy.roots[name] for name in self._names), **kwargs)
        results = result if isinstance(result, (tuple, list)) else [result]
        outputs = {f"{OUTPUT}{index}": value for index, value in enumerate(results)}
        inputs = {INPUT + name: value for name, value in (copy.roots | copy.borrowed).items()}
        found: dict[str, Any] = {f"{OUTPUT}count": len(results)}
        met: set[int] = set()  # an optimizer leads to the model's parameters a second time
        for label, value in contents(outputs | inputs, into_code=True):
            if label.startswith(INPUT) and isinstance(value, Tensor):
                if id(value) in met:
                    continue
                met.add(id(value))
            found[label] = value
        return found

    def _gradients(self, copy: _ModelCopy, values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Backpropagates fixed random tangents from the outputs, without touching any `.grad`."""
        outputs = [v for k, v in values.items() if k.startswith(OUTPUT) and isinstance(v, Tensor)]
        ends = [
            v for v in outputs if self._backward and v.requires_grad and v.layout == torch.strided
        ]
        own = set(map(id, copy.leaves.values()))
        reached = {id(leaf): leaf for leaf in _leaves_of(ends, copy.first) if id(leaf) not in own}
        self._other_leaves.update(reached)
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
        self.first = torch.autograd._get_sequence_nr()  # older autograd nodes are the caller's
        self.earlier = [copied({"": call})[0][""] for call in earlier]
        self.borrowed: dict[str, Any] = {}  # what the run may change, though it is no copy
        name = _MODEL + "_" * (_MODEL in arguments)
        if isinstance(model, torch.export.ExportedProgram):
            # It is not copied: each of its modules is new, on the program's own tensors.
            self.roots, self.leaves = copied(arguments)
            self.model = self.borrowed[name] = callable_of(model)
            parameters = self.model.named_parameters(name)
            self.leaves |= {path: value for path, value in parameters if value.requires_grad}
        else:
            self.roots, self.leaves = copied(arguments | {name: model})
            self.model = self.roots[name]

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
    found = _signature(function)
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


# Copying, and putting back what is no copy


def copied(roots: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a deep copy of the roots, and the copy's autograd leaves by path.

    Unlike `deepcopy` alone, it accepts tensors that have an autograd history, and it shares the
    objects that cannot be copied.
    """
    objects = {id(value): (path, value) for path, value in reversed(list(contents(roots)))}
    tensors = {p: v for p, v in reversed(objects.values()) if type(v) in (Tensor, Parameter)}
    leaves, copies = _copied_tensors(tensors)
    memo = {id(tensors[path]): tensor for path, tensor in copies.items()}
    try:
        return copy.deepcopy(dict(roots), dict(memo)), leaves
    except Exception as error:
        reraise_interrupt(error)
        memo |= {key: value for key, (_, value) in objects.items() if _has_no_copy(value)}
    try:
        return copy.deepcopy(dict(roots), memo), leaves
    except Exception as error:
        reraise_interrupt(error)
        raise InputError(
            f"check runs on copies of the model and its arguments, and copying them raised "
            f"{type(error).__name__}: {error}. Pass a function that calls the model"
        ) from None


def _copied_tensors(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    tracked = frozenset(path for path, tensor in tensors.items() if tensor.requires_grad)
    interior = frozenset(path for path in tracked if not tensors[path].is_leaf)
    with unobserved():
        values = dict(zip(tensors, copy_values(list(tensors.values()), margin=None), strict=True))
        leaves, copies = GraphCall(
            tensors, leaves=tracked - interior, interior=interior
        ).with_history(values)
        for path, tensor in tensors.items():
            if isinstance(tensor, Parameter):
                copies[path] = Parameter(values[path], tensor.requires_grad)
                leaves |= {path: copies[path]} if path in leaves else {}
            if path not in interior and tensor.grad is not None:
                copies[path].grad = tensor.grad.clone()
            vars(copies[path]).update(vars(tensor))  # such as the marks of `mark_dynamic`
    return leaves, copies


def _has_no_copy(value: Any) -> bool:
    """Whether `deepcopy` would refuse it, as it does a lock, a file or a process group."""
    if isinstance(value, (Tensor, torch.nn.Module)) or hasattr(type(value), "__deepcopy__"):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception as error:
        reraise_interrupt(error)
        return True
    return False


@contextlib.contextmanager
def same_random_numbers() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    gpus = range(torch.accelerator.device_count()) if is_in_use() else ()
    kind = torch.accelerator.current_accelerator() or torch.device("cuda")
    try:
        with torch.random.fork_rng(list(gpus), device_type=kind.type):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


@contextlib.contextmanager
def _same_python_state(roots: Mapping[str, Any]) -> Iterator[None]:
    """Puts back the closures, globals and containers that the user's code reaches from `roots`.

    Copying a function copies none of those.
    """
    own = {id(value) for _, value in contents(roots) if not isinstance(value, FunctionType)}
    reached = {id(v): v for _, v in contents(roots, into_code=True) if id(v) not in own}
    with contextlib.ExitStack() as stack:
        for value in reached.values():
            _save(value, stack.callback)
        yield


def _save(value: Any, later: Callable[..., object]) -> None:
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            later(setattr, value, "cell_contents", value.cell_contents)
    elif isinstance(value, FunctionType):
        later(value.__globals__.update, {n: value.__globals__[n] for n in global_names(value)})
    elif type(value) in (dict, OrderedDict, defaultdict, Counter, set):
        later(_refill, value, value.update, value.copy())
    elif type(value) in (list, deque):
        later(_refill, value, value.extend, value.copy())
    elif is_users_class(type(value)) and not isinstance(value, Tensor):
        _save(getattr(value, "__dict__", {}), later)


def _refill(container: Any, fill: Callable[[Any], None], saved: Any) -> None:
    container.clear()
    fill(saved)


class _ExternalTensors(TorchDispatchMode):
    """Watches an eager run for tensors that are not among its copies, and can restore them.

    A model may write to a global or to a tensor in a closure, which copying the model does not
    protect. The mode saves such a storage before the first write to it, along with each tensor's
    `.grad` and version counter, so that every later run starts from the same state.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._inside: set[int] = set()  # storages
        self._met: dict[int, tuple[Tensor, Tensor | None, int]] = {}  # with .grad and version
        self._bytes: dict[int, tuple[Tensor, Tensor]] = {}

    def besides(self, tensors: Iterable[Any]) -> _ExternalTensors:
        """Marks these tensors as the run's own, which need no restoring."""
        self._inside = set(map(_storage, filter(has_memory, tensors)))
        return self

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
            if _storage(tensor) not in self._inside and not tensor.is_inference():
                gradient = tensor.grad if tensor.is_leaf else None
                self._met.setdefault(id(tensor), (tensor, gradient, tensor._version))
        if isinstance(op, torch._ops.OpOverload):
            for tensor in filter(_is_plain, written_tensors(op, args, kwargs)):
                self._save(tensor)
        result = op(*args, **kwargs)
        made = {_storage(value) for value in leaves(result) if _is_plain(value)}
        self._inside |= made.difference(map(_storage, given))
        return result

    def _save(self, tensor: Tensor) -> None:
        if (key := _storage(tensor)) not in self._inside and key not in self._bytes:
            with torch.inference_mode(False):
                memory = raw_bytes(tensor, 0, tensor.untyped_storage().nbytes())
                self._bytes[key] = memory, memory.clone()


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and has_memory(value)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _leaves_of(ends: Sequence[Tensor], first: int) -> list[Tensor]:
    """The leaves of `ends`, except those behind the caller's graph, which backward would free."""
    new = _reachable((end.grad_fn for end in ends), first)
    older = [node for node in new if not _is_leaf(node) and node._sequence_nr() < first]
    behind = set(_reachable(older, 0))
    return [node.variable for node in new if _is_leaf(node) and node not in behind]


def _reachable(starts: Iterable[Any], first: int) -> list[Any]:
    found: dict[Any, None] = {}
    stack = list(starts)
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found[node] = None
            if node._sequence_nr() >= first:
                stack += (following for following, _ in node.next_functions)
    return list(found)


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"

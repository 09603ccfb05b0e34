"""Runs a user's function on other tensors than it was given, and leaves its state as it was.

`assert_matches` and the references on live calls both run their functions through `FlatCall`, so
they name and compute results, written arguments and gradients in one way.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from ..base.contents import global_names
from ..base.copies import copy_values, has_memory
from ..base.devices import is_in_use
from ..base.errors import InputError
from ..graphs.call import Interior
from ..trace.record import record
from ..trace.tape import Tape

Tensors = Mapping[str, Tensor]
KERNEL, REFERENCE = 0, 1
# What `overwrites=` calls the gradients that a backward pass is given, and the forward's results.
INCOMING, RESULT = "grad_output", "result"
# The labels of the values that are compared besides the results.
after_call = "{} after the call".format
gradient_of = "the gradient of {}".format
incoming_of = "the incoming gradient of {}".format
# Functions and objects are searched this deep for the modules and tensors that they use.
_DEPTH = 4


class FlatArguments:
    """The arguments of one call, as `leaves` with names such as "x" and "weights[1]"."""

    def __init__(self, positional: dict[str, Any], keywords: dict[str, Any]) -> None:
        paths, self._structure = tree_flatten_with_path((positional, keywords))
        self.leaves = {f"{path[1].key}{keystr(path[2:])}": leaf for path, leaf in paths}  # type: ignore[attr-defined]

    def apply(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """Calls the function, with these values in place of the leaves that have their names."""
        leaves = [values.get(name, leaf) for name, leaf in self.leaves.items()]
        positional, keywords = tree_unflatten(leaves, self._structure)
        return function(*positional.values(), **keywords)


class Held(NamedTuple):
    """A tensor that a function uses without being passed it: a parameter, a buffer or a global."""

    name: str
    tensor: Tensor
    owner: nn.Module | None = None
    keeps_dtype: bool = False  # as when a reference module is a float32 copy of a 16-bit one

    def now(self) -> Tensor:
        """A module may have replaced its buffer with a new tensor."""
        return getattr(self.owner, self.name.rpartition(".")[2]) if self.owner else self.tensor


class Returned(NamedTuple):
    """What the forward pass of a `FlatCall` gave."""

    results: dict[str, Any]  # tensors and numbers, by labels such as "result[1]"
    after: dict[str, Tensor]  # the tensors of the call, as the function left them
    leaves: dict[str, Tensor]  # those to take the gradients of
    echoed: set[str]  # the results that are nothing but one of the call's tensors

    def values(self, written: Iterable[str]) -> dict[str, Any]:
        return self.results | {after_call(name): self.after[name].detach() for name in written}

    def gradients(self, incoming: Tensors, *, zeros: bool = False) -> dict[str, Tensor | None]:
        """Runs the backward pass from the results that have an `incoming_of` among these tensors.

        A leaf that it does not reach gets None, unless `zeros` are asked for.
        """
        pairs = [
            (result, incoming[incoming_of(label)])
            for label, result in self.results.items()
            if incoming_of(label) in incoming and requires_grad(result)
        ]
        leaves = list(self.leaves.values())
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if pairs:
            ends, tangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                ends, leaves, tangents, allow_unused=True, materialize_grads=zeros
            )
        return dict(zip(map(gradient_of, self.leaves), found, strict=True))


@dataclasses.dataclass
class FlatCall:
    """A kernel or a reference, as a function from tensors by name to results by label.

    A kernel is given to `run`. A reference is rehearsed once, which shows what it returns and what
    it writes to. The verdict then calls `values`, as often as it likes:

        call = FlatCall(lambda tensors: {"result": tensors["x"].exp()}, wanted=["x"])
        returned, tape = call.rehearse({"x": x})
        call.values({"x": x, incoming_of("result"): dy}, ["result", gradient_of("x")])
    """

    function: Callable[[Tensors], dict[str, Any]]
    wanted: Collection[str] = ()  # the tensors whose gradients are taken
    cloned: Collection[str] = ()  # those of which the function gets clones: at first all or none
    # For the length of a run, each of these has the data of the tensor with its name.
    held: Mapping[str, Held] = dataclasses.field(default_factory=dict)
    state: Sequence[Any] = ()  # what is put back after a run
    written: Collection[str] = ()  # the tensors that it writes to, once it has been rehearsed
    is_rehearsed: bool = False

    @contextlib.contextmanager
    def run(self, tensors: Tensors) -> Iterator[Returned]:
        """Runs the forward pass. A backward pass belongs inside the block, on this thread."""
        given = {**tensors, **{name: tensors[name].detach().clone() for name in self.cloned}}
        with putting_back(self.state) as stack, torch.autograd.set_multithreading_enabled(False):
            for name, (_, own, _, keeps_dtype) in self.held.items():
                stack.callback(setattr, own, "data", own.data)
                own.data = given[name].to(own.dtype) if keeps_dtype else given[name]
            if self.wanted:
                stack.enter_context(torch.enable_grad())
            leaves = {}
            for name in self.wanted:
                if name in self.held:
                    leaves[name] = self.held[name].tensor
                else:
                    leaves[name] = given[name] = given[name].data.requires_grad_()
                    if name in self.cloned or not self.is_rehearsed:  # A leaf takes no write.
                        given[name] = Interior.apply(leaves[name])
            results = self.function(given)
            given |= {name: held.now() for name, held in self.held.items()}
            own_ids = set(map(id, given.values()))
            echoed = {label for label, result in results.items() if id(result) in own_ids}
            # A held tensor is about to get its own data back. Others are left as they are if they
            # are the caller's, since the verdict pays for every op.
            ours = (name for name in given if name in self.held or name in self.cloned)
            after = given | {name: given[name].detach() for name in ours}
            yield Returned(results, after, leaves, echoed)

    def rehearse(self, tensors: Tensors, **options: Any) -> tuple[Returned, Tape]:
        """Records a forward pass on copies, with the `options` of `record`.

        If none were `cloned`, those that prove to be `written` are from now on. The recorder raises
        for a bad index where a GPU would assert.
        """
        passes = []

        def forward(*given: Tensor) -> list[Tensor]:
            with self.run(dict(zip(tensors, given, strict=True))) as returned:
                passes.append(returned)
                return list(returned.after.values())

        # Each has memory of its own, so that a write to one does not count for another.
        copies = [t if name in self.cloned else copy_values([t])[0] for name, t in tensors.items()]
        _, tape = record(forward, copies, **options)
        # A buffer that was replaced has not been written to, but comes of more than a clone.
        self.written = [
            name
            for name, slot in zip(tensors, tape.outputs, strict=True)
            if tape.values[slot].storage in tape.written or len(tape.ancestors(slot)) > 1
        ]
        self.cloned, self.is_rehearsed = self.cloned or self.written, True
        return passes[0], tape

    def values(self, tensors: Tensors, labels: Collection[str]) -> dict[str, Any]:
        """The values with these labels: results, tensors after the call, and gradients."""
        with self.run(tensors) as returned:
            values = returned.values(name for name in tensors if after_call(name) in labels)
            values |= returned.gradients(tensors, zeros=True)
        return {label: values[label] for label in labels}


class PairedCall:
    """The example of `assert_matches`, taken apart so that both functions can take other inputs.

    `arguments` has its tensors by name, and `numbers` its ints, floats and bools. `tensors` has the
    arguments, and then the tensors that the two functions hold. Two parameters that correspond
    count as one tensor, so that the reference runs with the kernel's values.
    """

    def __init__(self, functions: Sequence[Any], args: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(args, Tensor | tuple | list):
            raise InputError(f"the arguments must be a tuple, not {type(args).__name__}")
        self._functions, args = functions, [args] if isinstance(args, Tensor) else args
        args = [tuple(arg) if isinstance(arg, torch.Size) else arg for arg in args]
        enough = (names for names in map(positional_names, functions) if len(names) >= len(args))
        names = next(enough, [f"args[{at}]" for at in range(len(args))])
        self._flat = FlatArguments(dict(zip(names, args, strict=False)), dict(kwargs))
        leaves = self._flat.leaves
        self.numbers = {name: n for name, n in leaves.items() if type(n) in (int, float, bool)}
        # A tensor that is passed twice goes by its first name.
        first: dict[int, str] = {}
        tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
        self._names = {name: first.setdefault(id(t), name) for name, t in tensors.items()}
        self.arguments = {name: tensors[name] for name in first.values()}
        self.tensors = dict(self.arguments)
        self._state: list[Any] = []
        self.held: tuple[dict[str, Held], ...] = {}, {}  # of the `KERNEL` and of the `REFERENCE`
        self._pair_held([leaf for name, leaf in leaves.items() if name not in tensors])
        self.unpaired = self.held[KERNEL].keys() ^ self.held[REFERENCE].keys()
        for name, tensor in self.tensors.items():
            if not has_memory(tensor):
                raise InputError(
                    f"{name} is sparse or has no data, and only dense tensors are taken"
                )
        if not self.tensors:
            raise InputError("the example has no tensor")

    def side(self, side: int, numbers: Mapping[str, Any], wanted: Collection[str] = ()) -> FlatCall:
        """The `KERNEL` or the `REFERENCE`, with these numbers. The reference gets only clones."""

        def function(tensors: Tensors) -> dict[str, Any]:
            values = {name: tensors[first] for name, first in self._names.items()}
            return dict(_labelled(self._flat.apply(self._functions[side], {**numbers, **values})))

        cloned = self.tensors if side == REFERENCE else ()
        return FlatCall(function, wanted, cloned, self.held[side], self._state)

    def _pair_held(self, others: Sequence[Any]) -> None:
        """Pairs the very same tensors, then those of equal names, then those of equal values."""
        ours, theirs = (
            {id(held.tensor): held for own in (function, *others) for held in self._held_by(own)}
            for function in self._functions
        )
        rules: tuple[Callable[[Held, Held], bool], ...] = (
            lambda a, b: a.tensor is b.tensor,
            lambda a, b: a.name == b.name and bool(a.owner and b.owner),
            lambda a, b: a.tensor.requires_grad and torch.equal(a.tensor, b.tensor.to(a.tensor)),
        )
        pairs = {key: {KERNEL: held} for key, held in ours.items()}
        for rule, key, other in itertools.product(rules, ours, theirs):
            if REFERENCE not in pairs[key] and other in theirs:
                a, b = ours[key], theirs[other]
                if a.tensor.shape == b.tensor.shape and rule(a, b):
                    pairs[key][REFERENCE] = theirs.pop(other)
        for pair in (*pairs.values(), *({REFERENCE: held} for held in theirs.values())):
            name, tensor, *_ = pair[min(pair)]
            while name in self.tensors:
                name += "'"
            # Not the parameter itself, whose data is about to be exchanged.
            self.tensors[name] = tensor.detach().requires_grad_(tensor.requires_grad)
            for side, held in pair.items():
                self.held[side][name] = held._replace(keeps_dtype=held.tensor.dtype != tensor.dtype)

    def _held_by(self, value: Any, name: str = "", depth: int = _DEPTH) -> Iterator[Held]:
        inner: Mapping[str, Any] = {}
        if isinstance(value, Tensor):
            yield Held(name, value)
        elif isinstance(value, torch.Generator):
            self._state.append(value)
        elif isinstance(value, nn.Module):
            for path, module in value.named_modules():
                self._state += vars(module), module._buffers, module._parameters
                own = (*module.named_parameters(path, False), *module.named_buffers(path, False))
                yield from (Held(key, tensor, module) for key, tensor in own)
        elif isinstance(value, functools.partial):
            inner = {"": value.func, **value.keywords}
            inner |= {f"args[{at}]": arg for at, arg in enumerate(value.args)}
        elif inspect.ismethod(value):
            inner = {"": value.__self__}
        elif inspect.isfunction(value):
            with contextlib.suppress(ValueError):  # a variable that it uses is not set yet
                used = inspect.getclosurevars(value)
                inner = {**used.globals, **used.nonlocals}
        elif dataclasses.is_dataclass(value) or (depth == _DEPTH and callable(value)):
            inner = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        for key, member in inner.items() if depth else ():
            yield from self._held_by(member, key, depth - 1)


def _labelled(value: Any, label: str = RESULT) -> Iterator[tuple[str, Any]]:
    """A tuple is like a list, and like its only item. Other objects, and None, are left out."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _labelled(item, f"{label}[{key!r}]")
    elif isinstance(value, tuple | list):
        is_single = sum(item is not None for item in value) == 1
        for at, item in enumerate(value):
            yield from _labelled(item, label if is_single else f"{label}[{at}]")
    elif isinstance(value, Tensor | int | float | str):
        yield label, value


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Those that a caller sees of a function, a module, or the `apply` of an autograd Function."""
    function, owner = getattr(function, "_orig_mod", function), getattr(function, "__self__", None)
    is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    try:
        forward = getattr(owner if is_apply else function, "forward", function)
        parameters = inspect.signature(forward).parameters
    except (TypeError, ValueError):  # a builtin
        return []
    return [own for name, own in parameters.items() if not (is_apply and name == "ctx")]


def positional_names(function: Any) -> list[str]:
    return [own.name for own in parameters_of(function) if own.kind <= own.POSITIONAL_OR_KEYWORD]


def requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def autograd_nodes(starts: Iterable[Any], first: int = 0) -> list[Any]:
    """The nodes behind these, going no further than any whose sequence number is below `first`."""
    found: dict[Any, None] = {}
    stack = list(starts)
    while stack:
        if (node := stack.pop()) is not None and node not in found:
            found[node] = None
            if node._sequence_nr() >= first:
                stack += (following for following, _ in node.next_functions)
    return list(found)


def is_leaf(node: Any) -> bool:
    """Whether this autograd node stands for a leaf tensor, which is then its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def tensor_form(tensor: Tensor) -> str:
    """Such as "float32[4, 8] with strides [1, 4]"."""
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"


def putting_back(values: Iterable[Any]) -> contextlib.ExitStack:
    """Saves these generators, cells, containers and functions' globals, to restore at exit."""
    stack = contextlib.ExitStack()
    for value in values:
        if isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
        elif isinstance(value, CellType):
            with contextlib.suppress(ValueError):  # it is empty
                stack.callback(setattr, value, "cell_contents", value.cell_contents)
        elif isinstance(value, FunctionType):
            scope = value.__globals__
            stack.callback(scope.update, {name: scope[name] for name in global_names(value)})
        elif type(value) in (dict, OrderedDict, defaultdict, Counter, set, list, deque):
            stack.callback(getattr(value, "update", None) or value.extend, value.copy())
            stack.callback(value.clear)
    return stack


@contextlib.contextmanager
def same_random_numbers(seed: int | None = None) -> Iterator[None]:
    """Puts back the default generators of torch, Python and NumPy. `seed` is for the first two."""
    devices = torch.get_device_module().default_generators if is_in_use() else ()
    generators = [torch.default_generator, *devices]
    with putting_back(generators) as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        if seed is not None:
            random.seed(seed)
            for generator in generators:
                generator.manual_seed(seed)
        yield

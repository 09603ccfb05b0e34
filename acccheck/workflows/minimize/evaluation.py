"""What a subject's text does not tell: how its ops behave in eager, and how its inputs lie."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
import types
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.library import opcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...base.copies import copy_values, has_memory, raw_bytes, span, storage_key
from ...base.log import one_line
from ...dumps.graph_dump import TRITON_LAUNCH, Subject
from ...inductor.frontend import register_prims
from ...plan import Op
from ...plan.slicing import execute
from ...plan.window import CroppedSlice, dense_order, inverse
from ...snapshot import MARGIN
from ...trace.plain_ops import CONTROL
from ...trace.record import record

Found = TypeVar("Found")


# What the ops of a subject may name, each with the statement that defines it in a script.
GLOBALS = {
    "math": "import math",
    "operator": "import operator",
    "inf": "from math import inf",
    "nan": "from math import nan",
    "torch": "import torch",
    "aten": "aten = torch.ops.aten",
    "prims": "prims = torch.ops.prims",
}
_OP_TESTS = ("test_schema", "test_faketensor")


class InvalidCandidate(Exception):
    """A subject cannot be run, so it shows nothing about the compiler, for better or for worse.

    The message completes a sentence about the subject, as "cannot run in eager (...)" does.
    """


@dataclass
class EagerFacts:
    """The names of a subject's inputs and ops, sorted by what an eager run showed them to be."""

    tensors: set[str] = field(default_factory=set)  # inputs and ops that are one tensor
    plain: set[str] = field(default_factory=set)  # tensors and numbers, which can become inputs
    with_grad: set[str] = field(default_factory=set)
    effects: set[str] = field(default_factory=set)  # ops that write, or that change a mode
    random: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # inputs, where autograd would see the write
    taken: dict[str, Any] = field(default_factory=dict)

    def classify(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.add(name)
        if isinstance(value, (Tensor, int, float)):
            self.plain.add(name)


def defined(source: str, device: str) -> dict[str, Any]:
    """Runs top-level statements as a module that Dynamo can import and Triton can read."""
    register_prims()
    module = sys.modules["acccheck_candidate"] = types.ModuleType("acccheck_candidate")
    source = "\n".join([*GLOBALS.values(), f"DEVICE = {device!r}", source, ""])
    file = f"<candidate {uuid.uuid4()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return vars(module)


def unrolled(source: str, device: str) -> dict[str, Any]:
    """As `defined`, with control flow in plain Python, where a recorder sees every op and write."""
    pattern = rf"torch\.ops\.higher_order\.({'|'.join(CONTROL)})\b"
    scope = defined(re.sub(pattern, r"run_\1", source), device)
    scope.update({f"run_{name}": function for name, function in CONTROL.items()})
    return scope


def evaluate(subject: Subject, kept: Collection[str] = ()) -> EagerFacts:
    """Runs the subject eagerly on copies of its inputs. Raises `InvalidCandidate` if that fails.

    The result's `taken` has the values that the ops in `kept` read from outside that set, each as
    it was at its first use.
    """
    return _on_new_thread(subject, lambda scope: _evaluate(subject, scope, kept))


def with_window(subject: Subject, action: Callable[[CroppedSlice], Found]) -> Found:
    """Calls `action` with the whole subject as a window, in the subject's modes."""
    ops, values = subject.spec.ops, subject.values
    return _on_new_thread(subject, lambda scope: action(CroppedSlice(ops, values, scope)))


def misdeclared_ops(subject: Subject) -> list[str]:
    """A sentence for each custom op that belies its schema or its fake implementation.

    The compiler believes both, so a difference from eager may then be the op's own fault.
    """
    found: dict[Any, str] = {}

    class Checking(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace not in ("aten", "prim", "prims", "higher_order"):
                errors = opcheck(op, args, kwargs, test_utils=_OP_TESTS, raise_exception=False)
                for test, error in errors.items():
                    if isinstance(error, Exception):
                        found[op] = f"{op} fails {test} of torch.library.opcheck: {error!s:.300}"
            return op(*args, **(kwargs or {}))

    def run(scope: dict[str, Any]) -> None:
        with Checking():
            _evaluate(subject, scope, ())

    with contextlib.suppress(InvalidCandidate):
        _on_new_thread(subject, run)
    return list(found.values())


def _on_new_thread(subject: Subject, action: Callable[[dict[str, Any]], Found]) -> Found:
    """Calls `action` with the globals that the subject's ops need, in the subject's modes.

    Any mode that the ops leave switched ends with the thread.
    """
    spec = subject.spec

    def run() -> Found:
        torch.set_grad_enabled(not spec.no_grad)
        dtype = getattr(torch, spec.autocast.removeprefix("torch."), None)
        with torch.autocast(spec.device, dtype, enabled=bool(dtype)):
            return action(dict(unrolled("\n".join([*spec.imports, *spec.subgraphs]), spec.device)))

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except Exception as error:
            raise InvalidCandidate(f"cannot run in eager ({one_line(error)})") from None


def _evaluate(subject: Subject, scope: dict[str, Any], kept: Collection[str]) -> EagerFacts:
    spec, facts = subject.spec, EagerFacts(with_grad=set(subject.spec.requires_grad))
    # The inputs that no dropped op has changed: these keep their memory, and so their overlaps.
    original = dict(subject.values)
    for name, copy in zip(original, copy_values([*original.values()], margin=None), strict=True):
        scope[name] = copy
        facts.classify(name, copy)
    last_use = {name: op.name for op in spec.ops for name in (op.name, *op.uses)}
    modes = _modes(spec.device)
    for op in spec.ops:
        for name in op.uses if op.name in kept else ():
            if name not in kept and name not in facts.taken:
                now = original[name] if name in original else copy_values([scope[name]])[0]
                facts.taken[name] = now
        written = _step(facts, op, scope, subject)
        for name in written if op.name not in kept else ():
            original.pop(name, None)
        for name in facts.tensors.intersection((op.name, *op.uses)).difference(subject.values):
            if last_use[name] == op.name:
                del scope[name]
    if _modes(spec.device) != modes:  # the script's second run would start in other modes
        raise ValueError("it does not leave an autocast block or a transform that it enters")
    return facts


def _modes(device: str) -> tuple[bool, int | None]:
    return torch.is_autocast_enabled(device), torch._C._functorch.maybe_current_level()


def _step(facts: EagerFacts, op: Op, scope: dict[str, Any], subject: Subject) -> set[str]:
    """Runs one op and notes its facts. Returns the inputs that it wrote to."""

    def run() -> tuple[()]:
        facts.classify(op.name, execute(op, scope))
        return ()

    used = [leaf for leaf in tree_leaves([scope[name] for name in op.uses]) if has_memory(leaf)]
    inputs = {name: scope[name] for name in subject.values if has_memory(scope[name])}
    versions = {id(tensor): tensor._version for tensor in (*used, *inputs.values())}
    state = torch.get_rng_state()
    # On a GPU the op is recorded, so that a bad index raises instead of tripping a fatal device
    # assert. The record also tells whether it drew from that device's generator.
    draws = run() if subject.spec.device == "cpu" else record(run, [])[1].random
    if draws or not torch.equal(state, torch.get_rng_state()):
        facts.random.add(op.name)
    # A Triton kernel may write to any of its tensors, and leaves their versions alone.
    is_launch = op.target == TRITON_LAUNCH
    changed = {storage_key(t) for t in used if is_launch or t._version != versions[id(t)]}
    if torch.is_grad_enabled():
        facts.written.update(name for name, t in inputs.items() if t._version != versions[id(t)])
    result = scope[op.name]
    if changed or result is None or isinstance(result, torch.autocast):
        facts.effects.add(op.name)
    differentiable = not isinstance(result, Tensor) or result.is_floating_point()
    if differentiable and facts.with_grad.intersection(op.uses) and op.target != "detach":
        facts.with_grad.add(op.name)
    return {name for name, tensor in inputs.items() if storage_key(tensor) in changed}


@dataclass(frozen=True)
class InputBlock:
    """One allocation in a script, and the inputs that are views of it.

    Inputs that share a storage share a block, so their strides and overlaps survive when the data
    is replaced by random numbers.
    """

    data: Tensor  # contiguous, and with a storage of its own
    views: dict[str, str]  # for each input, an expression with {} for the block
    text: str = ""  # makes the data; without it, the data comes from a file
    seeded: bool = False


def blocks_of(values: Mapping[str, Any], *, whole: bool) -> list[InputBlock]:
    """A block for each storage. `whole` keeps the memory around the tensors, for `as_strided`."""
    groups: defaultdict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, value in values.items():
        if isinstance(value, Tensor):
            groups[(value.device, storage_key(value)) if value.numel() else name][name] = value
    return [_block(group, whole) for group in groups.values()]


def _block(tensors: dict[str, Tensor], whole: bool) -> InputBlock:
    (name, first), *others = tensors.items()
    start = min(span(tensor)[0] for tensor in tensors.values())
    end = max(span(tensor)[1] for tensor in tensors.values())
    everything = 0, first.untyped_storage().nbytes()
    order = dense_order(first)
    is_plain = not first.numel() or (not start and (not whole or end == everything[1]))
    if not others and order is not None and is_plain:
        shape = [first.size(dim) for dim in order]
        data = raw_bytes(first, start, end).clone().view(first.dtype) if end > start else first
        view = "{}" if order == sorted(order) else f"{{}}.permute({inverse(order)})"
        return InputBlock(data.reshape(shape), {name: _with_bits(view, first)})
    widest = max(tensors.values(), key=Tensor.element_size)
    # That an input starts inside its storage may be what the bug needs.
    start, end = everything if whole else (max(0, start - MARGIN), end)
    start -= start % widest.element_size()
    memory = raw_bytes(first, start, end)
    data = torch.cat([memory, memory.new_zeros(-len(memory) % widest.element_size())])
    views = {name: _strided(tensor, widest.dtype, start) for name, tensor in tensors.items()}
    return InputBlock(data.view(widest.dtype), views)


def _strided(tensor: Tensor, dtype: torch.dtype, start: int) -> str:
    base = "{}" if tensor.dtype == dtype else f"{{}}.view({tensor.dtype})"
    offset = (span(tensor)[0] - start) // tensor.element_size()
    if tensor.dim() == 1 and tensor.stride(0) == 1:
        return _with_bits(f"{base}[{offset}:{offset + len(tensor)}]", tensor)
    form = f"{list(tensor.shape)}, {list(tensor.stride())}" + (f", {offset}" if offset else "")
    return _with_bits(f"{base}.as_strided({form})", tensor)


def _with_bits(view: str, tensor: Tensor) -> str:
    view = f"{view}.conj()" if tensor.is_conj() else view
    return f"torch._neg_view({view})" if tensor.is_neg() else view

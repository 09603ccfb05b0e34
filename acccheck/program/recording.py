"""Wraps `torch.compile` in each process of the user's program, and writes down each call.

A run's folder gets a file for each thread that calls a compiled function, with a line of JSON for
each call and for each backward pass that follows. A line has the digests `before` the call, and
those that have changed `after` it. In the two eager runs it also has facts about what, besides a
bug, could make another run's call differ: see `noting_reads` and `JitterMode`.

This code is in the real run too, so it keeps none of the user's tensors and lets no error of its
own out.
"""

from __future__ import annotations

import contextlib
import cProfile
import functools
import inspect
import itertools
import json
import multiprocessing
import os
import random
import re
import sys
import sysconfig
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..base.comparing import has_nan, is_finite
from ..base.devices import is_capturing, is_in_use
from ..base.guard import guard, swallowed
from ..base.isolation import unobserved
from ..base.locks import fork_safe_lock
from ..base.log import counted, logger, rank
from ..base.patching import Patch, PatchSet
from ..base.skips import Reason, Skip, reason_for
from ..base.sources import shorten
from ..session import activation
from ..session.exit_status import end_program
from ..trace import ops
from ..trace.ops import OpKind
from ..trace.rules import classify, reduced_precision, rule_of
from . import RunKind, RunRequest
from .digests import GRADIENT, UNCOMPILED, Digest, ReachableState, StateKey, digests_of, is_same

# How far an operand is moved, at most. For float32 that is 256 times its rounding, so that it is
# most unlikely to move a result less than a compiler's rounding does.
_FINE, _COARSE_UNITS = 2.0**-15, 2
# These ops make a choice too, but do not count as `decides`. Either their results are continuous,
# or they compute gradients, which `differentiates` covers.
_GENTLE = (
    *("threshold", "threshold_backward", "hardtanh_backward", "_low_memory_max_pool_with_offsets"),
    *(f"max_pool{n}d_with_indices" for n in (2, 3)),
    *(f"adaptive_max_pool{n}d" for n in (2, 3)),
)

# The profiler knows a built-in function only by such a name.
_CLOCK = re.compile(r"<built-in method (time\.(?!sleep)\w+|now|utcnow|today|posix\.times)>")
_NETWORK, _DROPOUT = re.compile(r"\b_socket\."), re.compile(r"<built-in method torch\.\w*dropout")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


@contextlib.contextmanager
def noting_reads(facts: dict[str, Any]) -> Iterator[None]:
    """Notes the names in the Python code that runs inside, and whether it asks the world outside.

    The program's own profiler, if it has one, is left alone, and nothing is noted.
    """
    profile = cProfile.Profile()
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: facts.update(_read_by(profile.getstats())))
        with contextlib.suppress(ValueError):  # from Python 3.12, another thread's is in the way
            if sys.getprofile() is None:
                stack.enter_context(profile)
        yield


def _read_by(entries: list[Any]) -> dict[str, Any]:
    names: set[str] = set()
    builtins = [entry.code for entry in entries if isinstance(entry.code, str)]
    asks = "the network" if any(map(_NETWORK.search, builtins)) else None
    for entry in entries:
        if isinstance(code := entry.code, types.CodeType) and not _is_stdlib(code.co_filename):
            texts = (text for text in code.co_consts if isinstance(text, str))
            names.update(code.co_names, code.co_freevars, filter(str.isidentifier, texts))
            called = (call.code for call in entry.calls or () if isinstance(call.code, str))
            is_torchs = code.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep)
            if not is_torchs and any(map(_CLOCK.match, called)):
                asks = "the clock"
    return {"names": sorted(names), "asks": asks, "drops": any(map(_DROPOUT.match, builtins))}


def _is_stdlib(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return is_standard and not file.startswith(_INSTALLED)


@dataclass
class _ClassifiedOp:
    name: str
    kind: OpKind


class JitterMode(TorchDispatchMode):
    """Moves the operands of every op that can round, by somewhat more than rounding would.

    How far the program's numbers then move is the yardstick for the other runs: a compiler's
    rounding moves them less. A fixed tolerance could not do that job, since the inverse of a
    singular matrix, or a long training run, turns one ulp into any difference at all.

    It also notes what a single jittered run cannot measure, in `facts`:

    - `is_coarse`: some op rounds to 16 bits or to TF32.
    - `decides`: some op makes a choice from floats, as `argmax` does. A choice that the jitter
      happens to leave alone may still flip in another run.
    - `differentiates`: a backward pass runs. A gradient jumps where a ReLU's input passes zero.
    - `draws`: some op draws random numbers, perhaps from a generator of the program's own.
    - `is_open`: some result is not pinned down. A sort may order equal keys in any way, a value
      may overflow in one order of operations only, and a NaN may have either sign.
    - `has_custom_ops`: some op may do more than compute its result.
    """

    supports_higher_order_operators = True

    def __init__(self, facts: dict[str, Any], generators: dict[torch.device, Any]) -> None:
        super().__init__()
        self._facts, self._generators = facts, generators
        facts.update(is_coarse=False, decides=False, differentiates=False, draws=False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # flex attention and `cond` trace their bodies even in eager

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            self._facts["decides"] = True  # its body is unseen
            return op(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in kinds):
            return NotImplemented  # the subclass comes back with its plain tensors
        if ops.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        step = _ClassifiedOp(ops.base_name(op), classify(op, args, kwargs))
        self._facts["differentiates"] |= torch._C._current_graph_task_id() >= 0
        self._facts["draws"] |= ops.draws(op, args, kwargs)
        floats = [tensor for tensor in ops.tensors_in(args) if _has_floats(tensor)]
        to_whole = step.kind is OpKind.CAST and _is_whole(kwargs.get("dtype"))
        if floats and (to_whole or step.kind is OpKind.DISCRETE or ops.depends_on_data(op, args)):
            self._facts["decides"] |= step.name not in _GENTLE
        rounds = to_whole or step.kind is OpKind.DISCRETE or step.kind not in ops.EXACT_KINDS
        if floats and rounds and not ops.is_custom(op) and not ops.depends_on_data(op, args):
            result = self._jittered(op, step, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if step.kind is OpKind.EMPTY and _has_floats(result) and result.itemsize > 1:
            result.fill_(torch.nan)  # any value would be right
        if ops.is_custom(op) and op.namespace != "profiler":
            self._facts["has_custom_ops"] = True
        elif not self._facts.get("is_open"):
            self._facts["is_open"] = _is_open(op, step, args, kwargs, result)
        return result

    def _jittered(self, op: Any, step: _ClassifiedOp, args: Any, kwargs: Any) -> Any:
        written = ops.written_tensors(op, args, kwargs, layouts=True)

        def moved(value: Any) -> Any:
            is_read = isinstance(value, Tensor) and not any(value is own for own in written)
            return self._moved(value, step) if is_read and _has_floats(value) else value

        try:
            result = op(*ops.map_leaves(args, moved), **kwargs)
        except RuntimeError:  # it may refuse a probability above 1, for one
            return op(*args, **kwargs)
        for tensor in filter(_has_floats, written if step.kind is not OpKind.DISCRETE else ()):
            with torch._C._AutoDispatchBelowADInplaceOrView():  # type: ignore[attr-defined]
                tensor.copy_(self._moved(tensor, step))
        return result

    def _moved(self, tensor: Tensor, step: _ClassifiedOp) -> Tensor:
        device, unit = tensor.device, torch.finfo(tensor.dtype).eps
        if tensor.dtype == torch.float32:
            unit = reduced_precision(step, device) or unit
        self._facts["is_coarse"] |= unit > _FINE
        if tensor.itemsize == 1:
            return tensor
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        amount = max(_FINE, _COARSE_UNITS * unit)
        factors = torch.empty_like(tensor, dtype=torch.float32)
        factors.uniform_(1 - amount, 1 + amount, generator=self._generators[device])
        moved = (tensor * factors).to(tensor.dtype)
        return moved.where(moved.isfinite(), tensor)


def _is_open(op: Any, step: _ClassifiedOp, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether another right implementation of this call could give a very different result."""
    if step.name in ("sort", "topk") and not kwargs.get("stable"):
        values = result[0].movedim(ops.argument(op, args, kwargs, "dim"), -1)
        return bool(values.dim() and (values[..., 1:] == values[..., :-1]).any())
    operands = [tensor for tensor in ops.tensors_in(args) if _has_floats(tensor)]
    if rule_of(step).shows_sign:
        return has_nan(operands)
    results = filter(_has_floats, ops.tensors_in(result))
    rounds = step.kind not in ops.EXACT_KINDS
    return rounds and not all(map(is_finite, results)) and all(map(is_finite, operands))


def _has_floats(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_plain and (tensor.is_floating_point() or tensor.is_complex())


def _is_whole(dtype: torch.dtype | None) -> bool:
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


# One call or backward pass, as a line of a thread's file holds it.
CallRecord = dict[str, Any]
_KEYED = ("before", "after", "owners")  # a record's tables by `StateKey`, stored as pairs

BACKWARD, RESULT = "backward()", "the result"
_RUN_BACKWARD = "torch.autograd:_engine_run_backward"
_REACHED = "acccheck"  # in an autograd node's metadata: a compiled function has returned its output
_FOR_USERS = ("torch.nn.modules.module", "torch.compiler")  # they compile what the user asks
_NO_CALLERS = ("torch.", "acccheck.", "contextlib")
_naming = fork_safe_lock()


class _ThreadCalls:
    """How many compiled calls one thread of one process has made, and what it is in now."""

    def __init__(self) -> None:
        self.pid, self.calls = os.getpid(), 0
        self.results: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self.is_busy = False  # in a compiled function, or in a backward pass
        self.backward: CallRecord | None = None  # the one that is being recorded


class _GradientHook:
    """The hook on a tensor that a compiled function has been given, which digests its gradient."""

    __torch_unserializable__ = True  # else `torch.save` would warn that it drops the hook
    handle: Any
    thread: _ThreadCalls
    call: int  # the latest that reached the tensor
    path: str

    def __call__(self, gradient: Tensor | None) -> None:
        if not torch.compiler.is_dynamo_compiling() and (record := self.thread.backward):
            with _noting_faults(record):
                path = f"{self.path} of call {self.call}"
                for key, digest in digests_of(path, gradient, GRADIENT).items():
                    record["after"].setdefault(key, digest)
                    record["owners"][key] = self.call


_hooks: weakref.WeakSet[_GradientHook] = weakref.WeakSet()

_Digests = dict[StateKey, Digest]
_Visit = Callable[[_ThreadCalls, str, Tensor], None]


class CallRecorder:
    """Gives a process the run's compiler, and records the outermost calls of compiled functions.

    `install` replaces `torch.compile`, so that the program needs no edit. What it returns then runs
    eagerly or on the backend that the request names. Dynamo inlines inner compiled functions, so
    only the outermost are calls in every run.
    """

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._local, self._numbers = threading.local(), itertools.count(1)
        self._process: tuple[int, str] | None = None  # its id and its name
        self._generators: dict[torch.device, torch.Generator] = {}
        self._kernels: dict[str, Any] = {}  # of the user's custom ops
        self._backward = PatchSet([Patch(_RUN_BACKWARD, self._run_backward)])

    def install(self) -> None:
        PatchSet([Patch("torch:compile", self._compile)]).install()
        if self._request.folder:
            PatchSet([Patch("torch.library:Library.impl", self._impl)]).install()
            _share_seeds(Path(self._request.folder))

    def _compile(self, original: Callable[..., Any]) -> Callable[..., Any]:
        kind = self._request.kind

        @functools.wraps(original)
        def compile(model: Any = None, **options: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(model, **options)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            # Some of torch's own ops compile a body of theirs, even in eager.
            if caller.startswith(("torch.", "acccheck.")) and caller not in _FOR_USERS:
                return original(model, **options)
            return wrap(model, options) if model is not None else lambda fn: wrap(fn, options)

        def wrap(model: Any, options: dict[str, Any]) -> Any:
            with guard("preparing to record backward passes"):
                if self._request.folder:
                    self._backward.install()  # only now, since it imports Dynamo
            backend = options.get("backend") or "inductor"
            if kind is not RunKind.REAL and backend != "eager":
                options = {k: v for k, v in options.items() if k not in ("mode", "options")}
                options["backend"] = "aot_eager" if kind is RunKind.AOT else "eager"
            compiled: Any = original(model, **options)
            if compiled is model:  # compiling is turned off
                return compiled
            name = getattr(backend, "__name__", str(backend))
            if not isinstance(compiled, torch.nn.Module):
                return self._wrapped(compiled, model, name)
            compiled.forward = self._wrapped(compiled.forward, model, name)
            return compiled

        return compile

    def _thread(self) -> _ThreadCalls:
        thread = getattr(self._local, "thread", None)
        if thread is None or thread.pid != os.getpid():
            thread = self._local.thread = _ThreadCalls()
        return thread

    def _wrapped(self, compiled: Any, model: Any, backend: str) -> Callable[..., Any]:
        function = model if self._request.kind in (RunKind.EAGER, RunKind.JITTERED) else compiled

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
                return function(*args, **kwargs)
            # A checkpoint that recomputes may stop an eager function half way.
            if (thread := self._thread()).is_busy or torch._C._current_graph_task_id() >= 0:
                return function(*args, **kwargs)
            if next(self._numbers) > (limit := self._request.calls or sys.maxsize):
                made = counted(limit, "call")
                logger.warning(f"Stopping the program after {made}, as --calls asks.")
                end_program(0)
            thread.is_busy = True
            try:
                if not self._request.folder:
                    return function(*args, **kwargs)
                with self._recording_call(thread, model, backend, args, kwargs) as roots:
                    roots[RESULT] = result = function(*args, **kwargs)
                return result
            finally:
                thread.is_busy = False

        setattr(call, UNCOMPILED, model)
        return call

    @contextlib.contextmanager
    def _recording_call(
        self, thread: _ThreadCalls, model: Any, backend: str, args: Any, kwargs: Any
    ) -> Iterator[dict[str, Any]]:
        thread.calls += 1
        name, source = "the function", None
        with guard("naming a compiled function"):
            name, source = _place_of(model)
        record = _new_record(thread, name, source=source, backend=backend)
        roots = {f"args[{at}]": value for at, value in enumerate(args)} | kwargs | {name: model}
        with _noting_faults(record):
            record["before"] = self._digests(roots, thread, _hook_gradient)
        with self._recording(record):
            with self._probing(record):
                yield roots
            with _noting_faults(record):
                before, after = record["before"], self._digests(roots, thread, _mark_result)
                changed = (k for k in after | before if not is_same(after.get(k), before.get(k)))
                record["after"] = {key: after.get(key) for key in changed}
        roots.clear()

    def _digests(self, roots: dict[str, Any], thread: _ThreadCalls, visit: _Visit) -> _Digests:
        """Digests all that the roots reach, and calls `visit` on each tensor that requires grad."""
        if is_capturing():
            raise Skip(Reason.CAPTURE)
        custom_ops = sorted((dict(torch._library.custom_ops.OPDEFS) | self._kernels).items())
        state = ReachableState(roots | {f"the op {name}": op for name, op in custom_ops})
        for path, tensor in state.tensors.items() if torch.is_grad_enabled() else ():
            with torch._C.DisableTorchFunction():
                if tensor.requires_grad:
                    visit(thread, path, tensor)
        return state.digests | _modes()

    @contextlib.contextmanager
    def _recording(self, record: CallRecord) -> Iterator[None]:
        """Writes the record when the block has ended, with what it drew and what it raised."""
        with _noting_faults(record):
            record["generators"], checks = [_random_states()], _passed_checks()
        try:
            yield
        except Exception as error:
            kind = type(error)
            record["error"] = [kind.__name__, str(error).strip()[:200]]
            # The compiler's, the system's and our own errors are no result of the program.
            is_ours = kind.__module__.startswith(("torch._", "acccheck."))
            if is_ours or isinstance(error, OSError) or reason_for(error).kind is Reason.MEMORY:
                record["unseen"] = f"it raised {': '.join(record['error'])}"
            raise
        except BaseException:
            record["unseen"] = "it was interrupted"
            raise
        finally:
            with _noting_faults(record):
                if "generators" in record:
                    record["generators"].append(_random_states())
                    record["was_checked"] = _passed_checks() > checks
            with guard("recording a call"):
                self._append(record)

    def _probing(self, record: CallRecord) -> contextlib.AbstractContextManager[object]:
        """Adds the facts that only the two eager runs can find out."""
        if (kind := self._request.kind) is RunKind.JITTERED:
            return JitterMode(record, self._generators)
        return noting_reads(record) if kind is RunKind.EAGER else contextlib.nullcontext()

    def _run_backward(self, original: Callable[..., Any]) -> Any:
        """A backward pass is recorded like a call, from its losses to the gradients."""
        from ..inductor.frontend import has_compiled_autograd

        @functools.wraps(original)
        def run_backward(losses: Any, tangents: Any, *args: Any, **kwargs: Any) -> Any:
            # It would trace our hooks, and so compile other graphs than it does unchecked.
            while has_compiled_autograd() and _hooks:
                _hooks.pop().handle.remove()
            if (thread := self._thread()).is_busy or not thread.calls:
                return original(losses, tangents, *args, **kwargs)
            record = _new_record(thread, BACKWARD)
            with _noting_faults(record):
                if is_capturing() or has_compiled_autograd():
                    raise Skip(Reason.GRADIENTS, "the backward pass is captured or compiled")
                for kind, tensors in (("loss", losses), ("incoming gradient", tangents)):
                    for at, tensor in enumerate(tensors):
                        if isinstance(tensor, Tensor):
                            record["before"] |= digests_of(f"{kind} {at}", tensor)
            thread.is_busy, thread.backward = True, None if "unseen" in record else record
            try:
                with self._recording(record):
                    with self._probing(record):
                        gradients = original(losses, tangents, *args, **kwargs)
                    with _noting_faults(record):
                        record["after"] |= _asked_for(thread, gradients) if thread.backward else {}
                return gradients
            finally:
                thread.is_busy, thread.backward = False, None

        return torch.compiler.disable(run_backward, recursive=False)

    def _impl(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Code reaches a custom op through `torch.ops`, so the op's own state is a root too."""

        @functools.wraps(original)
        def impl(library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
            if not str(getattr(fn, "__module__", None)).startswith(("torch.", "acccheck.")):
                self._kernels.setdefault(f"{library.ns}::{op_name}", fn)
            return original(library, op_name, fn, *args, **kwargs)

        return impl

    def _append(self, record: CallRecord) -> None:
        folder = Path(self._request.folder or "")
        with _naming:
            if not self._process or self._process[0] != os.getpid():
                self._process = os.getpid(), _claim_name(folder, "calls")
        thread = threading.current_thread().name.replace(os.sep, " ")
        with (folder / f"{self._process[1]}@{thread}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(record | {key: [*record[key].items()] for key in _KEYED}) + "\n")


def read_records(file: Path | None) -> Iterator[CallRecord]:
    """Reads one thread's calls and backward passes. A killed process may leave half a line."""
    if file:
        with file.open(encoding="utf-8") as lines:
            for record in (json.loads(line) for line in lines if line.endswith("\n")):
                yield record | {name: {StateKey(*k): v for k, v in record[name]} for name in _KEYED}


def _new_record(thread: _ThreadCalls, function: str, **more: Any) -> CallRecord:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NO_CALLERS):
        frame = frame.f_back
    caller = shorten(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    tables: CallRecord = {name: {} for name in _KEYED}
    return dict(call=thread.calls, function=function, caller=caller, **tables, **more)


@contextlib.contextmanager
def _noting_faults(record: CallRecord) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        record["unseen"] = swallowed("taking digests", error).text


def _hook_gradient(thread: _ThreadCalls, path: str, tensor: Tensor) -> None:
    hooks = (tensor._backward_hooks or {}).values()
    hook = next((own for own in hooks if isinstance(own, _GradientHook)), None)
    if hook is None:
        # In eager, a result's gradient also has the part that comes through the other results.
        if _REACHED in _metadata(tensor):
            return
        _hooks.add(hook := _GradientHook())
        hook.handle = tensor.register_hook(hook)
    hook.thread, hook.call, hook.path = thread, thread.calls, path


def _mark_result(thread: _ThreadCalls, path: str, tensor: Tensor) -> None:
    """Remembers a tensor that a call has computed, since the program may ask for its gradient."""
    if not tensor.is_leaf:
        _metadata(tensor)[_REACHED] = True
        thread.results[f"{path} of call {thread.calls}"] = tensor


def _asked_for(thread: _ThreadCalls, returned: Any) -> _Digests:
    """The gradients that the program gets by `autograd.grad`, or by `retain_grad` on a result."""
    gradients = {f"input {at} of autograd.grad": own for at, own in enumerate(returned or ())}
    gradients |= {path: own.grad for path, own in thread.results.items() if own.retains_grad}
    tables = (digests_of(path, gradient, GRADIENT) for path, gradient in gradients.items())
    return {key: digest for table in tables for key, digest in table.items()}


def _metadata(tensor: Tensor) -> Any:
    return tensor.grad_fn.metadata if tensor.grad_fn else {}


def _passed_checks() -> int:
    """How many whole-graph checks have passed in this process."""
    session = activation.current()
    return sum(graph.passed for graph in session.report.graphs) if session else 0


def _modes() -> _Digests:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    casts = ", ".join(f"{device} in {torch.get_autocast_dtype(device)}" for device in devices)
    return {
        StateKey("grad mode"): str(torch.is_grad_enabled()),
        StateKey("autocast"): casts or "off",
        StateKey("the default dtype"): str(torch.get_default_dtype()),
    }


def _claim_name(folder: Path, purpose: str) -> str:
    """Takes a name that no other process of this run has, and that this one gets in every run."""
    name = multiprocessing.current_process().name if rank() is None else f"rank {rank()}"
    # Paths may be temporary. The other words tell apart children that start at the same time.
    words = [os.path.basename(sys.argv[0]), *(w for w in sys.argv[1:] if os.sep not in w)]
    name = f"{name.replace(os.sep, ' ')}@{zlib.crc32(ascii(words).encode()):x}"
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder / f"{name}-{number}.{purpose}").touch(exist_ok=False)
            break
    return f"{name}-{number}"


def _share_seeds(folder: Path) -> None:
    """Puts the generators in the states that this process had here in the first run.

    Those are fresh, unless the program has seeded them before it imported torch. So the real run
    draws what a plain run might have, and no two processes draw the same.
    """
    file = folder.with_name(f"{_claim_name(folder, 'seeds')}.json")
    if not file.exists():
        states = torch.initial_seed(), random.getstate(), numpy.random.get_state()
        file.write_text(json.dumps(states, default=numpy.ndarray.tolist))
    seed, (version, keys, gauss), numpys = json.loads(file.read_text())
    torch.manual_seed(seed)
    random.setstate((version, tuple(keys), gauss))
    numpy.random.set_state(tuple(numpys))


def _random_states() -> dict[str, int]:
    """A checksum of each library's default generator."""
    with unobserved(), torch._C._DisableFuncTorch():
        has_device = is_in_use() and not is_capturing()
        device = torch.get_device_module().get_rng_state().numpy() if has_device else b""
        host = torch.get_rng_state().numpy()
    _, keys, position, *_ = numpy.random.get_state()
    return {
        "torch": zlib.crc32(host),  # type: ignore[arg-type]
        "device": zlib.crc32(device),  # type: ignore[arg-type]
        "numpy": zlib.crc32(keys, position),  # type: ignore[arg-type]
        "python": hash(random.getstate()[1]),
    }


def _place_of(model: Any) -> tuple[str, str | None]:
    """A compiled function's name, and where it is defined."""
    if isinstance(getattr(model, "__self__", None), torch.nn.Module):
        model = model.__self__ if model.__name__ == "_call_impl" else model
    is_module = isinstance(model, torch.nn.Module)
    function = inspect.unwrap(model.forward if is_module else getattr(model, "func", model))
    name = type(model).__name__ if is_module else getattr(function, "__name__", "the function")
    code = getattr(function, "__code__", None)
    return name, code and shorten(f"{code.co_filename}:{code.co_firstlineno}")

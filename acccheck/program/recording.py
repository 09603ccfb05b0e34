"""Wraps `torch.compile` in each process of the user's program, and writes down each call.

A run's folder gets a file for each thread that calls a compiled function, with a line of JSON for
each call and for each backward pass that follows. A line has the digests `before` the call, and
those that have changed `after` it. In the two eager runs it also has the facts that `probes` finds.

This code is in the real run too, so it keeps none of the user's tensors and lets no error of its
own out.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import multiprocessing
import os
import random
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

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
from . import RunKind, RunRequest
from .digests import GRADIENT, UNCOMPILED, Digest, ReachableState, StateKey, digests_of, is_same
from .probes import JitterMode, noting_reads

# One call or backward pass, as a line of a thread's file holds it.
CallRecord = dict[str, Any]
_KEYED = ("before", "after")  # a record's tables by `StateKey`, stored as pairs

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
        self.results = weakref.WeakValueDictionary[StateKey, Tensor]()
        self.is_busy = False  # in a compiled function, or in a backward pass
        self.backward: CallRecord | None = None  # the one that is being recorded


class _GradientHook:
    """The hook on a tensor that a compiled function has been given, which digests its gradient."""

    __torch_unserializable__ = True  # else `torch.save` would warn that it drops the hook
    handle: Any
    thread: _ThreadCalls
    key: StateKey  # it names the latest call that reached the tensor

    def __call__(self, gradient: Tensor | None) -> None:
        if not torch.compiler.is_dynamo_compiling() and (record := self.thread.backward):
            with _noting_faults(record):
                for key, digest in digests_of(self.key, gradient).items():
                    record["after"].setdefault(key, digest)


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
            PatchSet([Patch.around("torch.library:Library.impl", self._impl)]).install()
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
                            record["before"] |= digests_of(StateKey(f"{kind} {at}"), tensor)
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

    def _impl(self, impl: Any, lib: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Code reaches a custom op through `torch.ops`, so the op's own state is a root too."""
        if not str(getattr(fn, "__module__", None)).startswith(("torch.", "acccheck.")):
            self._kernels.setdefault(f"{lib.ns}::{op_name}", fn)
        return impl(lib, op_name, fn, *args, **kwargs)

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
    return dict(call=thread.calls, function=function, caller=caller, before={}, after={}, **more)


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
    hook.thread, hook.key = thread, StateKey(path, GRADIENT, thread.calls)


def _mark_result(thread: _ThreadCalls, path: str, tensor: Tensor) -> None:
    """Remembers a tensor that a call has computed, since the program may ask for its gradient."""
    if not tensor.is_leaf:
        _metadata(tensor)[_REACHED] = True
        thread.results[StateKey(path, GRADIENT, thread.calls)] = tensor


def _asked_for(thread: _ThreadCalls, returned: Any) -> _Digests:
    """The gradients that the program gets by `autograd.grad`, or by `retain_grad` on a result."""
    found: _Digests = {}
    for at, gradient in enumerate(returned or ()):
        found |= digests_of(StateKey(f"input {at} of autograd.grad", GRADIENT), gradient)
    for key, result in thread.results.items():
        found |= digests_of(key, result.grad if result.retains_grad else None)
    return found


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

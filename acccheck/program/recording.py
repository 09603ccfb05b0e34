"""In a process of the user's program: wraps `torch.compile`, and writes down each call."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import multiprocessing
import random
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from ..base.devices import is_in_use
from ..base.guard import guard, swallowed
from ..base.log import logger, rank
from ..base.sources import shorten
from ..session.exit_status import end_program
from .digests import digests, is_same, of_tensor
from .runs import CHECKED, PLAIN, Request


class _Thread(threading.local):
    depth = 0  # of compiled functions that are running


class Recorder:
    """Only the outermost calls count, since Dynamo inlines the others."""

    def __init__(self, request: Request) -> None:
        self._request, self._thread = request, _Thread()
        self._numbers = itertools.count(1)
        # For each tensor with a hook of ours: the latest call that reached it, and its path there.
        self._hooked: dict[int, tuple[Path, int, str]] = {}
        self._calls: dict[Path, int] = {}

    def install(self) -> None:
        original, backend = torch.compile, self._request.backend

        @functools.wraps(original)
        def compile(model: Any = None, **options: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            # Some of torch's own ops compile a body of theirs, even in eager.
            if caller.startswith("torch.") and caller != "torch.nn.modules.module":
                return original(model, **options)
            if model is None:
                return lambda model: compile(model, **options)
            if backend != CHECKED and options.get("backend") != "eager":
                options = {k: v for k, v in options.items() if k not in ("mode", "options")}
                options["backend"] = "eager" if backend == PLAIN else backend
            compiled = original(model, **options)
            if compiled is model:  # compiling is turned off
                return compiled
            if isinstance(compiled, torch.nn.Module):
                compiled.forward = self._wrapped(compiled.forward, model)
                return compiled
            return self._wrapped(compiled, model)

        torch.compile = compile
        if backend != CHECKED:
            for seed in (torch.manual_seed, random.seed, numpy.random.seed):
                seed(rank() or 0)

    def _wrapped(self, compiled: Callable[..., Any], model: Any) -> Callable[..., Any]:
        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._thread.depth:
                return compiled(*args, **kwargs)
            if next(self._numbers) > (limit := self._request.calls or sys.maxsize):
                logger.warning(f"Stopping the program after {limit} calls, as --calls asks.")
                end_program(0)
            self._thread.depth += 1
            try:
                if self._request.backend == CHECKED:
                    return compiled(*args, **kwargs)
                return self._record(compiled, model, args, kwargs, sys._getframe(1))
            finally:
                self._thread.depth -= 1

        return call

    def _record(self, compiled: Any, model: Any, args: Any, kwargs: Any, caller: Any) -> Any:
        file = self._file()
        number = self._calls[file] = self._calls.get(file, 0) + 1
        name, source = _place_of(model)
        event = {"call": number, "function": name, "source": source, "caller": _line_of(caller)}
        roots = {f"args[{at}]": value for at, value in enumerate(args)} | kwargs | {name: model}
        states, before = _random_states(), self._digests(roots, event, file)
        event["before"] = before | {"the random generators": str(states)}
        try:
            if self._request.backend == PLAIN:
                with torch.compiler.set_stance("force_eager"):
                    roots["the result"] = result = compiled(*args, **kwargs)
            else:
                roots["the result"] = result = compiled(*args, **kwargs)
        except Exception as error:
            event["error"] = f"{type(error).__name__}: {str(error).strip()[:200]}"
            event["is_compilers"] = type(error).__module__.startswith("torch._")
            raise
        finally:
            after = self._digests(roots, event, None)
            changed = (k for k in [*after, *before] if not is_same(after.get(k), before.get(k)))
            event["after"] = {path: after.get(path) for path in changed}
            event["draws"] = [a != b for a, b in zip(states, _random_states(), strict=True)]
            _append(file, event)
        return result

    def _digests(self, roots: dict[str, Any], event: dict[str, Any], file: Path | None) -> Any:
        """With `file`, the gradients that later arrive at these tensors are written there too."""
        try:
            found, tracked = digests(roots)
            for path, tensor in tracked.items() if file and torch.is_grad_enabled() else ():
                self._listen(tensor, (file, event["call"], path))  # type: ignore[arg-type]
        except Exception as error:
            event["unseen"] = swallowed("taking digests", error).text
            return {}
        return found

    def _listen(self, tensor: Tensor, place: tuple[Path, int, str]) -> None:
        key = id(tensor)

        def arrived(gradient: Tensor | None) -> None:
            with guard("taking the digest of a gradient"):
                file, number, path = self._hooked.get(key, place)
                if gradient is not None:
                    found = of_tensor(f"the gradient of {path}", gradient.detach())
                    _append(file, {"of": number, "gradients": found})

        if key not in self._hooked:
            weakref.finalize(tensor, self._hooked.pop, key, None)
            tensor.register_hook(arrived)
        self._hooked[key] = place

    def _file(self) -> Path:
        """One for each thread of each process, under a name that is the same in every run."""
        process = multiprocessing.current_process().name if rank() is None else f"rank {rank()}"
        name = f"{process}, {threading.current_thread().name}".removesuffix(", MainThread")
        return Path(self._request.folder, f"{name.replace('/', ' ')}.jsonl")


def _append(file: Path, event: dict[str, Any]) -> None:
    with guard("recording a call"), file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(event) + "\n")


def _random_states() -> tuple[int, int]:
    """Checksums of torch's generators, and of NumPy's."""
    states = [torch.get_rng_state()]
    if is_in_use():
        states.append(torch.get_device_module().get_rng_state())
    _, keys, position, *_ = numpy.random.get_state()
    return zlib.crc32(torch.cat(states).numpy()), zlib.crc32(keys, position)  # type: ignore[arg-type]


def _place_of(model: Any) -> tuple[str, str | None]:
    """A compiled function's name, and where it is defined."""
    if isinstance(getattr(model, "__self__", None), torch.nn.Module):
        model = model.__self__ if model.__name__ == "_call_impl" else model
    is_module = isinstance(model, torch.nn.Module)
    function = inspect.unwrap(model.forward if is_module else getattr(model, "func", model))
    name = type(model).__name__ if is_module else getattr(function, "__name__", "the function")
    code = getattr(function, "__code__", None)
    return name, code and shorten(f"{code.co_filename}:{code.co_firstlineno}")


def _line_of(frame: Any) -> str:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return shorten(f"{frame.f_code.co_filename}:{frame.f_lineno}")

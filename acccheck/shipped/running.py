"""Calls a package, in a process of its own if it can: a wrong C++ wrapper may crash."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..base import precision
from ..base.copies import copy_values
from ..base.interrupts import reraise_interrupt
from ..base.skips import Reason, Skip
from ..base.worker import Worker, WorkerDied, serve
from ..inductor import aoti
from ..trace.graph_recorder import error_text
from ..trace.modes import PrivateDraws

_SECONDS_PER_CALL = 1800
# What a call returned and its inputs as it left them, or what it raised.
Outcome = tuple[list[Any], list[Any]] | str


def in_this_process(package: Any, calls: Sequence[Sequence[Any]]) -> Iterator[Outcome]:
    """The package takes copies of each call's flat inputs."""
    for inputs in calls:
        own = copy_values(inputs)
        try:
            with PrivateDraws():
                outputs = package.loader.run([x for x in own if isinstance(x, Tensor)])
        except RuntimeError as error:
            reraise_interrupt(error)
            yield f"raises {error_text(error)}"
        else:
            yield tree_leaves(outputs), own


def in_a_child(path: Path, calls: Sequence[Sequence[Any]]) -> Iterator[Outcome]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCCHECK")}
    environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    command = [sys.executable, "-m", __name__, str(path)]
    with tempfile.TemporaryDirectory(prefix="acccheck_") as folder:
        file = str(Path(folder, "call.pth"))
        with Worker(command, environment, Path(folder, "log")) as worker:
            try:
                error = worker.ask({"precision": precision.changed_flags()}, _SECONDS_PER_CALL)
            except WorkerDied as died:
                error = str(died)
            if error:
                raise Skip(Reason.WRAPPER, f"the package cannot be loaded here: {error}")
            for inputs in calls:
                torch.save(copy_values(inputs), file)
                try:
                    worker.ask({"file": file}, _SECONDS_PER_CALL)
                except WorkerDied as died:
                    yield f"crashes: {died}"
                    return
                yield torch.load(file, weights_only=True)


def _child(path: str) -> Callable[[dict[str, Any]], str | None]:
    loaded: list[Any] = []

    def answer(request: dict[str, Any]) -> str | None:
        if file := request.get("file"):
            (outcome,) = in_this_process(loaded[0], [torch.load(file, weights_only=True)])
            torch.save(outcome, file)
            return None
        precision.set_flags(request["precision"])
        try:
            loaded.append(aoti.load(path))
        except RuntimeError as error:
            return error_text(error)
        return None

    return answer


if __name__ == "__main__":
    serve(_child(sys.argv[1]))

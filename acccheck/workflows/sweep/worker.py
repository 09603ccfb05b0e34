"""The sweep's child process, which compiles and checks one batch of ops for each request."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch

from ...base.worker import serve
from . import trial
from .cells import Cell


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    batch = [Cell(*cell) for cell in request["batch"]]
    print("sweep:", batch[0].dtype, batch[0].layout, *(cell.op for cell in batch), flush=True)
    result = trial.run(batch, request["device"], request["seed"], Path(request["folder"]))
    if torch.cuda.is_initialized():
        # After a device assert this raises: the process ends, and no later op takes the blame.
        torch.cuda.synchronize(request["device"])
    return dataclasses.asdict(result)


if __name__ == "__main__":
    serve(_answer)

"""A worker process: a request on each line of its input, a trial on each line of its output."""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import os
import sys
from pathlib import Path

import torch

from . import trial
from .cells import Cell


def main() -> None:
    faulthandler.enable()
    # Whatever torch or a kernel prints goes to the log, not among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for line in sys.stdin:
        request = json.loads(line)
        batch = [Cell(*cell) for cell in request["batch"]]
        print("sweep:", batch[0].dtype, batch[0].layout, *(cell.op for cell in batch), flush=True)
        result = trial.run(batch, request["device"], request["seed"], Path(request["folder"]))
        if torch.cuda.is_initialized():
            # After a device assert this raises: the process ends, and no later op takes the blame.
            torch.cuda.synchronize(request["device"])
        print(json.dumps(dataclasses.asdict(result)), file=replies, flush=True)


if __name__ == "__main__":
    main()

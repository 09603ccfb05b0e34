"""`acccheck run --against-eager`: compares a program with its own eager run.

A fault of Dynamo is in the very graph that the other checks take for the truth, and a user's
function cannot safely run twice in one process. So the program runs several times. Each run writes
a digest of every call of a compiled function, and the digests are compared afterwards.

`runs` chooses the runs, and `sandbox` and `inputs` make each start alike and leave nothing behind.
In a run's processes, `recording` writes down the `digests` of each call and what the `probes` find,
and `comparing` judges them. This module holds what the command tells those processes, and imports
no torch.
"""

from __future__ import annotations

import json
from enum import Enum
from typing import NamedTuple

VARIABLE = "_ACCCHECK_AGAINST_EAGER"  # holds a `RunRequest` as JSON


class RunKind(str, Enum):
    """How a run treats `torch.compile`. The values are what the log calls the runs."""

    EAGER = "eagerly"
    JITTERED = "eagerly, with jitter"
    DYNAMO = 'with backend="eager"'
    AOT = 'with backend="aot_eager"'
    REAL = "for real"


class RunRequest(NamedTuple):
    """What the command asks of every process of one run."""

    kind: RunKind
    # For the run's records, if it keeps any. The runs share the folder above it.
    folder: str | None = None
    calls: int | None = None  # after which to stop

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> RunRequest:
        kind, folder, calls = json.loads(text)
        return cls(RunKind(kind), folder, calls)

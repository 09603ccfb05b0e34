"""What the command tells the processes of one run of the program. It imports no torch."""

from __future__ import annotations

import json
from typing import NamedTuple

VARIABLE = "_ACCCHECK_AGAINST_EAGER"
# Two runs with no compiler, two with these backends of `torch.compile`, and the user's own.
EAGER, JITTERED, DYNAMO, AOT, REAL = "plain", "jittered", "eager", "aot_eager", "real"


class Request(NamedTuple):
    kind: str
    # For the run's records, if it keeps any. The runs share the folder above it.
    folder: str | None = None
    calls: int | None = None  # after which to stop

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> Request:
        return cls(*json.loads(text))

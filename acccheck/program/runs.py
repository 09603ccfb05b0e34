"""What the command tells the processes of one run of the program. It imports no torch."""

from __future__ import annotations

import json
from typing import NamedTuple

VARIABLE = "_ACCCHECK_AGAINST_EAGER"
# A run with no compiler, two with backends of `torch.compile`, and the program's own.
PLAIN, DYNAMO, AOT, CHECKED = "plain", "eager", "aot_eager", "checked"


class Request(NamedTuple):
    backend: str
    folder: str = ""  # for the digests
    calls: int | None = None  # after which to stop

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, text: str) -> Request:
        return cls(*json.loads(text))

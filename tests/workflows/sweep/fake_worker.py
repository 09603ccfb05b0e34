"""Speaks a worker's protocol without torch. FAKE_FAULTS says what an op does to it."""

import json
import os
import signal
import sys
from pathlib import Path

faults = json.loads(os.environ["FAKE_FAULTS"])
for line in sys.stdin:
    request = json.loads(line)
    ops = [op for op, _, _ in request["batch"]]
    print(*ops, file=sys.stderr, flush=True)
    fault = next((faults[op] for op in ops if op in faults), "pass")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "interrupt":
        os.kill(os.getppid(), signal.SIGINT)
    if fault in ("hang", "interrupt"):
        signal.pause()
    Path(request["folder"], "report.json").write_text("{}")
    print(
        json.dumps({"outcome": {"status": fault, "detail": "why"}, "unsupported": []}), flush=True
    )

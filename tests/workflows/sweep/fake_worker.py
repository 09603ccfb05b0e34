"""Speaks a worker's protocol without torch. FAKE_FAULTS says what an op does to it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

faults, parent = json.loads(os.environ["FAKE_FAULTS"]), os.getppid()
for line in sys.stdin:
    request = json.loads(line)
    ops = [op for op, _, _ in request["batch"]]
    print(*ops, file=sys.stderr, flush=True)
    fault = next((faults[op] for op in ops if op in faults), "pass")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    while fault == "interrupt":  # Python drops a Ctrl-C that arrives in a weakref's callback.
        os.kill(parent, signal.SIGINT)
        time.sleep(10)
    if fault == "hang":
        signal.pause()
    Path(request["folder"], "report.json").write_text("{}")
    print(json.dumps([[fault, "why", ""]] * len(ops)), flush=True)

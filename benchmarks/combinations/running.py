"""Runs a combination with checking off and on, and says what checking changed."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
from pathlib import Path

from acccheck.base.guard import FAULT_FILE
from acccheck.base.worker import Worker

_HERE = Path(__file__).parent
_SETTINGS = {
    "default": {},
    "budget": {"ACCCHECK_BUDGET": "2%"},
    "every call": {"ACCCHECK_STAGES": "all"},
}
_GRAPHS = "compiled graphs"
TORCH = importlib.metadata.version("torch")


class Runner(contextlib.ExitStack):
    """Runs jobs in forks of a warm process, one for each device.

    The files of the latest run of each side stay in `folder`. So does what each unchecked job
    gave, which does not depend on acccheck and so is worked out only once.
    """

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder).resolve()
        self.seconds = 0.0  # of CPU time, in all the jobs
        self._workers = {}

    def unchecked(self, combination, fault=None, *, afresh=False):
        sources = [_HERE / name for name in ("job.py", "model.py", "watching.py", "forking.py")]
        sources += [_HERE.parent / "passes" / "planting.py"] if fault else []
        program = _digest(TORCH, *(source.read_text() for source in sources))
        path = self.folder / "kept" / program / _digest(combination | {"checking": None}, fault)
        if afresh or not path.exists():
            seen = self._run("unchecked", combination, fault, {"ACCCHECK": "0"})
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(seen))
        return json.loads(path.read_text())

    def checked(self, combination, fault=None, **environment):
        environment |= {"ACCCHECK": "1", "ACCCHECK_DIR": "out"} | _SETTINGS[combination["checking"]]
        return self._run("checked", combination, fault, environment)

    def _run(self, side, combination, fault, environment):
        folder = self.folder / side
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        request = {"combination": combination, "fault": fault, "folder": str(folder)}
        request["environment"] = {**environment, FAULT_FILE: str(folder / "faults")}
        seen = self._worker(combination["device"]).ask(request, timeout=3600)
        self.seconds += seen["seconds"]
        return seen | left_in(folder)

    def _worker(self, device):
        if device not in self._workers:
            simulator = ["-m", "tools.simcuda"] if device == "cuda" else []
            command = [sys.executable, *simulator, "-m", f"{__package__}.forking", device]
            environment = {k: v for k, v in os.environ.items() if "ACCCHECK" not in k} | {
                "PYTHONPATH": str(_HERE.parent.parent),
                "PYTHONSAFEPATH": "1",
                "OMP_NUM_THREADS": "1",
                "TORCHINDUCTOR_COMPILE_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "0" if simulator else "",
                "ACCCHECK_INTERPRET": str(int(device == "interpreter")),
            }
            self._workers[device] = self.enter_context(Worker(command, environment))
        return self._workers[device]


def _digest(*data):
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def left_in(folder):
    """What a job has written. One that died leaves little more than its log."""
    seen, faults = folder / "seen.json", folder / "faults"
    found = json.loads(seen.read_text()) if seen.exists() else {}
    found["log"] = (folder / "log").read_text(errors="backslashreplace")[-3000:]
    found["error"] = (folder / "error").read_text() if (folder / "error").exists() else found["log"]
    lines = faults.read_text().splitlines() if faults.exists() else []
    found["faults"] = list(dict.fromkeys(map(json.loads, lines)))
    for path in folder.glob("out/*/report.json"):
        report = json.loads(path.read_text())
        found |= {"conclusion": report["conclusion"], "missing": report["missing"]}
        found["failures"] = [failure["message"] for failure in report.get("failures", [])]
        found["culprits"] = [failure.get("culprit", "") for failure in report.get("failures", [])]
    return found


def changes(combination, unchecked, checked):
    """Each way in which the checked job differs from the unchecked one, with the first example.

    A call that acccheck compares may keep its tensors until its backward. No other call may, and
    nothing may be left between steps. Under CUDA graph trees, checking runs steps that would have
    been replayed. A replay saves the tree's copy of an input where a run saves the input itself,
    the tree keeps the outputs of what it has recorded, and compiled autograd may compile again for
    those. So there a checked job may keep what its backward needs, and may keep or compile less.
    """
    found, has_trees = {}, combination["mode"] == "reduce-overhead"
    if checked["faults"]:
        found["error of acccheck"] = checked["faults"][0]
    if checked["status"] != unchecked["status"] or "bits" not in checked:
        return found | {"status": f"{checked['status']}, after: {checked['log']}"}
    for kind in ("bits", "counts"):
        off, on = unchecked[kind], checked[kind]
        names = [name for name in off | on if off.get(name) != on.get(name)]
        if has_trees and on.get(_GRAPHS, 0) < off.get(_GRAPHS, 0):
            names.remove(_GRAPHS)
        if names:
            found[kind] = f"{names[0]}: {on.get(names[0])}, not {off.get(names[0])}"
    for moment, off in unchecked["alive"].items():
        on = checked["alive"][moment]
        kept, freed = {*on} - {*off}, {*off} - {*on}
        if has_trees:
            kept, freed = kept - {*(checked["saved"] if moment in checked["forwards"] else ())}, ()
        if kept and not checked["forwards"].get(moment):
            found.setdefault("alive", f"{moment}: it has kept {sorted(kept)}")
        if freed:
            found.setdefault("alive", f"{moment}: it has freed {sorted(freed)}")
    if checked["garbage"] > unchecked["garbage"]:
        counts = f"{checked['garbage']}, not {unchecked['garbage']}"
        found["garbage"] = f"tensors in cycles: {counts}, beside {checked['beside it']}"
    return found

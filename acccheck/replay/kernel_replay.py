"""The `main` that a kernel's `replay.py` runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..base.copies import takes_nan
from ..base.devices import cap_from_environment
from ..base.dump_files import find_snapshot
from ..base.errors import InputError, OutOfBoundsError
from ..base.launch_watch import LaunchWatch
from ..reference import registry
from ..snapshot import Snapshot
from ..tolerance import Tolerances
from ..verdict import Judge
from . import launcher

# A larger snapshot takes some seconds to replay.
_SLOW_BYTES = 64 << 20


def choose_device(recorded: str, *, triton: bool) -> torch.device:
    """The kind of device that the launch was on, or else the CPU."""
    wanted = torch.device(recorded)
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is not None and present.type == wanted.type:
        return wanted if (wanted.index or 0) < torch.accelerator.device_count() else present
    if triton:
        launcher.use_interpreter()
        print("The Triton kernel runs on the CPU, in Triton's interpreter.")
    if wanted.type != "cpu":
        print(f"It was recorded on {wanted}: a fault of that device or its compiler will not show.")
    return torch.device("cpu")


def require_cpu(recorded: str) -> None:
    """A C++ kernel's source has the width of its vectors written into it."""
    if (present := torch.backends.cpu.get_cpu_capability()) != recorded:
        raise InputError(
            f"the kernel was generated for {recorded}, and torch uses {present} here; "
            f"on a processor that has it, set ATEN_CPU_CAPABILITY={recorded.lower()}"
        )


def main(names: Mapping[str, Any], argv: Sequence[str]) -> int:
    """Launches a dumped kernel on a snapshot's arguments, and judges it against its reference.

    `names` are the globals of `replay.py`, so a user's edits there take effect. It gives the exit
    status. The script turns an exception into a message and status 2.
    """
    if len(argv) > 1 or any(argument.startswith("-") for argument in argv):
        raise InputError("usage: python replay.py [data_fail_N.pth]")
    script = SimpleNamespace(**names)
    path = find_snapshot(Path(script.__file__).resolve().parent, *argv)
    try:
        with torch.no_grad():
            faults = _faults(script, _load(script, path))
    except OutOfBoundsError as error:
        faults = [error]
    for fault in faults:
        print(f"CHECK ACCURACY FAILED! Kernel: {script.KERNEL}, {fault}")
    if not faults:
        print(f"PASS: {script.KERNEL} agrees with its reference on {path.name}")
    return 1 if faults else 0


def _load(script: SimpleNamespace, path: Path) -> Snapshot:
    if path.is_file() and (size := path.stat().st_size) > _SLOW_BYTES:
        print(f"Loading, launching and comparing {size / 2**20:,.0f} MB...", flush=True)
    snapshot = Snapshot.load(path)
    if snapshot.name != script.KERNEL:
        raise InputError(f"{path} is a snapshot of {snapshot.name!r}, not of {script.KERNEL}")
    try:
        sizes = script.sizes(**snapshot.arguments)
    except TypeError:
        raise InputError(f"{path} is from another launch site of {script.KERNEL}") from None
    for symbol, size in sizes.items():
        recorded = snapshot.arguments.get(symbol, size)
        print(f"{symbol} = {size}" + ("" if recorded == size else f" (the launch had {recorded})"))
    return snapshot


def _faults(script: SimpleNamespace, snapshot: Snapshot) -> list[object]:
    """What is wrong with the launch. The kernel gets copies, and the reference only reads."""

    def arguments(*, copy: bool = True) -> dict[str, Any]:
        placed = snapshot.arguments_on(script.DEVICE, copy=copy)
        return {**placed, **script.sizes(**placed)}

    cap, given = cap_from_environment(script.DEVICE), arguments(copy=False)
    watch = LaunchWatch(scatters=script.SCATTERS)
    watch.start()
    if not snapshot.actual:  # it is from before its launch, which may corrupt memory
        overruns = launcher.find_overruns(lambda own: script.launch(**own), given, given, cap)
        if found := next(iter(overruns), watch.race):
            return [found]
    tolerances = Tolerances.parse(script.TOLERANCE) if script.TOLERANCE else None
    kind = Judge if registry.is_empty() else registry.HandwrittenJudge
    judge = kind(script.reference, tolerances, max_bytes=cap, literals=script.LITERALS)
    inputs = script.inputs(**given)
    del given  # on a GPU, it holds a copy of each output
    actual = script.launch(**arguments())
    verdict = judge(inputs, actual)
    if verdict.passed and not all(map(takes_nan, actual)):
        del actual
        verdict = judge(inputs, script.launch(**arguments(), filler=0))
    if verdict.undecided or not (verdict.passed or verdict.mismatches):
        raise InputError(verdict.undecided)
    faults = [f"{wrong.describe()}\n  {wrong.accuracy()}" for wrong in verdict.mismatches]
    return [*faults, watch.race] if watch.race else [*faults]

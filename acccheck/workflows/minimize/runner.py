"""Compiles and judges candidates in a worker process, and runs finished scripts in a fresh one.

Both ends of the talk are here: the command holds a `CandidateRunner`, and the worker process runs
this module, with a `_CompiledCandidate` for each request.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...base import formats
from ...base.devices import cap_from_environment
from ...base.log import one_line
from ...base.worker import Worker, WorkerDied, serve
from ...dumps.graph_dump import GraphSpec
from ...inductor.frontend import uncompiled
from ...kernel_check.patterns import describe_mismatch
from ...report.records import REPORT_FILE, FailureKind
from ...report.results import Report
from ...tolerance import Tolerances
from ...verdict import Judge, Verdict, metrics
from ...verdict.metrics import chunks, finite_abs, flipped_zeros, greatest_error, widest
from . import script
from .evaluation import InvalidCandidate, defined, unrolled
from .script import Aspect, Candidate, FailingCandidate, Observation, TritonSetup, WrongOutput

# Seconds. A small function compiles in a few; a wrong loop may never end.
_PATIENCE = 600
# What is tried must really be compiled, and the tries are of no use to later programs.
_NO_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
# A script's tolerance is as loose as its bug allows, so that no rounding trips it once the bug is
# fixed; but no looser than these, some 100,000 eps of float32 and 6 of bfloat16.
_LOOSEST, _LOOSEST_NARROW = 1e-2, 5e-2
# Nothing larger is widened to float64 in one piece.
_MAX_WHOLE = 2**22


class CandidateRunner(contextlib.ExitStack):
    """Compiles and judges candidates in child processes, which a wrong kernel may crash.

    As a context manager, it ends its worker on the way out. `tolerance` is the user's, if the
    failing run had a fixed one. A candidate that cannot be compiled, run or judged raises
    `InvalidCandidate`, so that it is never taken for one that agrees with eager.
    """

    def __init__(self, tolerance: str = "") -> None:
        super().__init__()
        self._tolerance = tolerance
        self._state: object = None  # what the worker's process has done, and cannot undo

    def run(self, candidate: Candidate, aspects: Collection[Aspect]) -> list[FailingCandidate]:
        """Returns each way in which the candidate is wrong, among these aspects."""
        if Aspect.STRAY in aspects:  # it may corrupt the heap, so each try has its own process
            trial = candidate.failing(Observation(Aspect.STRAY, "out"), WrongOutput())
            return [trial] if self.run_script(trial) else []
        observations = candidate.observations(aspects)
        found = formats.from_data(list[tuple[int, WrongOutput]], self._try(candidate, observations))
        return [candidate.failing(observations[index], wrong) for index, wrong in found]

    def ablation(self, failing: FailingCandidate) -> Sequence[Sequence[str]]:
        """A row for plain eager and for each backend: its name, and its two greatest errors."""
        with contextlib.suppress(InvalidCandidate):
            return self._try(failing, [failing.seen], ablate=True)
        return []

    def run_script(self, failing: FailingCandidate, setting: str = "") -> str:
        """Runs `repro.py` in a fresh process. Returns how the bug showed, or "" if it exits 0.

        Unless the script asks for our interpreter, acccheck stays out of that process.
        """
        autoload = str(int(failing.setup is TritonSetup.CORRECTED))
        with tempfile.TemporaryDirectory(prefix="acccheck_minimize_") as name:
            command = [sys.executable, str(write_script(failing, Path(name), setting))]
            env = _environment(TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, ACCCHECK_DIR=name)
            try:
                done = subprocess.run(command, env=env, capture_output=True, timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                raise InvalidCandidate(f"did not end in {_PATIENCE} s") from None
            stderr, status = done.stderr.decode(errors="replace"), done.returncode
            if not status:
                return ""
            if failing.seen.aspect is Aspect.STRAY:
                shown = _stray_access(Path(name), failing.spec, status)
            else:
                shown = _failed_comparison(stderr) if status == 1 else ""
        if not shown:
            last = stderr.strip().rpartition("\n")[2][:200]
            raise InvalidCandidate(f"ends in another way, with status {status} ({last})")
        return shown

    def _try(
        self, candidate: Candidate, observations: list[Observation], *, ablate: bool = False
    ) -> list[Any]:
        spec = candidate.spec
        with tempfile.TemporaryDirectory(prefix="acccheck_minimize_") as name:
            torch.save([block.data for block in candidate.blocks], path := f"{name}/blocks.pth")
            request = {
                "text": ["\n".join(spec.imports), candidate.for_trial(), spec.device],
                "blocks": path,
                "tolerance": self._tolerance,
                "is_opaque": spec.launches_triton,
                "max_bytes": cap_from_environment(spec.device),
                "observations": [(seen.aspect.value, seen.expression) for seen in observations],
                "ablate": ablate,
            }
            reply = self._ask(request, spec)
        if isinstance(reply, list):
            return reply
        if spec.device != "cpu":  # a failed assert on the device spoils every later launch
            self.close()
            self._state = None
        raise InvalidCandidate(f"cannot be compiled and compared ({reply})")

    def _ask(self, request: dict[str, Any], spec: GraphSpec) -> Any:
        if self._state != (spec.interpreted, spec.imports):
            self.close()
            interpreter = {"ACCCHECK_INTERPRET": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
            environment = _environment(**interpreter if spec.interpreted else {})
            worker = Worker([sys.executable, "-m", __name__], environment, Path(os.devnull))
            self._worker, self._state = self.enter_context(worker), (spec.interpreted, spec.imports)
        try:
            return self._worker.ask(request, _PATIENCE)
        except WorkerDied as how:
            return str(how)


def write_script(failing: FailingCandidate, folder: Path, setting: str = "") -> Path:
    """Writes `repro.py`, with the data that it cannot make by itself, and returns its path."""
    if saved := [block.data for block in failing.blocks if not block.text]:
        with formats.atomic(folder / script.INPUTS) as file:
            torch.save(saved, file)
    formats.write_text(folder / script.REPRO, failing.repro(setting))
    return folder / script.REPRO


def _failed_comparison(stderr: str) -> str:
    """What `assert_close` said, if that is how the script ended."""
    trace, found, message = stderr.rpartition("\nAssertionError: ")
    return message.strip() if found and "assert_close" in "".join(trace.splitlines()[-3:]) else ""


def _stray_access(folder: Path, spec: GraphSpec, status: int) -> str:
    """What the script's own report says of a stray access or a race, or else of how it died."""
    # A race in a kernel of the user's is there in eager too, where nothing watches for it.
    races = [] if spec.launches_triton or spec.imports else [FailureKind.RACE]
    for path in folder.glob(f"*/{REPORT_FILE}"):
        for failure in Report.load(path).failures:
            if failure.kind in (FailureKind.STRAY_ACCESS, *races):
                return failure.message.partition("\n")[0]
    return f"the process was killed by signal {-status}" if status < 0 else ""


def _environment(**own: str) -> dict[str, str]:
    foreign = ("ACCCHECK", "INDUCTOR_ASCEND", "TRITON_INTERPRET")
    kept = {k: v for k, v in os.environ.items() if not any(word in k for word in foreign)}
    return {"TORCHINDUCTOR_COMPILE_THREADS": "1", **kept, **_NO_CACHES, **own}


# The rest runs in the worker process.


def answer(request: dict[str, Any]) -> list[Any] | str:
    """What was found, or else an error. Any error is the candidate's, which is then of no use."""
    try:
        compiled = _CompiledCandidate(request)
        if request["ablate"]:
            return compiled.ablation()
        found = sorted(compiled.wrong_outputs().items())
        return [(index, dataclasses.asdict(wrong)) for index, wrong in found if wrong]
    except Exception as error:
        return one_line(error)


@functools.lru_cache(maxsize=1)
def _defined(imports: str, source: str, device: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function for the verdict to record, and the globals of the source.

    The last source is kept, compiled, for tries on other values.
    """
    with uncompiled():  # a script of the user's may compile its model as it is imported
        defined(imports, device)
    torch.compiler.reset()
    return unrolled(source, device)["fn"], defined(source, device)


class _CompiledCandidate:
    """The worker's view of a candidate: its functions, its inputs and what to observe."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._blocks = torch.load(request["blocks"], weights_only=True, mmap=True)
        self._unrolled, self._scope = _defined(*request["text"])
        self._actual = self._observe(self._scope["compiled"], *self._blocks)
        self._expected = self._observe(self._scope["fn"], *self._blocks)

    def wrong_outputs(self) -> dict[int, WrongOutput | None]:
        """How the observations differ from eager's, by their indices."""
        found, unequal = {}, []
        for index, (aspect, _) in enumerate(self._request["observations"]):
            actual, expected = self._actual[index], self._expected[index]
            if Aspect(aspect) is not Aspect.VALUES:
                found[index] = _exactly(Aspect(aspect), actual, expected)
            elif actual.dtype != expected.dtype or not torch.equal(actual, expected):
                unequal.append(index)
        return found | self._judged(unequal) if unequal else found

    def ablation(self) -> list[list[str]]:
        """For the one observation under each backend: how far it is from eager and from float64."""
        precise, seen = self._in_float64(), {"": self._expected}
        for backend in ("eager", "aot_eager"):
            compiled = torch.compile(self._scope["fn"], backend=backend)
            seen[backend] = self._observe(compiled, *self._blocks)
        return [
            [name, _distance(value, *self._expected), _distance(value, *precise) if precise else ""]
            for name, (value,) in (seen | {"inductor": self._actual}).items()
        ]

    def _judged(self, chosen: list[int]) -> dict[int, WrongOutput | None]:
        """Gives these observations to the checker's own verdict."""
        request, is_opaque = self._request, self._request["is_opaque"]

        def reference(*blocks: Tensor) -> list[Tensor]:
            seen = self._expected if is_opaque else self._observe(self._unrolled, *blocks)
            return [seen[index] for index in chosen]

        limits = request["tolerance"]
        # The verdict cannot follow rounding through a Triton launch. Only a gross error counts.
        if is_opaque and not limits:
            scale = max(map(_mean_size, reference()))
            limits = f"rtol={_LOOSEST_NARROW},atol={_LOOSEST_NARROW * scale}"
        fixed = Tolerances.parse(limits) if limits else None
        judge = Judge(reference, fixed, max_bytes=request["max_bytes"])
        verdict = judge(self._blocks, [self._actual[index] for index in chosen])
        if verdict.undecided:
            raise RuntimeError(verdict.undecided)
        small = all(tensor.numel() <= _MAX_WHOLE for tensor in (*self._blocks, *self._expected))
        precise = self._in_float64() if verdict.mismatches and small and not fixed else ()
        found = {}
        for at, mismatch in enumerate(verdict.mismatches):
            index = chosen[mismatch.output]
            actual, expected = self._actual[index], self._expected[index]
            if not (precise and _equal_within(verdict.masks[at], actual, precise[index])):
                found[index] = _assessed(verdict, at, actual, expected, is_opaque)
        return found

    def _observe(self, function: Callable[..., Any], *blocks: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            variables = self._scope["run"](function, *blocks)
        seen = (eval(text, {}, variables) for _, text in self._request["observations"])
        return [torch.as_tensor(0 if value is None else value).detach() for value in seen]

    def _in_float64(self) -> Sequence[Tensor]:
        with contextlib.suppress(RuntimeError, TypeError):
            wide = (data.double() if data.is_floating_point() else data for data in self._blocks)
            return self._observe(self._unrolled, *wide)
        return ()


def _distance(value: Tensor, other: Tensor) -> str:
    if value.shape != other.shape:
        return f"has the shape {list(value.shape)}"
    gap = greatest_error(value, other)
    signs = value.is_floating_point() and value.dtype == other.dtype
    if not gap and signs and flipped_zeros(value, other) is not None:
        return "0, but zeros have other signs"
    return f"{gap:.3g}"


def _exactly(aspect: Aspect, actual: Tensor, expected: Tensor) -> WrongOutput | None:
    if not aspect.is_of_values:
        words = f"the script's test is {bool(actual)} when compiled, and {bool(expected)} in eager"
        return WrongOutput(words) if actual != expected else None
    if actual.shape != expected.shape or not expected.is_floating_point():
        return None
    if aspect is Aspect.FINITE:
        is_new = bool((expected.isfinite() & ~actual.isfinite()).any())
        return WrongOutput("a NaN or an infinity where eager is finite") if is_new else None
    flipped = any(flipped_zeros(*pair) is not None for pair in chunks(actual, expected))
    return WrongOutput("zeros have another sign than in eager") if flipped else None


def _equal_within(mask: Tensor | None, actual: Tensor, precise: Tensor) -> bool:
    """Whether the compiled function is merely more precise than eager, which is no bug.

    A backward kernel is wrong to miss the maximum that its forward saved. Cut off from that
    forward, it is one comparison of numbers that round differently, which no fix would change.
    """
    if mask is None or not (mask.shape == actual.shape == precise.shape):
        return False
    got, wanted = widest(actual)[mask], widest(precise.to(actual.dtype))[mask]
    return bool(torch.isclose(got, wanted, 0, 0, equal_nan=True).all())


def _assessed(
    verdict: Verdict, at: int, actual: Tensor, expected: Tensor, is_opaque: bool
) -> WrongOutput | None:
    """Finds a tolerance at which the script shows one of the verdict's mismatches.

    A difference counts only if `torch.testing.assert_close` can see it too, since that is all that
    `repro.py` has. If it cannot, the result is None.
    """
    mismatch, mask = verdict.mismatches[at], verdict.masks[at]
    rtol, atol, clean, message = 0.0, 0.0, True, ""
    if mismatch.samples:  # or else the shape or the dtype is wrong
        if metrics.is_inexact(expected):
            rtol, atol = _tolerance(actual, expected)
        # Without a mask, as for a very large output, only the count tells of excused elements.
        masks = [] if mask is None else [mask.any(-1) if mask.dim() > actual.dim() else mask]
        beyond, has_excused = 0, False
        for got, wanted, *wrong in chunks(actual, expected, *masks):
            far = ~torch.isclose(widest(got), widest(wanted), rtol, atol, equal_nan=True)
            beyond += int(far.count_nonzero())
            has_excused |= bool(wrong and (far & ~wrong[0] & widest(got).isfinite()).any())
        if rtol and not beyond:
            return None
        limit = atol + rtol * abs(mismatch.samples[0].expected)
        rounds_too = has_excused if masks else beyond > mismatch.mismatched
        # Through a Triton launch, nothing is known of which elements only round.
        clean = is_opaque or not (rounds_too or (rtol and limit < mismatch.atol < math.inf))
    # On a large output `assert_close` takes many times its memory, and is left to the script.
    if actual.numel() <= _MAX_WHOLE:
        limits: dict[str, Any] = {"rtol": rtol, "atol": atol, "equal_nan": True} if rtol else {}
        try:
            torch.testing.assert_close(actual, expected, **limits)
            return None
        except AssertionError as error:
            message = str(error)
    summary = describe_mismatch(verdict, at, actual)
    position = mismatch.samples[0].position if mismatch.samples else ()
    return WrongOutput(summary, rtol, atol, tuple(actual.shape), position, message, clean)


def _tolerance(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The loosest `rtol` and `atol` that the worst element still exceeds twofold, up to a cap."""
    loosest = _LOOSEST if expected.element_size() >= 4 else _LOOSEST_NARROW
    scale = _mean_size(expected) or min(1.0, greatest_error(actual, expected))
    pairs = chunks(actual, expected)
    errors = (metrics.abs_difference(got, due) / (finite_abs(due) + scale) for got, due in pairs)
    rtol = _rounded_down(min(loosest, max(float(part.max()) for part in errors) / 2))
    return rtol, _rounded_down(rtol * scale)


def _mean_size(tensor: Tensor) -> float:
    """The mean magnitude of the finite elements."""
    total = sum(float(finite_abs(part).sum()) for (part,) in chunks(tensor))
    return total and total / sum(int(widest(part).isfinite().sum()) for (part,) in chunks(tensor))


def _rounded_down(number: float) -> float:
    digits, _, exponent = f"{number:.6e}".partition("e")
    return float(f"{digits[0]}e{exponent}") if exponent else 0.0


if __name__ == "__main__":
    serve(answer)

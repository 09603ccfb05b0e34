"""Finds the first call at which two runs of a program part.

Blame is local, as it is for kernels: a call is judged only if it began with the very same values in
both runs. So rounding that has once come in raises no alarm, however far it grows.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .digests import Digest, describe, distance, is_same

Event = dict[str, Any]

# Relative differences that pass for rounding, in a call with 16-bit values and in one without.
_ROUNDING = {True: 0.05, False: 1e-4}
# A gradient is wrong if it is off by this much, and by the second share of the largest gradient.
# One that is zero but for rounding, as that of a key's bias, may be off by all of itself.
_GRADIENT, _OF_LARGEST = 0.02, 1e-3
_SLIGHT = 1e-30  # a drift that is too small to measure


@dataclass(frozen=True)
class Parting:
    process: str
    call: Event  # as eager has it, if eager made it
    differences: list[str]

    def __str__(self) -> str:
        where = "" if self.process == "MainProcess" else f" in {self.process}"
        return f"call {self.call['call']} ({self.call['function']}){where}"


@dataclass
class Outcome:
    """Of comparing a run with eager's."""

    parting: Parting | None = None
    compared: dict[str, int] = field(default_factory=dict)  # calls, by function
    left_out: dict[str, tuple[int, str]] = field(default_factory=dict)  # likewise, with a reason


def compare(eager: Path, other: Path, *, values: bool = True) -> Outcome:
    """Takes two runs' folders. Without `values`, a result's numbers are left to the other checks.

    That is for AOTAutograd, whose decompositions round otherwise than eager.
    """
    outcome, partings = Outcome(), []
    for name in sorted({file.name for folder in (eager, other) for file in folder.iterdir()}):
        stream = _Stream(name.removesuffix(".jsonl"), outcome, values)
        partings.append(stream.compare(_steps(eager / name), _steps(other / name)))
    outcome.parting = min(filter(None, partings), key=lambda p: p.call["call"], default=None)
    return outcome


def _steps(file: Path) -> Iterator[tuple[Event, dict[tuple[int, str], Digest]]]:
    """Each call, with the gradients that arrived before the next: by their call and their path."""
    call, gradients = None, dict[tuple[int, str], Digest]()
    with contextlib.suppress(FileNotFoundError), file.open(encoding="utf-8") as lines:
        for event in (json.loads(line) for line in lines if line.endswith("\n")):
            if "gradients" in event:
                for path, digest in event["gradients"].items():
                    gradients.setdefault((event["of"], path), digest)
                continue
            if call:
                yield call, gradients
            call, gradients = event, {}
    if call:
        yield call, gradients


class _Stream:
    """The calls of one thread, in order."""

    def __init__(self, process: str, outcome: Outcome, values: bool) -> None:
        self._process, self._outcome, self._values = process, outcome, values
        self._drift = 0.0  # the greatest difference so far that was put down to rounding
        self._gradients_drifted = False
        self._has_halves = False
        self._calls: dict[int, Event] = {}

    def compare(self, eager: Iterator[Any], other: Iterator[Any]) -> Parting | None:
        ended: Any = (None, {})
        for (wanted, expected), (got, gradients) in itertools.zip_longest(
            eager, other, fillvalue=ended
        ):
            call = {k: (wanted or got)[k] for k in ("call", "function", "source", "caller")}
            self._calls[call["call"]] = call
            if differences := self._of_call(wanted, got):
                return Parting(self._process, call, differences)
            if parting := self._of_gradients(expected, gradients):
                return parting
        return None

    def _of_call(self, wanted: Event | None, got: Event | None) -> list[str]:
        if not (wanted and got and wanted["function"] == got["function"]):
            if self._drift:
                return self._leave_out(wanted or got, "rounding had changed the program's course")
            names = [call["function"] if call else "nothing" for call in (got, wanted)]
            return [f"the program calls {names[0]} here, and {names[1]} in eager"]
        if unseen := wanted.get("unseen") or got.get("unseen"):
            return self._leave_out(wanted, unseen, for_good=True)
        tensors = (d for part in ("before", "after") for d in wanted[part].values())
        self._has_halves |= any(isinstance(d, dict) and d["unit"] > 1e-4 for d in tensors)
        entry = _unequal(got["before"], wanted["before"])
        # A path or an id that differs from run to run does no harm as long as no number does.
        numeric = [path for path in entry if isinstance(wanted["before"].get(path), dict)]
        if entry and (self._drift or numeric):
            far = (
                []
                if self._drift
                else self._beyond_rounding(numeric, got["before"], wanted["before"])
            )
            if far:
                return [f"on entry, {text}" for text in far]
            return self._leave_out(wanted, "rounding had changed its inputs")
        if "error" in wanted or "error" in got:
            return self._of_errors(wanted, got)
        after = [{**call["before"], **call["after"]} for call in (got, wanted)]
        changed = [path for path in _unequal(*after) if path not in entry]
        # The compiler may use other generators, and AOTAutograd may draw in another way.
        is_random = any(wanted["draws"]) if not self._values else wanted["draws"][1]
        far = self._beyond_rounding(changed, *after)
        has_far_numbers = any(self._is_far(after[0].get(p), after[1].get(p)) for p in changed)
        if has_far_numbers and (is_random or not self._values):
            return self._leave_out(wanted, "it draws or rounds otherwise", for_good=True)
        if wanted["draws"] != got["draws"]:
            self._drift = self._drift or _SLIGHT
        self._outcome.compared[_name(wanted)] = self._outcome.compared.get(_name(wanted), 0) + 1
        return far

    def _of_errors(self, wanted: Event, got: Event) -> list[str]:
        if got.get("is_compilers") and not wanted.get("error"):
            return self._leave_out(wanted, f"it does not compile: {got['error']}", for_good=True)
        if "error" in wanted and "error" in got:
            is_alike = wanted["error"].partition(":")[0] == got["error"].partition(":")[0]
            if is_alike:
                self._outcome.compared.setdefault(_name(wanted), 1)
                return []
            return self._leave_out(wanted, "it raises another type of error", for_good=True)
        if "error" in got:
            return [f"it raises {got['error']}, and returns in eager"]
        return [f"it returns, and eager raises {wanted['error']}"]

    def _beyond_rounding(self, paths: list[str], got: Event, wanted: Event) -> list[str]:
        """Describes those that are. The others count as drift."""
        gaps = {path: distance(got.get(path), wanted.get(path)) for path in paths}
        near = {
            p: g for p, g in gaps.items() if g is not None and not self._is_far(got[p], wanted[p])
        }
        self._drift = max([self._drift, *(gap or _SLIGHT for gap in near.values())])
        # Where floats have rounded otherwise, an index or a mask may follow them.
        far = [
            p
            for p in paths
            if p not in near and not (near and _is_whole(got.get(p), wanted.get(p)))
        ]
        return [f"{path} {describe(got.get(path), wanted.get(path))}" for path in far]

    def _is_far(self, got: Digest, wanted: Digest) -> bool:
        gap = distance(got, wanted)
        return gap is not None and (_is_whole(got, wanted) or gap > _ROUNDING[self._has_halves])

    def _of_gradients(
        self, expected: Mapping[Any, Digest], got: Mapping[Any, Digest]
    ) -> Parting | None:
        """A gradient depends on all the calls before it, so they must all have been near."""
        unequal = _unequal(got, expected)
        limit = 0.0 if self._has_halves else _ROUNDING[False]
        if not unequal or self._gradients_drifted or self._drift > limit:
            self._gradients_drifted |= bool(unequal)
            self._drift = self._drift or _SLIGHT * bool(unequal)
            return None
        norms = (d["norm"] for d in (*got.values(), *expected.values()) if isinstance(d, dict))
        least, wrong = _OF_LARGEST * max(norms, default=0.0), []
        for key in unequal:
            own, eagers = got.get(key), expected.get(key)
            size = max((d["norm"] for d in (own, eagers) if isinstance(d, dict)), default=0.0)
            gap = distance(own, eagers)
            gap = 1.0 if gap is None else gap
            if gap > (5 if self._has_halves else 1) * _GRADIENT and gap * size > least:
                wrong.append(key)
        if wrong:
            texts = [f"{key[1]} {describe(got.get(key), expected.get(key))}" for key in wrong]
            return Parting(self._process, self._calls[wrong[0][0]], texts)
        self._gradients_drifted, self._drift = True, self._drift or _SLIGHT
        return None

    def _leave_out(self, call: Any, why: str, *, for_good: bool = False) -> list[str]:
        """`for_good` is for a call after which the two runs may differ by anything."""
        count, first = self._outcome.left_out.get(_name(call), (0, why))
        self._outcome.left_out[_name(call)] = count + 1, first
        self._drift = 1.0 if for_good else self._drift or _SLIGHT
        return []


def _name(call: Event) -> str:
    return f"{call['function']} ({call['source']})" if call["source"] else call["function"]


def _unequal(got: Mapping[Any, Digest], wanted: Mapping[Any, Digest]) -> list[Any]:
    return [k for k in dict.fromkeys([*wanted, *got]) if not is_same(got.get(k), wanted.get(k))]


def _is_whole(got: Digest, wanted: Digest) -> bool:
    return all(isinstance(own, dict) and not own["unit"] for own in (got, wanted))

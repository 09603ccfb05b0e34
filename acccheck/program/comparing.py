"""Compares a run of a program with its eager run, call by call.

Blame is local, as it is for kernels. A difference is the compiler's only if the call began as
eager's did, and if neither rounding nor a random draw nor the clock can account for it. A
difference that is not the compiler's is never taken for agreement: its call is left out.
"""

from __future__ import annotations

import collections
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .digests import (
    ALIASING,
    GRADIENT,
    TANGENT,
    Digest,
    describe,
    distance,
    is_same,
    is_tensor,
    is_zeros,
    size,
)
from .recording import BACKWARD, Event
from .runs import DYNAMO, EAGER, REAL

# Relative differences. Up to the first, numbers are the same but for rounding. From the second
# they are far apart, and nothing less is judged in 16 bits or in the real run, whose kernels and
# graphs have their own checks. From the third they have little in common.
_NEAR, _FAR, _UNRELATED = 1e-4, 0.05, 0.5
# Rounding explains a difference of up to this many times what the jitter made of the same value.
_MARGIN = 4
_EXCEPTION = "the exception"
_LAST_NAME = re.compile(r"\.<?([^\W\d]\w*)>?[^.]*$")

_ROUNDING = "its numbers are far from eager's, but rounding alone may do that"
_CHOICE = "it differs from eager, but rounding or a random draw may have tipped one of its choices"
_DRAWS = "it draws random numbers, perhaps not in eager's order"
_INPUTS = "it began with other values than in eager"
_JUDGED = "the whole-graph check passed that very call"
_UNMEASURED = "it differs from eager, and the jittered run did not get to it"


@dataclass(frozen=True)
class Divergence:
    """The call at which a run first differs from eager."""

    process: str
    call: Event
    differences: list[str]
    doubt: str | None = None  # why the compiler cannot be blamed, if it cannot

    def __str__(self) -> str:
        where = f" in {self.process}" if self.process else ""
        return f"call {self.call['call']} ({self.call['function']}){where}"


@dataclass
class Outcome:
    """What comparing one run with eager's came to. A call is known by its thread and number."""

    divergence: Divergence | None = None
    calls: dict[tuple[Any, int], str] = field(default_factory=dict)  # with its function
    left_out: dict[tuple[Any, int], str] = field(default_factory=dict)  # with the reason
    # Calls that agree in all but numbers that come from the compiler's own random stream.
    redrawn: set[tuple[Any, int]] = field(default_factory=set)
    is_near: bool = True  # nothing at all differed by more than rounding does at once


def compare(eager: Path, other: Path, kind: str, jittered: Path | None = None) -> Outcome:
    """Takes the folders of the runs. `kind` is that of the other run."""
    outcome, found = Outcome(), []
    files = [_threads(folder) if folder else {} for folder in (eager, other, jittered)]
    for thread in sorted(files[0] | files[1]):
        stream = _Stream(thread, kind, outcome)
        found.append(stream.compare(*(_events(run.get(thread)) for run in files)))
    outcome.divergence = min(
        filter(None, found), key=lambda own: (bool(own.doubt), own.call["call"]), default=None
    )
    outcome.is_near &= not (outcome.divergence or outcome.left_out)
    return outcome


def count_calls(folder: Path) -> int:
    events = itertools.chain.from_iterable(map(_events, _threads(folder).values()))
    return sum(event["function"] != BACKWARD for event in events)


def _threads(folder: Path) -> dict[tuple[str, str, str, int], Path]:
    """Python numbers threads as they start, and a compiler starts some. So only order counts."""
    found, counts = {}, collections.Counter[tuple[str, str, str]]()
    for file in sorted(folder.glob("*.jsonl"), key=lambda own: (len(own.name), own.name)):
        process, claim, thread = file.stem.split("@", 2)
        key = process, claim, re.sub(r"-\d+", "", thread)
        found[(*key, counts[key])] = file
        counts[key] += 1
    return found


def _events(file: Path | None) -> Iterator[Event]:
    if file:
        with file.open(encoding="utf-8") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))


class _Differences:
    """The paths at which two sets of digests differ, sorted by what rounding can account for."""

    def __init__(
        self,
        paths: Iterable[str],
        got: Mapping[str, Digest],
        wanted: Mapping[str, Digest],
        jittered: Mapping[str, Digest] | None,
        near: float,
        rounds: bool = True,
    ) -> None:
        """Without `rounds`, the jitter excuses only a value that it shows to be undefined."""
        self._got, self._wanted = got, wanted
        self.gaps: dict[str, float] = {}  # infinite for what is no number
        self.loose: list[str] = []  # beyond `near`, but the jitter moves them as far
        self.wrong: list[str] = []
        for path in paths:
            own, eagers = got.get(path), wanted.get(path)
            if is_same(own, eagers):
                continue
            gap = self.gaps[path] = _gap(own, eagers)
            if gap > near:
                moved = jittered.get(path) if jittered else eagers
                is_undefined = distance(moved, eagers) == math.inf
                is_loose = gap <= _MARGIN * _gap(moved, eagers) if rounds else is_undefined
                (self.loose if is_loose else self.wrong).append(path)

    def far(self, paths: Iterable[str], among: Iterable[str]) -> list[str]:
        """Those that are far apart, but for pure noise, such as the gradient of a key's bias."""
        largest = max((size(self._wanted.get(path)) for path in among), default=0.0)

        def error(path: str) -> float:
            gap, both = self.gaps[path], (self._got.get(path), self._wanted.get(path))
            return gap if math.isinf(gap) else min(gap, gap * max(map(size, both)) / (largest or 1))

        return [path for path in paths if error(path) > _FAR]

    def is_numbers(self, path: str) -> bool:
        """Whether only the numbers differ."""
        return distance(self._got.get(path), self._wanted.get(path)) is not None

    def is_filled_in(self, path: str) -> bool:
        """Whether it is a gradient of zeros where eager has None, which no rounding makes."""
        is_absent = path.startswith(GRADIENT) and self._wanted.get(path) is None
        return is_absent and is_zeros(self._got.get(path))

    def texts(self, paths: Iterable[str], prefix: str = "") -> list[str]:
        texts = []
        for path in paths:
            own, eagers = self._got.get(path), self._wanted.get(path)
            absent = "its own" if path.startswith(ALIASING) else "None"
            if path.startswith((ALIASING, GRADIENT, TANGENT)):
                own, eagers = (absent if value is None else value for value in (own, eagers))
            if path == _EXCEPTION:
                own, eagers = (f"raises {error}" if error else "returns" for error in (own, eagers))
                texts.append(f"it {own}, and eager {eagers}")
            else:
                texts.append(f"{prefix}{path} {describe(own, eagers)}")
        return texts


def _gap(got: Digest, wanted: Digest) -> float:
    """Whole numbers are equal or far apart."""
    gap = distance(got, wanted)
    return math.inf if gap is None or (gap and is_tensor(got) and got["is_whole"]) else gap


class _Stream:
    """Compares the calls and backward passes of one thread, in order."""

    def __init__(self, thread: tuple[str, str, str, int], kind: str, outcome: Outcome) -> None:
        self._thread, self._kind, self._outcome = thread, kind, outcome
        names = (name for name in thread[::2] if name not in ("MainProcess", "MainThread"))
        self._process = ", ".join(names)
        # An eager run, and Dynamo's graphs, run the very ops that eager does.
        self._is_exact = kind in (EAGER, DYNAMO)
        self._calls: dict[int, Event] = {}
        self._is_coarse = False  # something has been rounded to 16 bits
        # Numbers may have come to differ for a known reason, perhaps in another process.
        self._has_drifted = not self._is_exact
        self._began_apart = False  # some call has begun with other values than eager's
        self._has_redrawn = False  # the reason was a random stream of the compiler's own
        # Why the forward calls may have differed, which holds for their backward pass too.
        self._inherited: set[str] = set()

    def compare(self, *runs: Iterator[Event]) -> Divergence | None:
        steps, was_backward = itertools.zip_longest(*runs), False
        for wanted, got, jittered in steps:
            if not (wanted or got):
                break
            if not (wanted and got and wanted["function"] == got["function"]):
                return self._part_ways(wanted, got, steps)
            self._note(got)
            if was_backward and wanted["function"] != BACKWARD:
                self._inherited.clear()
            was_backward = wanted["function"] == BACKWARD
            if not (jittered and jittered["function"] == wanted["function"]):
                jittered = None
            if unseen := wanted.get("unseen") or got.get("unseen"):
                self._leave_out(got, unseen)
                self._inherited.add(unseen)
            elif divergence := self._judge(wanted, got, jittered):
                return divergence
        return None

    def _note(self, event: Event) -> None:
        if event["function"] != BACKWARD:
            place = ("call", "function", "source", "caller", "backend")
            call = self._calls[event["call"]] = {key: event[key] for key in place}
            name = f"{call['function']} ({call['source']})" if call["source"] else call["function"]
            self._outcome.calls[self._thread, event["call"]] = name

    def _leave_out(self, event: Event, why: str) -> None:
        self._outcome.left_out.setdefault((self._thread, event["call"]), why)
        self._has_drifted = True

    def _part_ways(self, wanted: Any, got: Any, rest: Iterator[Any]) -> Divergence | None:
        """Nothing more can be compared. A compiler that takes its time is enough to cause that."""
        is_explained = self._has_drifted or not (wanted and got)
        why = "the program took another course than in eager"
        if not (wanted and got):
            why = f"the eager run made {'more' if wanted else 'fewer'} calls"
        # The real run's calls are the ones to account for. Any other must make all of eager's.
        at = int(self._kind == REAL)
        unmatched = [step[at] for step in itertools.chain([(wanted, got)], rest) if step[at]]
        for event in unmatched or [wanted or got]:
            self._note(event)
            self._leave_out(event, why)
        if is_explained:
            return None
        text = f"the program calls {got['function']} here, and {wanted['function']} in eager"
        call = self._calls[unmatched[0]["call"]]
        return Divergence(self._process, call, [text], "the program may go by the clock")

    def _judge(self, wanted: Event, got: Event, jittered: Event | None) -> Divergence | None:
        if wanted["function"] == BACKWARD and (error := got.get("error") or wanted.get("error")):
            self._leave_out(got, f"its backward raised {error[0]}")
            return None
        values = (*wanted["before"].values(), *wanted["after"].values())
        self._is_coarse |= any(is_tensor(value) and value["is_half"] for value in values)
        self._is_coarse |= bool(jittered and jittered.get("is_coarse"))
        near = _FAR if self._is_coarse else _NEAR

        starts = got["before"], wanted["before"], jittered and jittered["before"]
        entry = _Differences(_read_paths(wanted, got), *starts, near)
        if wanted["function"] != BACKWARD:
            self._began_apart |= bool(entry.gaps)
        # The same ops on the same values round alike. A backward pass may use atomics.
        is_exact = self._is_exact and not entry.gaps and wanted["function"] != BACKWARD
        changed, ends = _changed_paths(wanted, got), (_after(got), _after(wanted), _after(jittered))
        found = _Differences(changed, *ends, _FAR if self._kind == REAL else near, not is_exact)
        self._outcome.is_near &= not (found.loose or found.wrong)

        # What differed already when the call began, and is not just earlier calls' rounding.
        python = [path for path in entry.gaps if not is_tensor(wanted["before"].get(path))]
        tensors = [p for p in (entry.wrong if self._has_drifted else entry.gaps) if p not in python]
        excuses = self._excuses_of(wanted, got, jittered, entry, found)
        if found.wrong and wanted.get("asks"):
            return self._doubt(got, found.texts(found.wrong), f"it asks {wanted['asks']}")
        if self._has_redrawn and (tensors or python):
            excuses |= {_DRAWS, *[_CHOICE] * bool(python)}
        elif found.wrong and (tensors or python):
            return self._doubt(got, entry.texts(tensors + python, "on entry, "), _INPUTS)
        elif entry.far(tensors, wanted["before"]) if self._has_drifted else tensors:
            return self._doubt(got, entry.texts(tensors, "on entry, "), _INPUTS)

        if blamed := self._blamed(found, excuses, 0.0 if is_exact else self._least(jittered)):
            texts = found.texts(blamed)
            if blamed[0] == _EXCEPTION:
                texts[0] += f": {(got.get('error') or wanted['error'])[1]}"
            number = (wanted.get("owners", {}) | got.get("owners", {})).get(blamed[0], got["call"])
            # That check knows each op's rounding, but not what a custom op keeps or gives back.
            is_judged = got["was_checked"] and jittered and not jittered.get("has_custom_ops")
            doubt = _JUDGED if is_judged and all(map(found.is_numbers, blamed)) else None
            return Divergence(self._process, self._calls[number], texts, doubt)
        if found.wrong or found.far(found.loose, changed):
            is_redrawn = _DRAWS in excuses and self._has_redrawn and not self._is_exact
            if is_redrawn and all(map(found.is_numbers, found.wrong)):
                self._outcome.redrawn.add((self._thread, got["call"]))
            else:
                self._leave_out(got, min(excuses, default=_ROUNDING))
        if _loses_draws(wanted, got):  # as Dynamo does by design for a lazy module's weights
            self._outcome.is_near = False
            if self._is_exact:
                self._leave_out(got, "it leaves torch's generator in another state than eager")
        self._has_drifted |= bool(found.gaps) or self._has_redrawn
        if found.gaps or self._kind == REAL:
            self._inherited |= excuses
        return None

    def _excuses_of(
        self,
        wanted: Event,
        got: Event,
        jittered: Event | None,
        entry: _Differences,
        found: _Differences,
    ) -> set[str]:
        """What may make this call differ from eager by more than the jitter shows."""
        excuses = set(self._inherited) if wanted["function"] == BACKWARD else set()
        (start, end), (own_start, own_end) = wanted["generators"], got["generators"]
        drawn = [name for name in start if start[name] != end[name]]
        is_shifted = any(start[name] != own_start[name] for name in drawn)
        # Dynamo draws for NumPy from torch's generator.
        draws = drawn or (jittered and jittered.get("draws"))
        if is_shifted or ("numpy" in drawn if self._is_exact else draws):
            excuses.add(_DRAWS)
            self._has_redrawn |= end != own_end or self._kind == REAL
        has_rounded = len(found.gaps) > len(found.wrong)
        if self._is_exact and not (entry.gaps or has_rounded):
            return excuses
        if jittered is None or "unseen" in jittered or "error" in jittered.keys() - wanted.keys():
            return {*excuses, _UNMEASURED}
        may_flip = self._is_coarse or _DRAWS in excuses or entry.gaps or self._is_exact
        if jittered.get("is_open") or (jittered.get("decides") and may_flip):
            excuses.add(_CHOICE)
        return excuses

    def _blamed(self, found: _Differences, excuses: set[str], least: float) -> list[str]:
        """Of the differences that rounding does not explain, those that nothing else does."""
        if excuses:
            links = (p for p in found.wrong if excuses == {_DRAWS} and p.startswith(ALIASING))
            return [*links, *filter(found.is_filled_in, found.wrong)]
        return [path for path in found.wrong if found.gaps[path] > least]

    def _least(self, jittered: Event | None) -> float:
        """The smallest difference to blame, where the jitter may fall short of rounding by chance.

        In 16 bits it is only a few times the rounding. And Adam soon sets all runs about equally
        far apart, after which it is chance in which of them a ReLU flips.
        """
        if self._began_apart and jittered and jittered.get("differentiates"):
            return _UNRELATED
        if self._is_coarse:
            return _UNRELATED if self._kind == REAL else 2 * _FAR
        return 0.0

    def _doubt(self, event: Event, texts: list[str], why: str) -> Divergence | None:
        """For a difference that cannot be blamed. It is to be expected once runs have drifted."""
        if not self._has_drifted:
            return Divergence(self._process, self._calls[event["call"]], texts, why)
        self._leave_out(event, why)
        self._inherited.add(why)
        return None


def _read_paths(wanted: Event, got: Event) -> list[str]:
    """Those that differ on entry, less Python values that the running code never names.

    Many objects hold the time or a temporary path, which no call's result depends on.
    """
    own, eagers, names = got["before"], wanted["before"], set(wanted.get("names", ()))

    def is_read(path: str) -> bool:
        last = _LAST_NAME.search(path)
        return not (names and last) or last[1] in names or is_tensor(eagers.get(path))

    return [p for p in eagers | own if not is_same(own.get(p), eagers.get(p)) and is_read(p)]


def _after(event: Event | None) -> dict[str, Digest]:
    if event is None:
        return {}
    return event["before"] | event["after"] | {_EXCEPTION: event.get("error", [None])[0]}


def _loses_draws(wanted: Event, got: Event) -> bool:
    """Whether the call leaves torch's generator in another state, though it found the same."""
    (start, end), (own_start, own_end) = wanted["generators"], got["generators"]
    is_alike = start["torch"] == own_start["torch"] and start["numpy"] == end["numpy"]
    return is_alike and end["torch"] != own_end["torch"]


def _changed_paths(wanted: Event, got: Event) -> list[str]:
    """Those that either call has changed, less those in which the compiler is free to differ."""
    if "error" in wanted or "error" in got:
        return [_EXCEPTION]
    paths = list(wanted["after"] | got["after"])
    pairs = ((own, wanted["before"].get(path)) for path, own in got["before"].items())
    # Whether `reshape` or `contiguous` copies goes by the strides, which Inductor may choose.
    if any(is_tensor(a) and is_tensor(b) and a["strides"] != b["strides"] for a, b in pairs):
        return [path for path in paths if not path.startswith(ALIASING)]
    # A dropout that is switched off returns its input in eager, and a copy when it is traced.
    if wanted.get("drops"):
        return [p for p in paths if not (p.startswith(ALIASING) and wanted["after"].get(p))]
    return paths

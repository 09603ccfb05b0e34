"""Compares a run of a program with its eager run, call by call.

Blame is local, as it is for kernels. A difference is the compiler's only if the call began as
eager's did, and if neither rounding nor a random draw nor the clock can account for it. A
difference that is not the compiler's is never taken for agreement: its call is left out.
"""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import RunKind, digests
from .digests import GRADIENT, MEMORY, TANGENT, Digest, StateKey, distance, is_same, is_tensor
from .recording import BACKWARD, CallRecord, read_records

# Relative differences. Up to the first, numbers are the same but for rounding. From the second
# they are far apart, and nothing less is judged in 16 bits or in the real run, whose kernels and
# graphs have their own checks. From the third they have little in common.
_NEAR, _FAR, _UNRELATED = 1e-4, 0.05, 0.5
# Rounding explains a difference of up to this many times what the jitter made of the same value.
_MARGIN = 4
_EXCEPTION = StateKey("the exception")
# What it means that there is no digest of such an aspect.
_ABSENT = {MEMORY: "its own", GRADIENT: "None", TANGENT: "None"}
_LAST_NAME = re.compile(r"\.<?([^\W\d]\w*)>?[^.]*$")

_ROUNDING = "its numbers are far from eager's, but rounding alone may do that"
_CHOICE = "it differs from eager, but rounding or a random draw may have tipped one of its choices"
_DRAWS = "it draws random numbers, perhaps not in eager's order"
_INPUTS = "it began with other values than in eager"
_JUDGED = "the whole-graph check passed that very call"
_UNMEASURED = "it differs from eager, and the jittered run did not get to it"

# A process's name, the tag that sets it apart, a thread's name, and its place among its namesakes.
_ThreadId = tuple[str, str, str, int]
_State = dict[StateKey, Digest]


@dataclass(frozen=True)
class CallDivergence:
    """The call at which a run first differs from eager, with a sentence for each difference."""

    process: str
    call: CallRecord
    differences: list[str]
    doubt: str | None = None  # why the compiler cannot be blamed, if it cannot
    is_backward: bool = False  # whether it shows in the call's backward pass

    def __str__(self) -> str:
        where = f" in {self.process}" if self.process else ""
        return f"call {self.call['call']} ({self.call['function']}){where}"


@dataclass
class RunComparison:
    """What comparing one run with eager's came to. A call is known by its thread and number."""

    divergence: CallDivergence | None = None
    calls: dict[tuple[_ThreadId, int], str] = field(default_factory=dict)  # with its function
    left_out: dict[tuple[_ThreadId, int], str] = field(default_factory=dict)  # with the reason
    # Calls that agree in all but numbers that come from the compiler's own random stream.
    redrawn: set[tuple[_ThreadId, int]] = field(default_factory=set)
    is_near: bool = True  # nothing at all differed by more than rounding does at once


def compare(eager: Path, other: Path, kind: RunKind, jittered: Path | None = None) -> RunComparison:
    """Compares the records of another run, which is of this `kind`, with the eager run's."""
    result, found = RunComparison(), []
    files = [_threads(folder) if folder else {} for folder in (eager, other, jittered)]
    for thread in sorted(files[0] | files[1]):
        stream = _ThreadComparison(thread, kind, result)
        found.append(stream.compare(*(read_records(run.get(thread)) for run in files)))
    ranked = sorted(filter(None, found), key=lambda own: (bool(own.doubt), own.call["call"]))
    result.divergence = ranked[0] if ranked else None
    result.is_near &= not (result.divergence or result.left_out)
    return result


def count_calls(folder: Path) -> int:
    records = itertools.chain.from_iterable(map(read_records, _threads(folder).values()))
    return sum(record["function"] != BACKWARD for record in records)


def _threads(folder: Path) -> dict[_ThreadId, Path]:
    """Finds the file of each thread, and names it alike in every run.

    Python numbers threads as they start, and a compiler starts some. So only their order counts.
    """
    found, counts = {}, collections.Counter[tuple[str, str, str]]()
    for file in sorted(folder.glob("*.jsonl"), key=lambda own: (len(own.name), own.name)):
        process, claim, thread = file.stem.split("@", 2)
        key = process, claim, re.sub(r"-\d+", "", thread)
        found[(*key, counts[key])] = file
        counts[key] += 1
    return found


class _Step(NamedTuple):
    """One call or backward pass, as each of three runs has recorded it."""

    got: CallRecord  # the run that is being judged
    wanted: CallRecord  # the eager run
    jittered: CallRecord  # empty if that run did not get here

    @property
    def is_backward(self) -> bool:
        return bool(self.wanted["function"] == BACKWARD)

    def read_keys(self) -> list[StateKey]:
        """The keys of the state on entry, less Python values that the running code never names.

        Many objects hold the time or a temporary path, which no call's result depends on.
        """
        eagers, names = self.wanted["before"], set(self.wanted.get("names", ()))

        def is_read(key: StateKey) -> bool:
            last = _LAST_NAME.search(key.path)
            return not (names and last) or last[1] in names or is_tensor(eagers.get(key))

        own = self.got["before"]
        return [k for k in eagers | own if not is_same(own.get(k), eagers.get(k)) and is_read(k)]

    def changed_keys(self) -> list[StateKey]:
        """The keys that either call has changed, less those where the compiler may differ."""
        got, wanted, _ = self
        if "error" in wanted or "error" in got:
            return [_EXCEPTION]
        keys = list(wanted["after"] | got["after"])
        pairs = ((own, wanted["before"].get(key)) for key, own in got["before"].items())
        # Whether `reshape` or `contiguous` copies depends on strides, which Inductor may choose.
        if any(is_tensor(a) and is_tensor(b) and a["strides"] != b["strides"] for a, b in pairs):
            return [key for key in keys if key.aspect != MEMORY]
        # A dropout that is switched off returns its input in eager, and a copy when it is traced.
        if wanted.get("drops"):
            return [key for key in keys if not (key.aspect == MEMORY and wanted["after"].get(key))]
        return keys

    def loses_draws(self) -> bool:
        """Whether the call leaves torch's generator in another state, though it found the same."""
        (start, end), (own_start, own_end) = self.wanted["generators"], self.got["generators"]
        is_alike = start["torch"] == own_start["torch"] and start["numpy"] == end["numpy"]
        return is_alike and end["torch"] != own_end["torch"]


def _state_after(record: CallRecord) -> _State:
    exception = {_EXCEPTION: record.get("error", [None])[0]}
    return record["before"] | record["after"] | exception if record else {}


class _Differences:
    """The keys at which a run's state differs from eager's, sorted by what rounding can explain.

    `states` are in the order of a `_Step`. If the two runs round alike (`is_exact`), the jitter
    excuses only a value that it shows to be undefined.
    """

    def __init__(
        self, keys: list[StateKey], states: list[_State], near: float, is_exact: bool = False
    ) -> None:
        self._got, self._wanted, jittered = states
        self.gaps: dict[StateKey, float] = {}  # infinite for what is no number
        self.loose: list[StateKey] = []  # beyond `near`, but the jitter moves them as far
        self.wrong: list[StateKey] = []
        for key in keys:
            own, eagers = self._got.get(key), self._wanted.get(key)
            if is_same(own, eagers):
                continue
            gap = self.gaps[key] = _gap(own, eagers)
            if gap > near:
                moved = jittered.get(key) if jittered else eagers
                is_undefined = distance(moved, eagers) == math.inf
                is_loose = is_undefined if is_exact else gap <= _MARGIN * _gap(moved, eagers)
                (self.loose if is_loose else self.wrong).append(key)

    def far(self, keys: Iterable[StateKey], among: Iterable[StateKey]) -> list[StateKey]:
        """The keys whose values are far apart, unless they are mere noise `among` the others.

        The gradient of the bias of attention's keys is such noise.
        """
        largest = max((digests.size(self._wanted.get(key)) for key in among), default=0.0)

        def error(key: StateKey) -> float:
            gap, both = self.gaps[key], (self._got.get(key), self._wanted.get(key))
            share = max(map(digests.size, both)) / (largest or 1)
            return gap if math.isinf(gap) else gap * min(share, 1)

        return [key for key in keys if error(key) > _FAR]

    def is_numbers(self, key: StateKey) -> bool:
        """Whether only the numbers differ."""
        return distance(self._got.get(key), self._wanted.get(key)) is not None

    def is_filled_in(self, key: StateKey) -> bool:
        """Whether it is a gradient of zeros where eager has None, which no rounding makes."""
        is_absent = key.aspect == GRADIENT and self._wanted.get(key) is None
        return is_absent and digests.is_zeros(self._got.get(key))

    def texts(self, keys: Iterable[StateKey], prefix: str = "") -> list[str]:
        return [prefix + _sentence(key, self._got.get(key), self._wanted.get(key)) for key in keys]


def _sentence(key: StateKey, *both: Digest) -> str:
    """Says how a run's digest differs from eager's."""
    if key == _EXCEPTION:
        own, eagers = (f"raises {error}" if error else "returns" for error in both)
        return f"it {own}, and eager {eagers}"
    shown = (_ABSENT.get(key.aspect) if digest is None else digest for digest in both)
    return f"{key} {digests.describe(*shown)}"


def _gap(got: Digest, wanted: Digest) -> float:
    """The relative distance. It is infinite for unequal integers, and for what is no number."""
    gap = distance(got, wanted)
    return math.inf if gap is None or (gap and is_tensor(got) and got["is_whole"]) else gap


class _ThreadComparison:
    """Compares the calls and backward passes of one thread, in order.

    What a call leaves behind feeds the next, so this keeps track of why the runs may differ by now.
    """

    def __init__(self, thread: _ThreadId, kind: RunKind, result: RunComparison) -> None:
        self._thread, self._comparison, self._is_real = thread, result, kind is RunKind.REAL
        names = (name for name in thread[::2] if name not in ("MainProcess", "MainThread"))
        self._process = ", ".join(names)
        # An eager run, and Dynamo's graphs, run the very ops that eager does.
        self._is_exact = kind in (RunKind.EAGER, RunKind.DYNAMO)
        self._calls: dict[int, CallRecord] = {}
        self._is_coarse = False  # something has been rounded to 16 bits
        # Numbers may have come to differ for a known reason, perhaps in another process.
        self._has_drifted = not self._is_exact
        self._began_apart = False  # some call has begun with other values than eager's
        self._has_redrawn = False  # the reason was a random stream of the compiler's own
        # Why the forward calls may have differed, which holds for their backward pass too.
        self._inherited: set[str] = set()

    def compare(self, *runs: Iterator[CallRecord]) -> CallDivergence | None:
        steps, was_backward = itertools.zip_longest(*runs), False
        for wanted, got, jittered in steps:
            if not (wanted or got):
                break
            if not (wanted and got and wanted["function"] == got["function"]):
                return self._end_early(wanted, got, steps)
            self._note(got)
            if was_backward and wanted["function"] != BACKWARD:
                self._inherited.clear()
            was_backward = wanted["function"] == BACKWARD
            is_in_step = jittered and jittered["function"] == wanted["function"]
            if unseen := wanted.get("unseen") or got.get("unseen"):
                self._leave_out(got, unseen)
                self._inherited.add(unseen)
            elif divergence := self._judge(_Step(got, wanted, jittered if is_in_step else {})):
                return divergence
        return None

    def _note(self, record: CallRecord) -> None:
        if record["function"] != BACKWARD:
            place = ("call", "function", "source", "caller", "backend")
            call = self._calls[record["call"]] = {key: record[key] for key in place}
            name = f"{call['function']} ({call['source']})" if call["source"] else call["function"]
            self._comparison.calls[self._thread, record["call"]] = name

    def _leave_out(self, record: CallRecord, why: str) -> None:
        self._comparison.left_out.setdefault((self._thread, record["call"]), why)
        self._has_drifted = True

    def _end_early(self, wanted: Any, got: Any, rest: Iterator[Any]) -> CallDivergence | None:
        """Handles runs that make different calls from here on, as a slow compilation can cause."""
        is_explained = self._has_drifted or not (wanted and got)
        why = "the program took another course than in eager"
        if not (wanted and got):
            why = f"the eager run made {'more' if wanted else 'fewer'} calls"
        # The real run's calls are the ones to account for. Any other must make all of eager's.
        at = int(self._is_real)
        unmatched = [step[at] for step in itertools.chain([(wanted, got)], rest) if step[at]]
        for record in unmatched or [wanted or got]:
            self._note(record)
            self._leave_out(record, why)
        if is_explained:
            return None
        text = f"the program calls {got['function']} here, and {wanted['function']} in eager"
        call = self._calls[unmatched[0]["call"]]
        return CallDivergence(self._process, call, [text], "the program may go by the clock")

    def _judge(self, step: _Step) -> CallDivergence | None:
        got, wanted, jittered = step
        if step.is_backward and (error := got.get("error") or wanted.get("error")):
            self._leave_out(got, f"its backward raised {error[0]}")
            return None
        values = (*wanted["before"].values(), *wanted["after"].values())
        self._is_coarse |= any(is_tensor(value) and value["is_half"] for value in values)
        self._is_coarse |= bool(jittered.get("is_coarse"))
        near = _FAR if self._is_coarse else _NEAR

        entry = _Differences(step.read_keys(), [own.get("before", {}) for own in step], near)
        self._began_apart |= bool(entry.gaps) and not step.is_backward
        # The same ops on the same values round alike. A backward pass may use atomics.
        is_exact = self._is_exact and not entry.gaps and not step.is_backward
        changed, ends = step.changed_keys(), [_state_after(record) for record in step]
        found = _Differences(changed, ends, _FAR if self._is_real else near, is_exact)
        self._comparison.is_near &= not (found.loose or found.wrong)

        # What differed already when the call began, and is not just earlier calls' rounding.
        python = [key for key in entry.gaps if not is_tensor(wanted["before"].get(key))]
        tensors = [k for k in (entry.wrong if self._has_drifted else entry.gaps) if k not in python]
        excuses = self._excuses(step, entry, found)
        if found.wrong and wanted.get("asks"):
            return self._doubt(got, found.texts(found.wrong), f"it asks {wanted['asks']}")
        if self._has_redrawn and (tensors or python):
            excuses |= {_DRAWS, _CHOICE} if python else {_DRAWS}
        elif found.wrong and (tensors or python):
            return self._doubt(got, entry.texts(tensors + python, "on entry, "), _INPUTS)
        elif entry.far(tensors, wanted["before"]) if self._has_drifted else tensors:
            return self._doubt(got, entry.texts(tensors, "on entry, "), _INPUTS)

        if blamed := self._blamed(found, excuses, 0.0 if is_exact else self._least(jittered)):
            texts = found.texts(blamed)
            if blamed[0] == _EXCEPTION:
                texts[0] += f": {(got.get('error') or wanted['error'])[1]}"
            call = self._calls[blamed[0].call or got["call"]]
            # That check knows each op's rounding, but not what a custom op keeps or gives back.
            is_judged = got["was_checked"] and jittered and not jittered.get("has_custom_ops")
            doubt = _JUDGED if is_judged and all(map(found.is_numbers, blamed)) else None
            return CallDivergence(self._process, call, texts, doubt, step.is_backward)
        if found.wrong or found.far(found.loose, changed):
            is_redrawn = _DRAWS in excuses and self._has_redrawn and not self._is_exact
            if is_redrawn and all(map(found.is_numbers, found.wrong)):
                self._comparison.redrawn.add((self._thread, got["call"]))
            else:
                self._leave_out(got, min(excuses, default=_ROUNDING))
        if step.loses_draws():  # as Dynamo does by design for a lazy module's weights
            self._comparison.is_near = False
            if self._is_exact:
                self._leave_out(got, "it leaves torch's generator in another state than eager")
        self._has_drifted |= bool(found.gaps) or self._has_redrawn
        if found.gaps or self._is_real:
            self._inherited |= excuses
        return None

    def _excuses(self, step: _Step, entry: _Differences, found: _Differences) -> set[str]:
        """What may make this call differ from eager by more than the jitter shows."""
        got, wanted, jittered = step
        excuses = set(self._inherited) if step.is_backward else set()
        (start, end), (own_start, own_end) = wanted["generators"], got["generators"]
        drawn = [name for name in start if start[name] != end[name]]
        is_shifted = any(start[name] != own_start[name] for name in drawn)
        # Dynamo draws for NumPy from torch's generator.
        if is_shifted or ("numpy" in drawn if self._is_exact else drawn or jittered.get("draws")):
            excuses.add(_DRAWS)
            self._has_redrawn |= end != own_end or self._is_real
        has_rounded = len(found.gaps) > len(found.wrong)
        if self._is_exact and not (entry.gaps or has_rounded):
            return excuses
        if not jittered or "unseen" in jittered or "error" in jittered.keys() - wanted.keys():
            return {*excuses, _UNMEASURED}
        may_flip = self._is_coarse or _DRAWS in excuses or entry.gaps or self._is_exact
        if jittered.get("is_open") or (jittered.get("decides") and may_flip):
            excuses.add(_CHOICE)
        return excuses

    def _blamed(self, found: _Differences, excuses: set[str], least: float) -> list[StateKey]:
        """Of the differences that rounding does not explain, those that nothing else does."""
        if excuses:
            links = (key for key in found.wrong if excuses == {_DRAWS} and key.aspect == MEMORY)
            return [*links, *filter(found.is_filled_in, found.wrong)]
        return [key for key in found.wrong if found.gaps[key] > least]

    def _least(self, jittered: CallRecord) -> float:
        """The smallest difference to blame, where the jitter may fall short of rounding by chance.

        In 16 bits it is only a few times the rounding. And Adam soon sets all runs about equally
        far apart, after which it is chance in which of them a ReLU flips.
        """
        if self._began_apart and jittered.get("differentiates"):
            return _UNRELATED
        if self._is_coarse:
            return _UNRELATED if self._is_real else 2 * _FAR
        return 0.0

    def _doubt(self, record: CallRecord, texts: list[str], why: str) -> CallDivergence | None:
        """Reports a difference that cannot be blamed, or leaves it out if the runs have drifted."""
        if not self._has_drifted:
            return CallDivergence(self._process, self._calls[record["call"]], texts, why)
        self._leave_out(record, why)
        self._inherited.add(why)
        return None

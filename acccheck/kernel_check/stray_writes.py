"""Finds a launch that goes where it should not in memory, although its own outputs may be right."""

from __future__ import annotations

import functools
import heapq
import weakref
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..base.copies import has_memory, raw_bytes, span, storage_key
from ..base.errors import OutOfBoundsError, ignoring
from ..base.guard import guard, swallowed
from ..base.isolation import plain_modes
from ..base.launch_watch import LaunchWatch, Race, is_served
from ..base.skips import Reason, SkipReason
from ..plan import LaunchStep
from ..plan.slicing import scatters
from ..replay.launcher import find_overruns
from . import failures
from .checking import KernelChecking
from .launch_loop import CheckedLaunch, SavedInputs
from .schedule import KernelCheck, LaunchSchedule, LaunchSite

# After a launch, this much is verified besides its own arguments: all the waiting values of a
# small graph, and in a large one those nearest to its outputs, where a stray store lands.
_NEIGHBOURS, _NEIGHBOUR_BYTES = 16, 2**24


class MemoryChecking(KernelChecking):
    """The kernel check of a call whose memory is watched as well, which costs more.

    A call that is given its `sizes` is watched in two ways. A kernel is rehearsed on copies
    between guard bands, which shows a write past a buffer before it can corrupt the heap. And the
    values that wait for a later launch are checksummed, which shows a write into one of them.

    Triton's interpreter sees every access, so it watches each real launch for races and for
    accesses outside its tensors.
    """

    def __init__(
        self,
        schedule: LaunchSchedule,
        chosen: Container[KernelCheck] | None,
        sizes: Hashable | None,
    ) -> None:
        super().__init__(schedule, chosen)
        self._sizes = sizes
        # The launches that the interpreter is to watch, each with the check that can dump it. A
        # user's kernel is among them even without a reference.
        self._interpreted: dict[LaunchSite, KernelCheck] = {}
        for check in schedule.checks if is_served.is_set() else ():
            if not check.skip_reason and (chosen is None or check in chosen):
                for site in check.sites:
                    if site.is_triton and not site.disabled_reason:
                        self._interpreted.setdefault(site, check)
        self.needs = self._running.union(self._interpreted.values())
        self._watch: LaunchWatch | None = None  # while an interpreted launch runs
        self._checksums = None if sizes is None else BufferChecksums()

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        super().before(site, arguments, saved)
        self._audit(lambda checksums: checksums.before(site.index, site.step, arguments))
        if self._sizes is not None and site.ending and site.ending not in self._skips:
            self.rehearse(site.ending, saved)
        if site in self._interpreted:
            written = {storage_key(t) for at in site.written if has_memory(t := arguments[at])}
            # Weakly: if the launch raises, a cycle through the watch would hold its tensors.
            on_stray = functools.partial(MemoryChecking._on_stray, weakref.proxy(self), site, saved)
            ops = self._interpreted[site].unit.slice.ops
            self._watch = LaunchWatch(written, scatters(ops), on_stray)
            self._watch.start()

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        race, self._watch = self._watch.stop() if self._watch else None, None
        # First, since a launch that wrote to its inputs has spoiled them.
        self._audit(lambda checksums: checksums.after(site.index))
        self._conclude(site.ending, results, saved, race)
        if race:
            self._fail_interpreted(site, saved, race)
        # Last, since a fallback may have replaced the results.
        self._audit(lambda checksums: checksums.record(site.index, site.step, results))
        self._count_until(site.index)

    def rehearse(self, check: KernelCheck, saved: SavedInputs) -> None:
        """A unit of several launches is left out: its last one needs what the others have made.

        So is a user's kernel, which may write through addresses that no copy would replace.
        """
        site, *others = check.sites
        if others or not (check.is_generated and check.judges) or self._sizes in check.guarded_at:
            return
        if site.kernel and site.kernel.user:
            return
        check.guarded_at.add(self._sizes)
        # A kernel that raises will do so in the real launch too, where the program sees it.
        with guard(f"launching {site.name} between guard bands"), ignoring(RuntimeError):
            launch = CheckedLaunch.ahead(check, self._invocations[site], saved)
            run = functools.partial(check.launch, filler=1)
            if found := find_overruns(run, launch.arguments, launch.written(), check.memory_cap):
                launch.arguments = check.complete(launch.arguments)  # now with the autotuned block
                self._fail(site)
                failures.misplaced_access(site, launch, found)

    def _on_stray(self, site: LaunchSite, saved: SavedInputs, error: OutOfBoundsError) -> None:
        with guard(f"reporting a stray access of {site.name}"), plain_modes():
            self._fail_interpreted(site, saved, error)
            if site in self._uncounted:  # the launch raises, and so never ends
                self._count(site)

    def _fail_interpreted(
        self, site: LaunchSite, saved: SavedInputs, found: Race | OutOfBoundsError
    ) -> None:
        if self._fail(site):
            launch = CheckedLaunch.ahead(self._interpreted[site], self._invocations[site], saved)
            failures.misplaced_access(site, launch, [found])

    def _audit(self, action: Callable[[BufferChecksums], Sequence[Clobbered] | None]) -> None:
        try:
            for clobbered in (self._checksums and action(self._checksums)) or ():
                self._blame(clobbered)
        except Exception as error:
            reason = swallowed("keeping checksums", error)
            self._checksums = None
            self._session.note(self._schedule.graph, f"has no checksums: {reason}")

    def _blame(self, clobbered: Clobbered) -> None:
        sites = self._schedule.sites
        suspects = [sites[index] for index in clobbered.suspects if sites[index].kernel]
        # Of several, a generated kernel is likelier than a library.
        suspects.sort(key=lambda site: site.is_generated)
        if not suspects or suspects[-1].disabled_reason == SkipReason(Reason.FILTERED):
            return
        if self._fail(suspects[-1]):
            maker = None if clobbered.maker is None else sites[clobbered.maker].name
            invocation = self._invocations[suspects[-1]]
            failures.clobbering(self._session, suspects, invocation, clobbered.content, maker)


class Clobbered(NamedTuple):
    """A value that changed while it waited."""

    content: str
    maker: int | None  # None for an input of the graph
    # The steps that ran since it was last seen intact.
    suspects: range


@dataclass(slots=True)
class _Checksum:
    content: str
    memory: torch.Tensor
    checksum: torch.Tensor
    maker: int | None
    intact_before: int  # the step
    last_read: int


class BufferChecksums:
    """Checksums of the values that wait in memory for a later launch.

    A kernel that is checked against what it read passes even if that had been overwritten. The
    checksums find the launch that overwrote it.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Checksum] = {}
        self._own: list[_Checksum] = []
        self._outputs: list[int] = []

    def before(self, index: int, step: LaunchStep, arguments: Sequence[Any]) -> list[Clobbered]:
        known = [self._entries[name] for _, name, _ in step.reads if name in self._entries]
        found = self._verify([entry for entry in known if entry.intact_before < index], index)
        for position, content, last_read in step.reads:
            if content not in self._entries:
                self._enter(content, arguments[position], None, index, last_read)
        updated = [t for i in step.updated if has_memory(t := arguments[i])]
        fresh = [t for i in step.fresh if has_memory(t := arguments[i])]
        # A mutation is meant to show through every alias. A fresh output is not meant to have any.
        mutated, filled = set(map(storage_key, updated)), set(map(storage_key, fresh))
        entries = self._entries.items()
        self._entries = {k: own for k, own in entries if storage_key(own.memory) not in mutated}
        read = {content for _, content, _ in step.reads}
        self._own = [
            entry
            for entry in self._entries.values()
            if entry.content in read or storage_key(entry.memory) in filled
        ]
        self._outputs = [tensor.data_ptr() for tensor in (*updated, *fresh)]
        return found

    def after(self, index: int) -> list[Clobbered]:
        found = self._verify([*self._own, *self._neighbours()], index + 1)
        self._own = []
        self._entries = {k: entry for k, entry in self._entries.items() if entry.last_read > index}
        return found

    def record(self, index: int, step: LaunchStep, results: Sequence[Any]) -> None:
        for position, content, last_read in step.makes:
            self._enter(content, results[position], index, index + 1, last_read)

    def _neighbours(self) -> list[_Checksum]:
        def distance(entry: _Checksum) -> int:
            return min(abs(entry.memory.data_ptr() - output) for output in self._outputs)

        own = {entry.content for entry in self._own}
        small = (
            entry
            for entry in self._entries.values()
            if entry.content not in own and len(entry.memory) <= _NEIGHBOUR_BYTES // _NEIGHBOURS
        )
        return heapq.nsmallest(_NEIGHBOURS, small, key=distance) if self._outputs else []

    def _enter(self, name: str, value: Any, maker: int | None, step: int, last: int) -> None:
        if has_memory(value) and value.numel():
            memory = raw_bytes(value, *span(value))
            self._entries[name] = _Checksum(name, memory, _checksum(memory), maker, step, last)

    def _verify(self, entries: Sequence[_Checksum], step: int) -> list[Clobbered]:
        """`step` is the next to run."""
        if not entries:
            return []
        sums = [own for entry in entries for own in (entry.checksum, _checksum(entry.memory))]
        device = next((own.device for own in sums if not own.is_cpu), "cpu")
        numbers = torch.stack([own.to(device) for own in sums]).tolist()
        found = []
        for entry, then, now in zip(entries, numbers[::2], numbers[1::2], strict=True):
            if now != then:
                suspects = range(entry.intact_before, step)
                found.append(Clobbered(entry.content, entry.maker, suspects))
                entry.checksum = _checksum(entry.memory)
            entry.intact_before = step
        return found


def _checksum(memory: torch.Tensor) -> torch.Tensor:
    """A wrapping sum of the widest words that fit: one pass, and no temporary."""
    for word in (torch.int64, torch.int32, torch.int16):
        if len(memory) % word.itemsize == 0 and memory.storage_offset() % word.itemsize == 0:
            return memory.view(word).sum(dtype=word)
    return memory.sum(dtype=torch.uint8)

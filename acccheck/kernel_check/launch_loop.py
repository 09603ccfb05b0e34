"""One call of a wrapper: who is told of each launch, and the values that are saved for them.

`CheckedLaunch` gathers those values for one check, and can launch its kernels again on copies.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import torch

from ..base.comparing import has_nan, has_same_bits, plain
from ..base.copies import (
    address,
    by_storage,
    bytes_to_copy,
    copy_of,
    copy_values,
    like_a_kernel,
    overlap,
    poison,
    takes_nan,
)
from ..base.guard import swallowed
from ..base.isolation import modes_are_plain, plain_modes
from ..base.launch_watch import Race
from ..base.skips import SkipReason
from ..plan import Variable, code
from ..snapshot import MARGIN, Snapshot
from ..verdict import Verdict
from .schedule import Arguments, KernelCheck, LaunchSite


class Listener:
    """Hears of each launch of one call. It runs with modes off, and inside the guard.

    For each check in `needs`, the loop saves the values that its launches take. They can be had
    from `saved` until every listener has heard that the check's last launch has ended.
    """

    needs: Set[KernelCheck] = frozenset()
    ignores: Set[int] = frozenset()  # the steps that it need not hear of
    judges = False  # whether it compares the outputs of those checks, which are then poisoned
    turn = 1  # the kernel check's is 0, and a listener with a lower one is told ahead of it

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        """The launch is about to run, and its arguments are as the wrapper has left them."""

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        """The launch has been made. An earlier listener may have applied a fallback."""

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        """One of its methods raised at this launch, or values could not be saved for it."""


class LaunchLoop:
    """The hooks that a wrapper calls around each launch of one call.

    Checking kernels, tracing a crash and logging values for the whole-graph check are listeners.
    The loop does what they all need: it turns the user's modes off, saves a launch's inputs before
    anything overwrites them, and turns a fault of ours into a skip. So neither hook raises.

    Only the wrapper's frame refers to the loop, and nothing in it forms a cycle. So every tensor
    that it holds is freed as the graph returns.
    """

    def __init__(self, sites: Sequence[LaunchSite], listeners: Sequence[Listener]) -> None:
        self._sites, self._listeners = sites, sorted(listeners, key=lambda own: own.turn)
        self._needs = set().union(*(listener.needs for listener in listeners))
        self._judged = next((own.needs for own in listeners if own.judges), frozenset())
        self._saved = SavedInputs()
        self._ignored = reduce(operator.and_, [listener.ignores for listener in listeners])
        self._are_modes_plain = modes_are_plain()

    def before(self, index: int, *arguments: Any) -> None:
        if index in self._ignored:
            return
        if not self._are_modes_plain:
            return self._with_plain_modes(LaunchLoop.before, index, arguments)
        site, saved = self._sites[index], self._saved
        try:  # not `guard`, whose cost would show at every launch
            for check, variable in site.before:
                if check in self._needs:
                    saved.keep(check, variable, arguments[variable.position])
            for check in site.checks:
                if not check.is_placed:
                    check.place(arguments)
            if saved.waiting:
                saved.protect([arguments[at] for at in site.written], site.name)
        except Exception as error:
            self._lose_saved(site, error)
        for listener in self._listeners:
            try:
                listener.before(site, arguments, saved)
            except Exception as error:
                listener.give_up(site, swallowed(f"preparing {site.name}", error))
        if site.step.fresh and not self._judged.isdisjoint(site.checks):
            try:  # to fill the fresh outputs, so that a missing store shows
                saved.filler = next(site.fillers)
                with like_a_kernel():
                    for position in site.step.fresh:
                        poison(arguments[position], saved.filler)
            except Exception as error:
                self._lose_saved(site, error)

    def after(self, index: int, *results: Any) -> None:
        if index in self._ignored:
            return
        if not self._are_modes_plain:
            return self._with_plain_modes(LaunchLoop.after, index, results)
        site, saved = self._sites[index], self._saved
        try:
            for check, variable in site.after:
                if check in self._needs:
                    saved.keep(check, variable, results[variable.position])
        except Exception as error:
            self._lose_saved(site, error)
        for listener in self._listeners:
            try:
                listener.after(site, results, saved)
            except Exception as error:
                listener.give_up(site, swallowed(f"checking {site.name}", error))
        saved.waiting.pop(site.ending, None)

    def _with_plain_modes(self, hook: Callable[..., None], index: int, values: Any) -> None:
        self._are_modes_plain = True
        try:
            with plain_modes():
                hook(self, index, *values)
        finally:
            self._are_modes_plain = False

    def _lose_saved(self, site: LaunchSite, error: Exception) -> None:
        """The launch will go ahead, and may overwrite any of the values that have been saved."""
        reason = swallowed(f"saving the inputs of {site.name}", error)
        self._needs -= {check for check in self._needs if site.index in check.span}
        self._saved.waiting.clear()
        for listener in self._listeners:
            listener.give_up(site, reason)


@dataclass(slots=True)
class SavedInput:
    """A variable of the wrapper that a check will need: the tensor itself, or else a copy."""

    variable: Variable
    value: Any
    storage: int | None  # None once it is a copy, or if it has no memory to lose
    overwriter: str = ""


class SavedInputs:
    """The values that unfinished checks will need, copied only when a launch is about to hit them.

    Aliasing is judged by address, as views and the user's inputs may alias in any way.
    """

    def __init__(self) -> None:
        self.filler = 0  # what the latest launch's integer outputs were poisoned with
        self.waiting: dict[object, list[SavedInput]] = {}  # by the check that needs them

    def __getitem__(self, owner: object) -> list[SavedInput]:
        return self.waiting.get(owner, [])

    def keep(self, owner: object, variable: Variable, value: Any) -> None:
        self.waiting.setdefault(owner, []).append(SavedInput(variable, value, address(value)))

    def protect(self, written: Iterable[Any], writer: str) -> None:
        """Copies the values that a write to these tensors would change."""
        items = [item for kept in self.waiting.values() for item in kept]
        exposed = {item.storage for item in items if not item.variable.fresh}
        for tensor in written:
            if (storage := address(tensor)) in exposed and storage is not None:
                group = [item for item in items if item.storage == storage]
                if any(_is_hit(item, tensor) for item in group):
                    _copy(group, tensor, writer)


def _is_hit(item: SavedInput, written: torch.Tensor) -> bool:
    variable, value = item.variable, item.value
    if variable.fresh:
        return False
    return value is written or variable.whole_storage or overlap(value, written)


def _copy(group: list[SavedInput], written: torch.Tensor, writer: str) -> None:
    """All at once, so that the copies alias as the originals do."""
    margin = None if any(item.variable.whole_storage for item in group) else 0
    values = [item.value for item in group]
    alone = len(values) == 1 and margin == 0
    copies = [copy_of(values[0])] if alone else copy_values(values, margin=margin)
    for item, copy in zip(group, copies, strict=True):
        item.overwriter = writer if _is_hit(item, written) else ""
        item.value, item.storage = copy, None


@dataclass(slots=True)
class CheckedLaunch:
    """The evidence of one run of a check: the values that its launches took, and what they gave.

    It refers to the job's own tensors and copies none, so it is of use only until the next launch.
    """

    check: KernelCheck
    invocation: int
    kept: Sequence[SavedInput]
    arguments: Arguments  # as before the launch, but for what the fresh outputs hold
    inputs: Sequence[Any] = ()  # of the reference
    actual: Sequence[torch.Tensor] = ()
    results: Arguments = field(default_factory=dict)  # the wrapper's buffers that hold `actual`
    filler: int = 1  # what its integer outputs were poisoned with
    race: Race | None = None  # that the interpreter saw in its last launch

    @classmethod
    def ahead(cls, check: KernelCheck, invocation: int, saved: SavedInputs) -> CheckedLaunch:
        """For a launch that has yet to run. Zeros stand for what only later launches take."""
        arguments = {item.variable.name: item.value for item in saved[check]}
        names = {**code.namespace(check.unit.device), **arguments}
        for symbol, recipe in check.unit.recipes:
            with contextlib.suppress(NameError):
                names.setdefault(symbol, eval(recipe, names))
        for variable in check.unit.variables:
            if variable.name not in arguments:
                arguments[variable.name] = _stand_in(variable, names)
        return cls(check, invocation, saved[check], check.complete(arguments))

    def snapshot(self, verdict: Verdict | None = None) -> Snapshot:
        return Snapshot(
            self.check.blamed_site.name,
            self.invocation,
            self.arguments,
            whole_storage=self._margin is None,
            fresh=frozenset(item.variable.name for item in self.kept if item.variable.fresh),
        ).with_results(self.actual, verdict)

    def bytes_to_copy(self, names: Iterable[str]) -> int:
        return bytes_to_copy([self.arguments[name] for name in names], self._margin)

    def repeats(self) -> bool:
        """Whether a second launch on copies of the same inputs gives the same bits."""
        return all(map(has_same_bits, self.actual, self._again(list(self.arguments), self.filler)))

    def with_other_filler(self) -> CheckedLaunch | None:
        """A second launch, if it shows a missing store that the first one's poison may have hidden.

        An integer's poison may be the right value. Any poison is lost if the launch began with
        autotuning, whose trials write to the real outputs. Where the memory cap has no room for a
        second launch, the next real one has a sound poison.
        """
        fresh = [item.value for item in self.kept if item.variable.fresh]
        if all(map(takes_nan, fresh)) and not (fresh and self.check.was_autotuned):
            return None
        # The other half is for the verdict on that launch.
        room, filler = self.check.memory_cap // 2, 1 - self.filler
        names = [*self.arguments] if self.bytes_to_copy(self.arguments) <= room else self.written()
        if self.bytes_to_copy(names) > room:
            return None
        again = self._again(names, filler)
        if all(map(_is_stored_alike, self.actual, again)):
            return None
        return replace(self, actual=again, filler=filler)

    def written(self) -> list[str]:
        """The arguments that the launch may write, with those that share their storages."""
        site, *others = self.check.sites
        read_only = {
            variable.name
            for variable in self.check.unit.variables
            if not (others or variable.after)
            and variable.step == site.index
            and variable.position not in site.written
        }
        groups = by_storage(self.arguments)
        return [name for group in groups if not read_only.issuperset(group) for name in group]

    @property
    def _margin(self) -> int | None:
        return None if any(item.variable.whole_storage for item in self.kept) else MARGIN

    def _again(self, names: Sequence[str], filler: int) -> Sequence[torch.Tensor]:
        """The outputs of a second launch, which is given copies of these arguments."""
        copies = copy_values([self.arguments[name] for name in names], margin=self._margin)
        return self.check.launch(self.arguments | dict(zip(names, copies, strict=True)), filler)


def _stand_in(variable: Variable, names: dict[str, Any]) -> Any:
    if not variable.dtype:
        return names[variable.name]
    size, stride = ([eval(n, names) for n in shape] for shape in (variable.size, variable.stride))
    dtype = getattr(torch, variable.dtype.removeprefix("torch."))
    return torch.empty_strided(size, stride, dtype=dtype, device=names["DEVICE"]).zero_()


def _is_stored_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Atomic additions need not repeat, so of floats only the places of the NaNs are compared."""
    if takes_nan(first):
        return not has_nan([second]) or torch.equal(plain(first).isnan(), plain(second).isnan())
    return has_same_bits(first, second)

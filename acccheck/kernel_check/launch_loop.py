"""One call of a wrapper: what is saved at each launch, and who is told of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..base.copies import copy_of, copy_values, has_memory, overlap, storage_key
from ..base.guard import swallowed
from ..base.isolation import like_a_kernel, modes_are_plain, plain_modes
from ..base.poison import poison
from ..base.skips import SkipReason
from ..plan import Variable
from .check import KernelCheck, LaunchSite

_NO_MODES = contextlib.nullcontext()


class LaunchHooks(Protocol):
    """What a wrapper calls round each launch. Neither raises: a fault of ours becomes a skip."""

    def before(self, index: int, *arguments: Any) -> None: ...

    def after(self, index: int, *results: Any) -> None: ...


class Listener:
    """Hears of each launch of one call. It runs with modes off, and inside the guard.

    For each check in `needs`, the loop saves the values that its launches take. They can be had
    from `saved` until every listener has heard that the check's last launch has ended.
    """

    needs: Set[KernelCheck] = frozenset()
    judges = False  # whether it compares the outputs of those checks, which are then poisoned
    turn = 1  # the kernel check's is 0, and a listener with a lower one is told ahead of it

    def before(self, site: LaunchSite, arguments: Sequence[Any], saved: SavedInputs) -> None:
        """The launch is about to run, and its arguments are as the wrapper has left them."""

    def after(self, site: LaunchSite, results: Sequence[Any], saved: SavedInputs) -> None:
        """The launch has been made. An earlier listener may have applied a fallback."""

    def give_up(self, site: LaunchSite, reason: SkipReason) -> None:
        """One of its methods raised at this launch, or values could not be saved for it."""


class LaunchLoop:
    """The hooks that a wrapper calls round each launch of one call.

    Checking kernels, tracing a crash and logging values for the whole-graph check are listeners.
    The loop does what they all need: it turns the user's modes off, saves a launch's inputs before
    anything overwrites them, and turns a fault of ours into a skip.

    Only the wrapper's frame refers to the loop, and nothing in it forms a cycle. So every tensor
    that it holds is freed as the graph returns.
    """

    def __init__(self, sites: Sequence[LaunchSite], listeners: Sequence[Listener]) -> None:
        self._sites, self._listeners = sites, sorted(listeners, key=lambda own: own.turn)
        self._needs = {check for listener in listeners for check in listener.needs}
        self._judged = {c for listener in listeners if listener.judges for c in listener.needs}
        self._saved = SavedInputs()
        self._are_modes_plain = modes_are_plain()

    def before(self, index: int, *arguments: Any) -> None:
        site, saved = self._sites[index], self._saved
        with _NO_MODES if self._are_modes_plain else plain_modes():
            try:
                for check in site.checks:
                    if not check.is_placed:
                        check.place(arguments)
                self._keep(site.before, arguments)
                saved.protect([arguments[at] for at in site.written], site.name)
            except Exception as error:
                self._lose_saved(site, error)
            for listener in self._listeners:
                try:  # not `guard`, whose cost would show at every launch
                    listener.before(site, arguments, saved)
                except Exception as error:
                    listener.give_up(site, swallowed(f"preparing {site.name}", error))
            if site.step.fresh and not self._judged.isdisjoint(site.checks):
                try:
                    saved.filler = _poison(site, arguments)
                except Exception as error:
                    self._lose_saved(site, error)

    def after(self, index: int, *results: Any) -> None:
        site, saved = self._sites[index], self._saved
        with _NO_MODES if self._are_modes_plain else plain_modes():
            try:
                self._keep(site.after, results)
            except Exception as error:
                self._lose_saved(site, error)
            for listener in self._listeners:
                try:
                    listener.after(site, results, saved)
                except Exception as error:
                    listener.give_up(site, swallowed(f"checking {site.name}", error))
        saved.release(site.ending)

    def _keep(self, taken: Sequence[tuple[KernelCheck, Variable]], values: Sequence[Any]) -> None:
        for check, variable in taken:
            if check in self._needs:
                self._saved.keep(check, variable, values[variable.position])

    def _lose_saved(self, site: LaunchSite, error: Exception) -> None:
        """The launch will go ahead, and may overwrite any of the values that have been saved."""
        reason = swallowed(f"saving the inputs of {site.name}", error)
        self._needs -= {check for check in self._needs if site.index in check.span}
        self._saved.clear()
        for listener in self._listeners:
            listener.give_up(site, reason)


def _poison(site: LaunchSite, arguments: Sequence[Any]) -> int:
    """Fills a launch's fresh outputs, so that a missing store shows. Returns the filler."""
    filler = next(site.fillers)
    with like_a_kernel():
        for position in site.step.fresh:
            poison(arguments[position], filler)
    return filler


@dataclass(slots=True)
class SavedInput:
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
        self._by_owner: dict[object, list[SavedInput]] = {}

    def __getitem__(self, owner: object) -> list[SavedInput]:
        return self._by_owner.get(owner, [])

    def keep(self, owner: object, variable: Variable, value: Any) -> None:
        storage = storage_key(value) if has_memory(value) else None
        self._by_owner.setdefault(owner, []).append(SavedInput(variable, value, storage))

    def release(self, owner: object) -> None:
        self._by_owner.pop(owner, None)

    def clear(self) -> None:
        self._by_owner.clear()

    def protect(self, written: Iterable[Any], writer: str) -> None:
        """Copies the values that a write to these tensors would change."""
        if not self._by_owner:
            return
        by_storage: dict[int | None, list[SavedInput]] = {}
        for kept in self._by_owner.values():
            for item in kept:
                by_storage.setdefault(item.storage, []).append(item)
        for tensor in filter(has_memory, written):
            key = storage_key(tensor)
            for item in by_storage.get(key, ()):
                if _is_hit(item, tensor):
                    _copy(by_storage.pop(key), tensor, writer)
                    break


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

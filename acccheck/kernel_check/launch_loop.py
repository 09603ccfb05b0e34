"""One call of a wrapper: what is saved at each launch, and who is told of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..base.copies import address, copy_of, copy_values, like_a_kernel, overlap, poison
from ..base.guard import swallowed
from ..base.isolation import modes_are_plain, plain_modes
from ..base.skips import SkipReason
from ..plan import Variable
from .schedule import KernelCheck, LaunchSite


class LaunchHooks(Protocol):
    """What a wrapper calls around each launch. Neither raises: a fault of ours becomes a skip."""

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
    """The hooks that a wrapper calls around each launch of one call.

    Checking kernels, tracing a crash and logging values for the whole-graph check are listeners.
    The loop does what they all need: it turns the user's modes off, saves a launch's inputs before
    anything overwrites them, and turns a fault of ours into a skip.

    Only the wrapper's frame refers to the loop, and nothing in it forms a cycle. So every tensor
    that it holds is freed as the graph returns.
    """

    def __init__(self, sites: Sequence[LaunchSite], listeners: Sequence[Listener]) -> None:
        self._sites, self._listeners = sites, sorted(listeners, key=lambda own: own.turn)
        self._needs = set().union(*(listener.needs for listener in listeners))
        self._judged = next((own.needs for own in listeners if own.judges), frozenset())
        self._saved = SavedInputs()
        self._are_modes_plain = modes_are_plain()

    def before(self, index: int, *arguments: Any) -> None:
        if not self._are_modes_plain:
            return self._with_plain_modes(self.before, index, arguments)
        site, saved = self._sites[index], self._saved
        try:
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
            try:  # not `guard`, whose cost would show at every launch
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
        if not self._are_modes_plain:
            return self._with_plain_modes(self.after, index, results)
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
                hook(index, *values)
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

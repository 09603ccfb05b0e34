"""The memory of one launch: where its programs may go, and where two of them have met."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from triton.runtime import interpreter as stock

from ..base.errors import OutOfBoundsError
from ..base.launch_watch import Access, LaunchWatch, Race

Index = tuple[int, int, int]


class Storage(NamedTuple):
    name: str  # of an argument that lies in it
    pointer: int  # that argument
    start: int
    end: int
    is_watched: bool  # for races


class _History:
    """For each element of a storage, the accesses to it so far. They are numbered from 1."""

    def __init__(self, elements: int) -> None:
        self.first_load, self.last_store = np.zeros((2, elements), np.int32)
        self.is_changed = np.zeros(elements, bool)


class LaunchMemory:
    """Sees each load and store of a launch before it is made.

    The interpreter works on raw addresses, so one outside the arguments' storages would corrupt the
    process. It raises `OutOfBoundsError` instead.

    Programs run in one order here, and in any order on a GPU. So under a `watch` it also notes
    which program loaded and stored each element. Two programs that meet on an element race if a
    plain store changes it. Atomics take no part. Nor is an access judged once its program has made
    an atomic that is not relaxed, since that is how programs wait for each other.
    """

    def __init__(self, storages: Sequence[Storage], watch: LaunchWatch | None) -> None:
        self._storages, self._watch = storages, watch
        self._watched = {own.start: own for own in reversed(storages) if own.is_watched}.values()
        self._histories: dict[tuple[int, int], _History] = {}
        self._programs: dict[Index, int] = {}
        self._accesses: dict[tuple[str, Index, Any, int], int] = {}
        self._program_of = np.zeros(64, np.int32)  # by the number of an access
        self._synchronized: set[Index] = set()
        self._lock = threading.Lock()  # the programs of a cooperative launch run side by side

    def load(self, program: Index, pointer: Any, mask: Any) -> None:
        addresses = self.require_inside("load", program, pointer, mask)
        if self._watched and addresses.size:
            self._note(program, addresses, _width(pointer), None)

    def store(self, program: Index, pointer: Any, mask: Any, value: Any) -> None:
        addresses = self.require_inside("store", program, pointer, mask)
        if self._watched and addresses.size:
            new = np.broadcast_to(value.data, pointer.data.shape)[_lanes(pointer, mask)]
            new = new.view(f"u{new.itemsize}")
            old = stock._interpreter.load(addresses, np.ones(new.size, bool), new, new.dtype)
            self._note(program, addresses, new.itemsize, old != new)

    def synchronize(self, program: Index) -> None:
        self._synchronized.add(program)

    def require_inside(self, kind: str, program: Index, pointer: Any, mask: Any) -> np.ndarray:
        """Returns the addresses of the lanes that the mask leaves on."""
        addresses = pointer.data[_lanes(pointer, mask)]
        if not addresses.size:
            return addresses
        low, high = int(addresses.min()), int(addresses.max())
        if not any(own.start <= low and high < own.end for own in self._storages):
            outside = addresses[~self.is_inside(addresses)]  # pointers may be chosen lane by lane
            if outside.size:
                raise self._stray(kind, program, int(outside.max()), int(np.median(pointer.data)))
        return addresses

    def is_inside(self, addresses: np.ndarray) -> Any:
        return np.any(
            [(own.start <= addresses) & (addresses < own.end) for own in self._storages], 0
        )

    def _stray(self, kind: str, program: Index, address: int, typical: int) -> OutOfBoundsError:
        nearest = min(self._storages, key=lambda own: max(own.start - typical, typical - own.end))
        where = (
            f"{address - nearest.end:,} bytes past the end"
            if address >= nearest.end
            else f"{nearest.start - address:,} bytes before the start"
        )
        code, line = _kernel_line()
        error = OutOfBoundsError(
            f"a {kind} in program {program} of {code.co_name} lies {where} of {nearest.name}, "
            f"at {_place(code, line)}"
        )
        error.file = code.co_filename
        return error

    def _note(self, program: Index, addresses: np.ndarray, width: int, changes: Any) -> None:
        """`changes` is None for a load. For a store, it has the lanes that change their element."""
        assert self._watch is not None
        low, high = int(addresses.min()), int(addresses.max())
        for storage in self._watched:
            if high < storage.start or storage.end <= low or self._watch.race:
                continue
            lanes: Any = slice(None)
            if low < storage.start or storage.end <= high:
                lanes = (storage.start <= addresses) & (addresses < storage.end)
            elements = (addresses[lanes].view(np.int64) - storage.start) // width
            with self._lock:
                self._meet(
                    program, storage, width, elements, None if changes is None else changes[lanes]
                )

    def _meet(
        self, program: Index, storage: Storage, width: int, elements: np.ndarray, changes: Any
    ) -> None:
        assert self._watch is not None
        # Accesses of different widths are kept apart, so that two halves of a word never meet.
        if (history := self._histories.get((storage.start, width))) is None:
            size = (storage.end - storage.start) // width + 1
            history = self._histories[storage.start, width] = _History(size)
        access = self._number("load" if changes is None else "store", program)
        loads, stores = history.first_load[elements], history.last_store[elements]
        if changes is None:
            rivals = [stores * history.is_changed[elements]]
            history.first_load[elements[loads == 0]] = access
        else:
            rivals = (
                [loads * changes] if self._watch.scatters else [loads * changes, stores * changes]
            )
            history.last_store[elements] = access
            history.is_changed[elements[changes]] = True
        for earlier in () if program in self._synchronized else filter(np.any, rivals):
            met = np.flatnonzero(
                (earlier != 0) & (self._program_of[earlier] != self._program_of[access])
            )
            if met.size and not self._watch.race:
                first, second = self._access(earlier[met[0]]), self._access(access)
                element = int(elements[met[0]]) - (storage.pointer - storage.start) // width
                self._watch.race = Race(storage.name, element, first, second)

    def _number(self, kind: str, program: Index) -> int:
        number = self._accesses.setdefault(
            (kind, program, *_kernel_line()), len(self._accesses) + 1
        )
        if number >= len(self._program_of):
            self._program_of = np.tile(self._program_of, 2)
        self._program_of[number] = self._programs.setdefault(program, len(self._programs))
        return number

    def _access(self, number: int) -> Access:
        kind, program, code, line = list(self._accesses)[number - 1]
        return Access(kind, program, _place(code, line))


def _lanes(pointer: Any, mask: Any) -> np.ndarray:
    return np.broadcast_to(np.asarray(mask, bool), pointer.data.shape)


def _width(pointer: Any) -> int:
    return max(1, int(pointer.get_element_ty().primitive_bitwidth) // 8)


def _kernel_line() -> tuple[Any, int]:
    """The code and the line of the innermost caller that is neither ours nor Triton's."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__package__, "triton.")):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def _place(code: Any, line: int) -> str:
    return f"{code.co_filename}:{line}: {linecache.getline(code.co_filename, line).strip()}"

"""The memory of one launch: where its programs may go, and where two of them have met.

A pointer in a kernel is an address with a tag in its top bits, which says from which argument it
came. Arithmetic, `tl.where` and block pointers all keep the tag, so every lane of every access can
be held to the storage of its own argument.
"""

from __future__ import annotations

import linecache
import sys
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime import interpreter as stock

from ..base.errors import OutOfBoundsError
from ..base.launch_watch import Access, LaunchWatch, Race, UnwrittenRead

Index = tuple[int, int, int]

# Addresses have 48 bits. The bit below the tag is set, so that no negative offset borrows from it.
_TAG_SHIFT = 52
_BIAS = 1 << _TAG_SHIFT - 1
_TAG = 1 << _TAG_SHIFT
# From this size on, a storage has elements that a 32-bit offset cannot reach.
_HUGE_BYTES = 2**31


def tagged(address: Any, tag: int = 1) -> Any:
    """The default tag is for a pointer that a kernel makes from an integer, which is trusted."""
    return address + (tag * _TAG + _BIAS)


def untagged(pointers: np.ndarray) -> np.ndarray:
    return (pointers & _TAG - 1) - _BIAS


class _Pointee(NamedTuple):
    """The storage of one pointer argument. A tensor counts with all of it, as `as_strided` does."""

    name: str
    start: int  # as a tagged pointer
    size: int = 0  # in bytes
    first: int = 0  # the bytes before the argument's first element
    key: int = 0  # the storage's address on its own device
    is_watched: bool = False  # for races


class _History:
    """For each element of a storage, the accesses to it so far. They are numbered from 1."""

    def __init__(self, elements: int) -> None:
        self.first_load, self.last_store = np.zeros((2, elements), np.int32)
        self.is_changed = np.zeros(elements, bool)
        self.has_stores = False


class LaunchMemory:
    """Sees each load and store of a launch before it is made.

    The interpreter works on raw addresses, so an access outside its argument's storage would
    corrupt the process. It raises `OutOfBoundsError` instead.

    Programs run in one order here, and in any order on a GPU. So under a `watch` it also notes
    which program loaded and stored each element. Two programs that meet on an element race if a
    plain store changes it. Atomics take no part. Nor is an access judged once its program has made
    an atomic that is not relaxed, since that is how programs wait for each other.
    """

    def __init__(self, watch: LaunchWatch | None, programs: int) -> None:
        self._watch, self._may_race = watch, programs > 1
        self._pointees = {1: _Pointee("a pointer made from an integer", tagged(0), _BIAS)}
        self._host_copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.is_huge = False
        self._overflow: str | None = None  # the place of the first one
        self._histories: dict[tuple[int, int], _History] = {}
        self._programs: dict[Index, int] = {}
        self._accesses: dict[tuple[str, Index, Any, int], int] = {}
        self._program_of = np.zeros(64, np.int32)  # by the number of an access
        self._synchronized: set[Index] = set()
        self._lock = threading.Lock()  # the programs of a cooperative launch run side by side

    def pointer(self, name: str, argument: Any) -> int:
        """The tagged pointer to a tensor argument. Memory on a GPU is copied to the host."""
        host = storage = stock._unwrap_tensor(argument).untyped_storage()
        key, size, tag = storage.data_ptr(), storage.nbytes(), len(self._pointees) + 1
        if storage.device.type != "cpu":
            if key not in self._host_copies:
                self._host_copies[key] = storage, storage.cpu()
            host = self._host_copies[key][1]
        self.is_huge |= size >= _HUGE_BYTES
        watch = self._watch if self._may_race and size < _HUGE_BYTES else None
        is_watched = watch is not None and (watch.written is None or key in watch.written)
        start, first = tagged(host.data_ptr(), tag), max(0, argument.data_ptr() - key)
        self._pointees[tag] = _Pointee(name, start, size, first, key, is_watched)
        return start + first

    def copy_back(self) -> None:
        for storage, copy in self._host_copies.values():
            storage.copy_(copy)

    def access(self, kind: str, program: Index, pointer: Any, mask: Any, value: Any = None) -> None:
        """`kind` is "load", "store" or "atomic". A plain store gives its `value`."""
        if self._watch:
            self._watch.accesses += 1
        active = _like(np.asarray(mask, bool), pointer)
        pointers = pointer.data[active]
        if not pointers.size:
            return
        own = self._pointee(pointers[0])
        offsets = pointers - own.start
        if offsets.max() >= own.size or (self._overflow and offsets.min() < own.first):
            if (others := (pointer.data ^ pointers[0]) >= _TAG)[active].any():
                for lanes in (active & ~others, active & others):  # chosen lane by lane
                    self.access(kind, program, pointer, lanes, value)
                return
            raise self._stray(kind, program, own, offsets.view(np.int64))
        if self._watch and kind != "load":
            self._watch.stores[own.key] = _access(kind, program, *_kernel_line())
        if own.is_watched and kind != "atomic":
            changes = None if value is None else _changes(pointers, _like(value, pointer)[active])
            width = max(1, int(pointer.get_element_ty().primitive_bitwidth) // 8)
            with self._lock:
                self._meet(program, own, width, offsets.view(np.int64) // width, changes)

    def loaded(self, program: Index, pointer: Any, value: Any) -> None:
        """Notes the first float that still has the bytes that a checker fills new memory with."""
        if self._watch and not self._watch.unwritten_read and value.dtype.is_floating():
            unwritten = value.data.view(f"i{value.data.itemsize}") == -1
            if unwritten.any():
                name = self._pointee(pointer.data[unwritten][0]).name
                access = _access("load", program, *_kernel_line())
                self._watch.unwritten_read = UnwrittenRead(name, access)

    def overflowed(self) -> None:
        """A 32-bit integer has wrapped. Hashes do that too, so it matters only if an access then
        lies before its pointer: as offsets grow past 2**31, they first turn negative."""
        self._overflow = self._overflow or _place(*_kernel_line())

    def synchronize(self, program: Index) -> None:
        self._synchronized.add(program)

    def is_inside(self, pointers: np.ndarray) -> Any:
        return np.any([pointers - own.start < own.size for own in self._pointees.values()], 0)

    def _pointee(self, pointer: Any) -> _Pointee:
        known = self._pointees.get(int(pointer) >> _TAG_SHIFT)
        return known or _Pointee("every argument", int(pointer))

    def _stray(self, kind: str, program: Index, own: _Pointee, offsets: Any) -> OutOfBoundsError:
        low, high = int(offsets.min()), int(offsets.max())
        if self._overflow and low < own.first:
            where = (
                f"{own.first - low:,} bytes before {own.name}, since a 32-bit offset wrapped "
                f"({self._overflow})"
            )
        elif high >= own.size:
            where = f"{high - own.size:,} bytes past the end of {own.name}"
        else:
            where = f"{-low:,} bytes before the start of {own.name}"
        code, line = _kernel_line()
        error = OutOfBoundsError(
            f"a {'load' if kind == 'load' else 'store'} in program {program} of {code.co_name} "
            f"lies {where}, at {_place(code, line)}"
        )
        error.file = code.co_filename
        return error

    def _meet(
        self, program: Index, own: _Pointee, width: int, elements: np.ndarray, changes: Any
    ) -> None:
        """`changes` is None for a load. For a store, it has the lanes that change their element."""
        assert self._watch is not None
        # Accesses of different widths are kept apart, so that two halves of a word never meet.
        if (history := self._histories.get((own.key, width))) is None:
            history = self._histories[own.key, width] = _History(own.size // width + 1)
        access = self._number("load" if changes is None else "store", program)
        loads = history.first_load[elements]
        stores = history.last_store[elements] if history.has_stores else None
        if changes is None:
            rivals = [] if stores is None else [stores * history.is_changed[elements]]
            history.first_load[elements[loads == 0]] = access
        else:
            rivals = [loads * changes]
            if stores is not None and not self._watch.scatters:
                rivals.append(stores * changes)
            history.last_store[elements], history.has_stores = access, True
            history.is_changed[elements[changes]] = True
        for earlier in () if program in self._synchronized else filter(np.count_nonzero, rivals):
            met = np.flatnonzero(
                (earlier != 0) & (self._program_of[earlier] != self._program_of[access])
            )
            if met.size and not self._watch.race:
                known = list(self._accesses)
                first, second = (_access(*known[n - 1]) for n in (earlier[met[0]], access))
                element = int(elements[met[0]]) - own.first // width
                self._watch.race = Race(own.name, element, first, second)

    def _number(self, kind: str, program: Index) -> int:
        number = self._accesses.setdefault(
            (kind, program, *_kernel_line()), len(self._accesses) + 1
        )
        if number >= len(self._program_of):
            self._program_of = np.tile(self._program_of, 2)
        self._program_of[number] = self._programs.setdefault(program, len(self._programs))
        return number


def _like(data: np.ndarray, pointer: Any) -> np.ndarray:
    return data if data.shape == pointer.data.shape else np.broadcast_to(data, pointer.data.shape)


def _changes(pointers: np.ndarray, new: np.ndarray) -> np.ndarray:
    new = new.view(f"u{new.itemsize}")
    old = stock._interpreter.load(untagged(pointers), np.ones(new.size, bool), new, new.dtype)
    return old != new


def _kernel_line() -> tuple[Any, int]:
    """The code and the line of the innermost caller that is neither ours nor Triton's."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((__package__, "triton.")):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


def _access(kind: str, program: Index, code: Any, line: int) -> Access:
    return Access("load" if kind == "load" else "store", program, _place(code, line))


def _place(code: Any, line: int) -> str:
    return f"{code.co_filename}:{line}: {linecache.getline(code.co_filename, line).strip()}"

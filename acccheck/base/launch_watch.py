"""How a checker asks the Triton interpreter what its launches did, without importing it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from .errors import OutOfBoundsError

# A checker fills new memory with this byte, which makes a NaN of every float type. The interpreter
# then knows a load of what nobody has written.
UNWRITTEN_BYTE = 0xFF


@dataclass(frozen=True)
class Access:
    """One load or store of one program."""

    kind: str  # "load" or "store"
    program: tuple[int, int, int]
    place: str  # the kernel's file and line, and the code there

    def __str__(self) -> str:
        return f"a {self.kind} in program {self.program}, at {self.place}"


@dataclass(frozen=True)
class Race:
    """Two programs of a launch met on one element, and a plain store changed it.

    A GPU runs the programs in any order, so the result is wrong there some of the time, whatever it
    came to in the interpreter.
    """

    argument: str
    element: int  # its offset from that pointer
    first: Access
    second: Access

    def __str__(self) -> str:
        return (
            f"has a race on element {self.element:,} of {self.argument} between {self.first}, "
            f"and {self.second}"
        )


@dataclass(frozen=True)
class UnwrittenRead:
    """A load gave a float that was still all `UNWRITTEN_BYTE`.

    A right kernel may load such lanes and discard them. So this explains a wrong result, and is no
    fault by itself.
    """

    argument: str
    access: Access

    def __str__(self) -> str:
        return f"reads memory of {self.argument} that was never written, in {self.access}"


@dataclass(frozen=True)
class InterpretedLaunch:
    kernel: str
    grid: tuple[int, int, int]
    constants: dict[str, Any]  # its `tl.constexpr` arguments, an autotuner's among them


@dataclass(eq=False)
class LaunchWatch:
    """Collects what the interpreter sees of this thread's launches, from `start` until `stop`.

        with LaunchWatch(config=1) as watch:
            launcher(x)
        print(watch.launches, watch.race)

    An access outside a pointer's storage, or at an offset that has wrapped, is not collected: the
    launch raises `OutOfBoundsError`. Of nested watches, only the innermost is told anything.
    """

    # The addresses of the storages that may be written. None is for all of them, which is slower.
    written: Collection[int] | None = None
    # Whether the program's own indices choose where it stores. If two of them are equal, eager too
    # leaves it open which store wins.
    scatters: bool = False
    # Is told of an access outside the launch's tensors, just before the launch raises.
    on_stray: Callable[[OutOfBoundsError], None] | None = None
    # Each `@triton.autotune` takes its config of this number, modulo the number that it has.
    config: int = 0

    race: Race | None = None  # the first that was found
    unwritten_read: UnwrittenRead | None = None  # likewise
    launches: list[InterpretedLaunch] = field(default_factory=list)
    accesses: int = 0  # the loads and stores that were executed: a measure of the work
    config_count: int = 1  # the most that any autotuner had to choose from
    stores: dict[int, Access] = field(default_factory=dict)  # the last, by a storage's address
    _outer: weakref.ref[LaunchWatch] | None = None

    def last_store(self, tensor: Any) -> Access | None:
        return self.stores.get(tensor.untyped_storage().data_ptr())

    def start(self) -> None:
        # Weakly, since nobody may stop it if the launch raises.
        self._outer, _current.watch = _current.watch, weakref.ref(self)

    def stop(self) -> Race | None:
        _current.watch = self._outer
        return self.race

    def __enter__(self) -> LaunchWatch:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class _Current(threading.local):
    watch: weakref.ref[LaunchWatch] | None = None


_current = _Current()
# Set once the interpreter is installed. Until then there is no point in watching.
is_served = threading.Event()


def current() -> LaunchWatch | None:
    return _current.watch() if _current.watch else None

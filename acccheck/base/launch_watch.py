"""How a checker asks the Triton interpreter what a launch did to memory, without importing it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .errors import OutOfBoundsError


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


@dataclass(eq=False)
class LaunchWatch:
    """Asks for the interpreted launches that this thread makes, from `start` until `stop`."""

    # The addresses of the storages that may be written. None is for all of them, which is slower.
    written: Collection[int] | None = None
    # Whether the program's own indices choose where it stores. If two of them are equal, eager too
    # leaves it open which store wins.
    scatters: bool = False
    # Is told of an access outside the launch's tensors, just before the launch raises.
    on_stray: Callable[[OutOfBoundsError], None] | None = None
    race: Race | None = None  # the first that was found

    def start(self) -> None:
        _current.watch = weakref.ref(self)  # if the launch raises, nobody will stop it

    def stop(self) -> Race | None:
        _current.watch = None
        return self.race


class _Current(threading.local):
    watch: weakref.ref[LaunchWatch] | None = None


_current = _Current()
# Set once the interpreter is installed. Until then there is no point in watching.
is_served = threading.Event()


def current() -> LaunchWatch | None:
    return _current.watch() if _current.watch else None

"""What one pass of a compiled graph and the wrappers that run in it tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..report.records import GraphRecord


class Launches(Enum):
    """Which launches of a wrapper are checked under ACCCHECK_BUDGET."""

    SAMPLED = auto()  # those that the wrapper's own budget chooses
    ALL = auto()  # a CUDA graph tree has been bypassed for this call, and its budget pays
    NONE = auto()  # a CUDA graph tree is warming up or recording, in a memory pool of its own


class KernelNaN(NamedTuple):
    """A launch that made a NaN where the eager replay of its slice has a number."""

    kernel: str
    op: str | None
    source: str | None
    has_halves: bool


@dataclass(eq=False)
class PassContext:
    """One forward or backward pass of a compiled graph, as the wrappers inside it see it.

    AOTAutograd stands between the whole-graph check and Inductor's wrappers, and passes on no
    argument of ours. So the check makes its context the thread's current one while the pass runs
    (`Session.entering`), and a wrapper asks the session for it. A compiled function that is called
    in the middle of a pass, by a custom op or by checkpointing, gets a context of its own.
    """

    # From the caller, for the wrappers.
    is_backward: bool = False
    is_compared: bool = False  # so it must run launch by launch, and not as a CUDA graph
    logs: list[Any] = field(default_factory=list)  # each `ValueLog` that the launches write to
    recording: Any = None  # of the session's observer
    rejection: str | None = None  # what eager has raised for this call
    is_twin: bool = False  # of a graph with a C++ wrapper; see `graph_check/packages/twin.py`
    launches: Launches = Launches.SAMPLED
    # When work beside the pass began, and the seconds that the compiled code itself took.
    started: float = 0.0
    own_time: float = 0.0
    # From the wrappers, for the caller.
    wrapper: GraphRecord | None = None  # the one that was entered last
    compiled: Any = None  # gives the `CompiledFxGraph` that returned last
    kernel_nan: KernelNaN | None = None  # the first

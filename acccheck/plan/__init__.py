"""What to check at each launch of a wrapper: plain data, made at compile time.

A wrapper is a run of steps, each one launch. A unit is one check: a launch (or the few that it
takes to reach a value of the graph) beside the slice of the graph that it stands for.
Whatever is code is Python text over a unit's variables, so that the checker and `replay.py` run
the very same lines.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

FORMAT = 1
# The block size of a launch, which a slice needs when the random numbers depend on it.
BLOCK = "XBLOCK"


@dataclass(frozen=True)
class Op:
    """`name = call`. Pure: an op that mutates is written as a change to a copy."""

    name: str
    call: str
    target: str = ""  # such as aten.relu.default; empty for plumbing
    uses: tuple[str, ...] = ()
    source: str = ""  # the user's file:line
    code: str = ""  # that line
    module: str = ""
    # Of a draw: its place in Dynamo's graph, and whether a mask keeps its low numbers.
    origin: str = ""
    keeps_low: bool = False


@dataclass(frozen=True)
class Slice:
    """A part of the post-grad FX graph: a function of `inputs`, then `symbols`."""

    inputs: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()
    ops: tuple[Op, ...] = ()
    outputs: tuple[str, ...] = ()
    subgraphs: tuple[str, ...] = ()  # `def` statements that the ops refer to


@dataclass(frozen=True)
class Variable:
    """A tensor or number of the wrapper, as it is just before or after a step."""

    name: str
    step: int
    position: int  # in the step's arguments, or its results
    after: bool = False
    dtype: str = ""  # empty for a number
    size: tuple[str, ...] = ()
    stride: tuple[str, ...] = ()
    fresh: bool = False  # an output whose old content does not matter
    whole_storage: bool = False  # read beyond its own elements, by as_strided
    early: bool = False  # taken ahead of its use, since the wrapper may overwrite it by then


@dataclass(frozen=True)
class Output:
    """Where a launch leaves one output of its slice."""

    value: str  # reads it from the last step's results
    store: tuple[str, ...]  # statements that put `value` in its place


@dataclass(frozen=True)
class Unit:
    """One check: some launches, and the slice of the graph that they stand for.

    It is one launch, unless that launch's output is no value of the graph. `variables` say what to
    take from the wrapper and when. `inputs` turn those into the slice's arguments, and `outputs`
    read what the kernel made of them. A unit that cannot be checked has the reason in `skip`.
    """

    steps: tuple[int, ...]
    skip: str = ""
    slice: Slice = Slice()
    variables: tuple[Variable, ...] = ()
    recipes: tuple[tuple[str, str], ...] = ()  # symbol and expression, in order of evaluation
    inputs: tuple[str, ...] = ()  # an expression for each input of the slice
    outputs: tuple[Output, ...] = ()  # one for each output of the slice
    launch: tuple[str, ...] = ()  # the wrapper's own statements
    device: str = "cpu"
    # Steps whose outputs its launches read where the slice computes them afresh.
    trusts: tuple[int, ...] = ()
    # Whether it rounds to 16 bits only as it stores. If so, the floats in its source, and the ops
    # of the slice whose results it stores in 16 bits and loads again. A kernel that draws random
    # numbers has its floats in any case.
    in_float32: bool = False
    literals: tuple[float, ...] = ()
    reloaded: tuple[str, ...] = ()

    @property
    def marked_slice(self) -> Slice:
        """The slice for a judge that is given `literals`: it calls `verdict.reloaded`."""
        ops = (
            dataclasses.replace(op, call=f"reloaded({op.call})") if op.name in self.reloaded else op
            for op in self.slice.ops
        )
        return dataclasses.replace(self.slice, ops=tuple(ops))


@dataclass(frozen=True)
class LaunchStep:
    """One launch of a wrapper, with what the wrapper hands to the checker before and after it."""

    kernel: int | None  # None for what is no launch but may write, such as a loop
    arguments: tuple[str, ...] = ()  # expressions handed over before the launch
    results: tuple[tuple[str, str], ...] = ()  # name and expression of those handed over after it
    fresh: tuple[int, ...] = ()  # arguments that this step alone writes, fully, without reading
    updated: tuple[int, ...] = ()  # the other arguments that it writes
    # Values whose memory must not change while they wait: position, name, last step to read it.
    reads: tuple[tuple[int, str, int], ...] = ()
    makes: tuple[tuple[int, str, int], ...] = ()
    skip: str = ""  # why its units, if it has any, do not cover it
    # For a call that may have an effect: its name, the argument that holds the callee with its
    # arguments and keywords, and the result that holds what it returns.
    effect: str = ""
    call: int | None = None
    returns: int | None = None
    origin: str = ""  # of a library's draw, as in `Op`


@dataclass(frozen=True)
class Kernel:
    """What a launch calls: a generated kernel, one of the user's, or a library."""

    name: str
    id: str
    backend: str  # triton, cpp or extern
    user: bool = False  # written by the user, not by Inductor


@dataclass(frozen=True)
class Function:
    """One function of a wrapper: its `call`, a partition, a branch or a loop body."""

    steps: tuple[LaunchStep, ...]
    units: tuple[Unit, ...]


@dataclass(frozen=True)
class Plan:
    """All the checks of one wrapper. It is stored in that as JSON, and so is cached with it.

    The names and defaults of the fields, here and in the classes above, are the stored format.
    """

    graph: str
    kernels: tuple[Kernel, ...]
    functions: tuple[Function, ...]
    format: int = FORMAT

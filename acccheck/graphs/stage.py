"""The compiler's stages, and the interface through which a difference is traced to one of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from .call import GraphCall
from .graph import GraphCopy


class Stage(Enum):
    """In order. Each is the graph after that work, run eagerly; the last is the real thing."""

    EAGER = "eager"  # Dynamo's graph as it was given
    PRE_GRAD = "pre_grad"
    AOT = "aot_and_decompositions"
    JOINT = "joint_graph"
    PARTITIONER = "partitioner"
    POST_GRAD = "post_grad"
    CODE = "generated_code"

    @property
    def position(self) -> int:
        return list(Stage).index(self)


REBUILT = tuple(Stage)[1:-1]


@dataclass(frozen=True)
class Rewrite:
    """One pass, one use of a pattern, or one entry of the table of decompositions."""

    name: str
    setting: str | None = None  # what turns it off
    wider: str | None = None  # what turns off more, in case that is not enough


@dataclass(frozen=True)
class Build:
    """The graph compiled up to one stage, as a function that runs eagerly."""

    function: Callable[..., Any]  # takes and returns what Dynamo's graph does
    rewrites: tuple[Rewrite, ...] = ()  # of its own stage, in order
    # What only the code generator can carry out: control flow, and patterns that lower.
    left_to_codegen: tuple[str, ...] = ()
    texts: Callable[[], list[str]] = list  # prints its forward graph, and its backward
    # For each pass that changed the graph: the number of rewrites before it, and after it.
    changes: tuple[tuple[int, int], ...] = ()
    # Gives the function as it was after so many rewrites, for the numbers in `copied_at`.
    up_to: Callable[[int], Callable[..., Any]] | None = None
    copied_at: frozenset[int] = frozenset()


class Recompiler(Protocol):
    """Compiles a graph again, up to a stage. `StageCompiler` does so with Inductor."""

    symbolic_dims: dict[str, tuple[int, ...]]  # by input; a symbolic int has dimension 0

    caches: Any  # a `stale_cache.CacheUse`
    freezes: bool  # whether the real compilation made constants of the parameters

    def build(
        self,
        call: GraphCall,
        stage: Stage,
        limit: int | None = None,
        *,
        as_called: bool = False,
        backward_as_called: bool = False,
        setting: str | None = None,
    ) -> Build:
        """Compiles up to `stage`, making only the first `limit` of that stage's rewrites.

        Inputs share memory as at the real compilation, or, with `as_called`, as in this call.
        With `backward_as_called`, the backward is traced under the autocast of the real one.
        `setting` is a statement of the kind that a `Rewrite` has, and applies to this build.
        """

    def changed_options(self) -> dict[str, Any]:
        """The `options` of `torch.compile` that give the real compilation again."""

    def overlap_is_new(self, call: GraphCall) -> bool:
        """Whether inputs share storages, or lie in them, otherwise than at the real compilation."""


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    """A graph that Dynamo gave to Inductor, with the means to compile it again up to any stage."""

    name: str
    graph: GraphCopy
    compiler: Recompiler

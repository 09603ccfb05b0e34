"""The compiler's stages, and the rewrites that they are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx

    from ..base.sources import Owner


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
class Setting:
    """A change to the compiler's configuration: as the user writes it, and as we apply it."""

    text: str
    inductor: Mapping[str, Any] = field(default_factory=dict)
    functorch: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_inductor(cls, key: str, value: Any) -> Setting:
        return cls(f"torch._inductor.config.{key} = {value!r}", inductor={key: value})

    @classmethod
    def of_functorch(cls, key: str, value: Any) -> Setting:
        return cls(f"torch._functorch.config.{key} = {value!r}", functorch={key: value})


@dataclass(frozen=True)
class Rewrite:
    """One pass, one use of a pattern, or one entry of the table of decompositions."""

    name: str
    switches: tuple[Setting, ...] = ()  # that may turn it off, the narrowest first; none is tried
    owner: Owner | None = None  # if it is not torch's own
    # Whether it computes constants ahead of time, and may so round them.
    folds_constants: bool = False


@dataclass(frozen=True)
class Build:
    """The graph compiled up to one stage, as a function that runs eagerly."""

    function: Callable[..., Any]  # takes and returns what Dynamo's graph does
    rewrites: tuple[Rewrite, ...] = ()  # of its own stage, in order
    # What only the code generator can carry out: control flow, and patterns that lower.
    left_to_codegen: tuple[str, ...] = ()
    graphs: tuple[fx.GraphModule, ...] = ()  # its forward, and its backward
    # For each pass that changed the graph: the number of rewrites before it, and after it.
    changes: tuple[tuple[int, int], ...] = ()
    # Of the post-grad stage: the function as it was after some numbers of rewrites, 0 among them.
    copies: Mapping[int, Callable[..., Any]] = field(default_factory=dict)

"""Every reason for which something goes unchecked. docs/reference.md has the same list.

Code passes a `SkipReason` around. It becomes text only where it is logged or stored, and
`SkipReason.parse` is the one place that reads such text back.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property


class Reason(Enum):
    """The kinds of skip. People and scripts match these texts, so they do not change."""

    # By the user's choice.
    FILTERED = "excluded by ACCCHECK_KERNELS"
    LIBRARY = "library call; ACCCHECK_LIBRARY=1 checks it"
    DUMP_ONLY = "ACCCHECK=dump writes kernels without checking them"
    BUDGET = "not sampled under ACCCHECK_BUDGET"
    CHECKING_OFF = "checking is off"
    # By the nature of the launch.
    USER_KERNEL = "user Triton kernel; give it a reference with acccheck.register_reference"
    SIDE_EFFECTS = "cannot be run twice"
    CAPTURE = "launched during CUDA graph capture"
    UNKNOWN_RNG = "unknown random number generator"
    UNRESOLVED_SCALAR = "cannot resolve scalar"
    NO_REFERENCE = "no eager reference"
    UNBOUND = "its outputs are no value of the graph"
    UNREACHABLE = "the reference needs a value that no buffer holds"
    BAD_INDEX = "an index is out of range in the reference"
    MEMORY = "not enough memory for the check"
    UPSTREAM = "it can only be checked together with a launch that failed"
    REPEATED = "it has failed many times in a row, so only some of its launches are checked"
    # Whole graphs.
    WRAPPER = "only Inductor's Python wrapper can be checked"
    NO_PLAN = "compiled while checking was off"
    GRAPH_EFFECTS = "the graph holds a collective, a custom op or another effect"
    GRAPH_INPUT = "the graph takes something other than plain tensors and numbers"
    GRAPH_MEMORY = "the whole-graph check would need more than ACCCHECK_MAX_MEMORY"
    GRAPH_RANDOM = "all that the graph computes depends on random numbers"
    GRAPH_EXPLAINED = "it differs from eager, which a failed kernel explains"
    GRAPH_RAISED = "the compiled graph raised before it could be compared"
    GRADIENTS = "gradients cannot be compared"
    UNDECIDED = "rounding cannot be told from a bug"
    # Ours.
    INTERNAL = "acccheck itself failed, which says nothing about the kernel; please report this bug"

    def text(self, detail: object = "") -> str:
        """The stored form of a skip of this kind, as a plan or a report holds it."""
        return f"{self.value}: {detail}" if detail else self.value


@dataclass(frozen=True)
class SkipReason:
    """Why one launch or graph was not checked: a kind, and perhaps a detail such as an op's name.

    `kind` is None for a reason outside the list, such as one that a newer acccheck stored. The
    detail is then the whole text.
    """

    kind: Reason | None
    detail: str = ""

    @classmethod
    def parse(cls, text: str) -> SkipReason:
        """Reads back what a plan or a report has stored."""
        head, _, detail = text.partition(": ")
        return cls(_BY_TEXT[head], detail) if head in _BY_TEXT else cls(None, text)

    @cached_property
    def text(self) -> str:
        return self.kind.text(self.detail) if self.kind else self.detail

    def __str__(self) -> str:
        return self.text

    @property
    def is_chosen(self) -> bool:
        """Whether this skip is meant, mostly by a setting, so that it deserves no warning."""
        return self.kind in _CHOSEN or self == STAGES_OFF

    @cached_property
    def is_undecided(self) -> bool:
        """Whether it is no ordinary skip: the result differs from eager, and was not judged."""
        # The oldest reports store an undecided launch as a lack of memory.
        is_old = self.kind is Reason.MEMORY and self.detail.startswith("it differs from eager")
        return self.kind is Reason.UNDECIDED or is_old

    @property
    def remedy(self) -> str:
        """How to get a check of what was left out, unless the reason itself says how."""
        return _REMEDIES.get(self.kind, _OWN_COMPARISON) if self.kind else _REMEDIES.get(self, "")


# Why a graph was never compared with eager in full, although no check of it was skipped.
STAGES_OFF = SkipReason(None, "ACCCHECK_STAGES=0 turns the whole-graph check off")
PARTLY_RANDOM = SkipReason(
    None, "the whole-graph check leaves out the values that depend on random numbers"
)
UNSEEN = SkipReason(
    None,
    "no whole-graph check saw it run. That check needs a graph that this process compiled, and "
    "a backward pass through a call that was compared",
)

OUT_OF_TIME = (
    "ACCCHECK_MAX_PAUSE is used up, and other ranks may be waiting; acccheck minimize can go on "
    "from the dump"
)

_BY_TEXT = {reason.value: reason for reason in Reason}
_CHOSEN = (
    Reason.FILTERED,
    Reason.LIBRARY,
    Reason.DUMP_ONLY,
    Reason.BUDGET,
    Reason.CHECKING_OFF,
    Reason.REPEATED,
)

_MORE_MEMORY = "Raise ACCCHECK_MAX_MEMORY, or run a smaller input once"
_NO_DROPOUT = "Run one step without that random draw"
# Some reasons need none, since they say what to do themselves.
_REMEDIES: dict[Reason | SkipReason, str] = {
    Reason.FILTERED: "Unset it",
    Reason.DUMP_ONLY: "Run with ACCCHECK=1",
    Reason.BUDGET: "Raise it, or run longer",
    Reason.CHECKING_OFF: "Run with ACCCHECK=1, on every rank",
    Reason.USER_KERNEL: "",
    Reason.CAPTURE: "",
    Reason.UNKNOWN_RNG: _NO_DROPOUT,
    Reason.BAD_INDEX: "Run it with indices that eager accepts",
    Reason.MEMORY: _MORE_MEMORY,
    Reason.UPSTREAM: "Fix that failure first",
    Reason.WRAPPER: "Compile it once without cpp_wrapper, fx_wrapper or AOTInductor",
    Reason.NO_PLAN: "Compile it again with checking on, after torch.compiler.reset()",
    Reason.GRAPH_EFFECTS: (
        "If it only computes, name it in ACCCHECK_PURE_OPS; or compile the code on each side of it "
        "separately, once"
    ),
    Reason.GRAPH_INPUT: "Run the model once on plain tensors",
    Reason.GRAPH_MEMORY: _MORE_MEMORY,
    Reason.GRAPH_RANDOM: _NO_DROPOUT,
    Reason.GRAPH_EXPLAINED: "Fix that failure first",
    Reason.GRAPH_RAISED: "Call it with inputs that it accepts",
    Reason.GRADIENTS: "Run one plain forward and backward pass, as acccheck.check does",
    Reason.INTERNAL: "ACCCHECK_LOG=debug shows the traceback",
    STAGES_OFF: "Unset it",
    PARTLY_RANDOM: _NO_DROPOUT,
}
_OWN_COMPARISON = "acccheck.check(model, *args) compares the results with those of your own code"


class Skip(Exception):
    """Raised by whatever finds that it cannot check. `reason` says why."""

    def __init__(self, reason: Reason | SkipReason, detail: object = "") -> None:
        self.reason = (
            SkipReason(reason, str(detail or "")) if isinstance(reason, Reason) else reason
        )
        super().__init__(self.reason)


def reason_for(error: BaseException) -> SkipReason:
    """The skip that an exception in planning or checking amounts to."""
    if isinstance(error, Skip):
        return error.reason
    message = (str(error).splitlines() or [""])[0][:200]
    # Torch's CPU allocator raises a plain RuntimeError, which only its text tells apart.
    if isinstance(error, MemoryError) or any(
        sign in message.lower() for sign in ("out of memory", "can't allocate memory")
    ):
        return SkipReason(Reason.MEMORY)
    return SkipReason(Reason.INTERNAL, f"{type(error).__name__}: {message}")

"""Every reason for which something goes unchecked. docs/reference.md has the same list."""

from __future__ import annotations

from enum import Enum

# In a graph's note when its launches are not even counted.
UNCOUNTED = "NONE OF ITS KERNELS IS CHECKED"


class Reason(Enum):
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
        return f"{self.value}: {detail}" if detail else self.value


_CHOSEN = (Reason.FILTERED, Reason.LIBRARY, Reason.DUMP_ONLY, Reason.BUDGET, Reason.CHECKING_OFF)


class Skip(Exception):
    """Raised by whatever finds that it cannot check; its text is the reason."""

    def __init__(self, reason: Reason | str, detail: object = "") -> None:
        super().__init__(reason.text(detail) if isinstance(reason, Reason) else reason)


def is_chosen(text: str) -> bool:
    """Whether the settings asked for this skip, so that it deserves no warning."""
    return any(text == reason.value for reason in _CHOSEN)


def reason_for(error: BaseException) -> str:
    """The skip that an exception in planning or checking amounts to."""
    if isinstance(error, Skip):
        return str(error)
    message = (str(error).splitlines() or [""])[0][:200]
    if isinstance(error, MemoryError) or any(
        sign in message.lower() for sign in ("out of memory", "can't allocate memory")
    ):
        return Reason.MEMORY.text()
    return Reason.INTERNAL.text(f"{type(error).__name__}: {message}")

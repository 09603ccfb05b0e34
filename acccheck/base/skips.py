"""Every reason for which something goes unchecked. docs/reference.md has the same list."""

from __future__ import annotations

from enum import Enum

# In a graph's note when its launches are not even counted.
UNCOUNTED = "NONE OF ITS KERNELS IS CHECKED"

# Why a graph was never compared with eager in full, where no skip says why.
STAGES_OFF = "ACCCHECK_STAGES=0 turns the whole-graph check off"
PARTLY_RANDOM = "the whole-graph check leaves out the values that depend on random numbers"
UNSEEN = (
    "no whole-graph check saw it run. That check needs a graph that this process compiled, and "
    "a backward pass within the graph's first calls"
)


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
# Release 0.1.0 stored an undecided launch as a lack of memory.
_UNDECIDED = (Reason.UNDECIDED.value, Reason.MEMORY.text("it differs from eager"))

_MORE_MEMORY = "Raise ACCCHECK_MAX_MEMORY, or run a smaller input once"
_NO_DROPOUT = "Run one step with dropout and other random draws off"
# By how a reason starts. Some reasons need none, since they say what to do themselves.
_REMEDIES = {
    Reason.FILTERED.value: "Unset it",
    Reason.DUMP_ONLY.value: "Run with ACCCHECK=1",
    Reason.BUDGET.value: "Raise it, or run longer",
    Reason.CHECKING_OFF.value: "Run with ACCCHECK=1, on every rank",
    Reason.USER_KERNEL.value: "",
    Reason.CAPTURE.value: "Run one step without CUDA graphs",
    Reason.UNKNOWN_RNG.value: _NO_DROPOUT,
    Reason.BAD_INDEX.value: "Run it with indices that eager accepts",
    Reason.MEMORY.value: _MORE_MEMORY,
    Reason.UPSTREAM.value: "Fix that failure first",
    Reason.WRAPPER.value: "Compile it once without cpp_wrapper, fx_wrapper or AOTInductor",
    Reason.NO_PLAN.value: "Compile it again with checking on",
    Reason.GRAPH_EFFECTS.value: "Compile the code on each side of that op separately, once",
    Reason.GRAPH_INPUT.value: "Run the model once on plain tensors",
    Reason.GRAPH_MEMORY.value: _MORE_MEMORY,
    Reason.GRAPH_RANDOM.value: _NO_DROPOUT,
    Reason.GRAPH_EXPLAINED.value: "Fix that failure first",
    Reason.GRAPH_RAISED.value: "Call it with inputs that it accepts",
    Reason.GRADIENTS.value: "Run one plain forward and backward pass, as acccheck.check does",
    Reason.INTERNAL.value: "ACCCHECK_LOG=debug shows the traceback",
    STAGES_OFF: "Unset it",
    PARTLY_RANDOM: _NO_DROPOUT,
    UNSEEN: "",
}
_OWN_COMPARISON = "acccheck.check(model, *args) compares the results with those of your own code"


class Skip(Exception):
    """Raised by whatever finds that it cannot check; its text is the reason."""

    def __init__(self, reason: Reason | str, detail: object = "") -> None:
        super().__init__(reason.text(detail) if isinstance(reason, Reason) else reason)


def is_chosen(text: str) -> bool:
    """Whether the settings asked for this skip, so that it deserves no warning."""
    return text == STAGES_OFF or any(text == reason.value for reason in _CHOSEN)


def is_undecided(text: str) -> bool:
    """Whether this is no ordinary skip: the result differs from eager, and could not be judged."""
    return text.startswith(_UNDECIDED)


def remedy(text: str) -> str:
    """How to get a check of what was left out for this reason, if the reason does not say."""
    for start, advice in _REMEDIES.items():
        if text.startswith(start):
            return advice
    return _OWN_COMPARISON if text.startswith(tuple(reason.value for reason in Reason)) else ""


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

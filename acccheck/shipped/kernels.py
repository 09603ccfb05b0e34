"""Whether the kernels inside a C++ wrapper are those that its twin had checked."""

from __future__ import annotations

import re

from ..base.skips import Reason, SkipReason
from ..plan.definitions import definitions
from ..session.state import Session

_NAME = re.compile(r"\b(?:cpp|triton)_(?:\w+_)?(?:fused|tem)\w*?_\d+\b")
# Where the text of a kernel starts to be the same under every wrapper.
_START = re.compile(r"(?:void\s+kernel|def \w+)\(")


class CheckedKernels:
    """The texts of the kernels that twins have launched in one session."""

    def __init__(self) -> None:
        self._wrappers: dict[str, bool] = {}  # whether each has a generated kernel
        self._bodies: set[str] = set()

    @classmethod
    def of(cls, session: Session) -> CheckedKernels:
        return session.state_for(cls, cls)

    def add(self, wrapper: str) -> None:
        if wrapper not in self._wrappers:
            bodies = [_START.split(d.body, maxsplit=1)[-1] for d in definitions(wrapper).values()]
            self._wrappers[wrapper] = bool(bodies)
            self._bodies.update(map(_bare, bodies))

    def gap(self, shipped: str) -> SkipReason | None:
        """Why not all the kernels in this source count as checked, if they do not."""
        total, text = len(set(_NAME.findall(shipped))), _bare(shipped)
        found = sum(text.count(body) for body in self._bodies)
        if not total and all(self._wrappers.values()):
            return SkipReason(Reason.WRAPPER, "no kernel of its twin is recognised in its source")
        if found >= total:
            return None
        differing = f"{total - found} of its {total} kernels are not in the twin that was checked"
        return SkipReason(Reason.WRAPPER, differing)


def _bare(source: str) -> str:
    """Without white space and comment marks, in which wrappers differ as they quote a kernel."""
    return re.sub(r"\s+|//", "", source)

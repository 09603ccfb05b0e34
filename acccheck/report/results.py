"""The report that users get from `checking()` and `check`."""

from __future__ import annotations

import os
from dataclasses import replace

from ..base.log import printable
from ..base.parsing import is_strict
from .conclusion import Conclusion
from .findings import undecided_entry
from .nodes import as_html, as_text
from .records import AccuracyError, Failure, GraphRecord, KernelRecord, RunRecords
from .summary import summary


class Report(RunRecords):
    """What a run found: a record for each kernel and graph, the failures, and the conclusion.

    Printing it gives the summary. `raise_on_failure` turns it into an assertion.
    """

    @property
    def conclusion(self) -> str:
        """One of `failed`, `undecided`, `unchecked`, `partial` and `verified`."""
        return Conclusion.of(self).name

    @property
    def missing(self) -> list[str]:
        """What was never checked, why, and how to get it checked."""
        return Conclusion.of(self).missing

    @property
    def ok(self) -> bool:
        """Whether nothing failed or is undecided. `conclusion` tells if anything was checked."""
        return not (self.failures or self.undecided())

    def undecided(self) -> list[Failure]:
        """An entry for each kernel and graph that differs from eager, and could not be judged."""
        records: list[KernelRecord | GraphRecord] = [*self.kernels, *self.graphs]
        return [undecided_entry(r, r.differences[0]) for r in records if r.differences]

    def raise_on_failure(self) -> None:
        """Raises AccuracyError if failed or undecided; when strict, unless verified."""
        if not self.ok:
            raise AccuracyError(self.failures or self.undecided())
        # Inside a `checking()` block the question is about what has run so far.
        conclusion = Conclusion.of(replace(self, finished=True))
        strict = is_strict(os.environ) if self.strict is None else self.strict
        if strict and conclusion.status(strict=True):
            raise AccuracyError((), [printable(line) for line in conclusion.refusal()])

    def table(self) -> str:
        """Every row of `nodes`. Printing the report shows a screenful of them."""
        return "\n".join(as_text(self.nodes))

    def __str__(self) -> str:
        return "\n".join(
            [*(as_text(self.nodes, whole=False) if self.nodes else ()), *summary(self)]
        )

    def _repr_html_(self) -> str:
        return as_html(self.nodes, summary(self))

    __repr__ = __str__

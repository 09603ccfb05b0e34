"""Most launches are checked on their own, alias nothing, and pass. This is their short way.

It gives the judge the same values as the long way through the keeper, with none of the books that
several launches need. A launch that is anything else goes the long way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..base.copies import copy_of, storage_key
from ..base.devices import has_float64
from ..plan import BLOCK
from ..plan.slicing import names_in
from .check import KernelCheck


class QuickLaunch:
    def __init__(self, check: KernelCheck) -> None:
        self.check, self.site = check, check.sites[0]
        taken = [variable for _, variable in self.site.before if variable.dtype]
        written = self.site.written
        read = {variable.position for variable in taken if not variable.fresh}
        self._overwritten = sorted(read.intersection(written))
        # What the reference does not read may share a storage, as a concat and its parts do.
        named = names_in(*check.unit.inputs)
        self._only_read = [
            v.position for v in taken if v.name in named and v.position not in written
        ]
        self._only_written = sorted(set(written) - read)

    @classmethod
    def of(cls, check: KernelCheck) -> QuickLaunch | None:
        site = check.sites[0]
        alone = site.checks == [check] and all(
            owner is check and not variable.whole_storage
            for owner, variable in (*site.before, *site.after)
        )
        plain = not (check.replaces or site.step.skip or BLOCK in check.unit.slice.symbols)
        plain = plain and has_float64(check.unit.device)
        return cls(check) if alone and plain and len(check.span) == 1 else None

    def hold(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """The arguments, with copies of those to be overwritten; None if an input has an alias
        among the outputs."""
        if not (self._only_read or self._overwritten):
            return arguments
        held = list(arguments)
        written = {storage_key(arguments[position]) for position in self._only_written}
        for position in self._overwritten:
            if (storage := storage_key(arguments[position])) in written:
                return None
            written.add(storage)
            held[position] = copy_of(arguments[position])
        for position in self._only_read:
            if storage_key(arguments[position]) in written:
                return None
        return held

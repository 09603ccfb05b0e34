"""One launch with the values that it took and gave, and what a second launch can add to them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..base.comparing import has_nan, plain
from ..base.copies import by_storage, bytes_to_copy, copy_values, takes_nan
from ..base.launch_watch import Race
from ..plan import Variable, code
from ..snapshot import MARGIN, Snapshot
from ..verdict import Verdict
from .launch_loop import SavedInput
from .schedule import Arguments, KernelCheck

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(slots=True)
class CheckedLaunch:
    """The evidence of one run of a check. It refers to the job's own tensors, and copies none."""

    check: KernelCheck
    invocation: int
    kept: Sequence[SavedInput]
    arguments: Arguments  # as before the launch, but for what the fresh outputs hold
    inputs: Sequence[Any]  # of the reference
    actual: Sequence[torch.Tensor]
    results: Arguments = field(default_factory=dict)  # the wrapper's buffers that hold `actual`
    filler: int = 1  # what its integer outputs were poisoned with
    race: Race | None = None  # that the interpreter saw in its last launch

    @classmethod
    def ahead(
        cls, check: KernelCheck, invocation: int, kept: Sequence[SavedInput]
    ) -> CheckedLaunch:
        """For a launch that has yet to run. Zeros stand for what only later launches take."""
        arguments = {item.variable.name: item.value for item in kept}
        names = {**code.namespace(check.unit.device), **arguments}
        for symbol, recipe in check.unit.recipes:
            with contextlib.suppress(NameError):
                names.setdefault(symbol, eval(recipe, names))
        for variable in check.unit.variables:
            if variable.name not in arguments:
                arguments[variable.name] = _stand_in(variable, names)
        return cls(check, invocation, kept, arguments | check.block(), (), ())

    def snapshot(self, verdict: Verdict | None = None) -> Snapshot:
        """It refers to the launch's own tensors, so save it before the next launch."""
        return Snapshot(
            self.check.blamed_site.name,
            self.invocation,
            self.arguments,
            whole_storage=self._margin is None,
            fresh=frozenset(item.variable.name for item in self.kept if item.variable.fresh),
        ).with_results(self.actual, verdict)

    def size_disagreements(self) -> list[str]:
        """Where a size worked out from the tensors is not the number that the wrapper had."""
        return [
            f"{symbol} is {self.arguments[symbol]} in the wrapper, but {recipe} is {size}"
            for (symbol, recipe), size in zip(
                self.check.unit.recipes, self.check.sizes(self.arguments).values(), strict=True
            )
            if size != self.arguments[symbol]
        ]

    def overwriters(self) -> dict[str, str]:
        """For each input that another kernel changed before this one read it, that kernel."""
        own = {site.name for site in self.check.sites}
        return {
            item.variable.name: item.overwriter
            for item in self.kept
            if item.variable.early and item.overwriter and item.overwriter not in own
        }

    @property
    def bytes_to_repeat(self) -> int:
        return bytes_to_copy(list(self.arguments.values()), self._margin)

    def repeats(self) -> bool:
        """Whether a second launch on copies of the same inputs gives the same bits."""
        again = self.check.launch(self._copied(list(self.arguments)), self.filler)
        return all(map(_same_bits, self.actual, again))

    def is_repaired_by_fallback(self) -> bool:
        """Tries ACCCHECK_FALLBACK on copies of the output buffers, and judges the result."""
        copies = copy_values(list(self.results.values()), margin=MARGIN)
        variables = self.arguments | dict(zip(self.results, copies, strict=True))
        self.check.replace(self.inputs, variables)
        return self.check.judge(self.inputs, self.check.outputs(**variables)).passed

    def with_other_filler(self) -> CheckedLaunch | None:
        """A second launch, if it shows a missing store that the first one's poison may have hidden.

        An integer's poison may be the right value. Any poison is lost if the launch began with
        autotuning, whose trials write to the real outputs. Where the memory cap has no room for a
        second launch, the next real one has a sound poison.
        """
        fresh = [item.value for item in self.kept if item.variable.fresh]
        if all(map(takes_nan, fresh)) and not (fresh and self.check.was_autotuned):
            return None
        # The other half is for the verdict on that launch.
        room = self.check.memory_cap // 2
        names = list(self.arguments) if self.bytes_to_repeat <= room else self.written()
        if bytes_to_copy([self.arguments[name] for name in names], self._margin) > room:
            return None
        again = self.check.launch(self._copied(names), 1 - self.filler)
        if all(map(_is_stored_alike, self.actual, again)):
            return None
        return replace(self, actual=again, filler=1 - self.filler)

    @property
    def _margin(self) -> int | None:
        return None if any(item.variable.whole_storage for item in self.kept) else MARGIN

    def written(self) -> list[str]:
        """The arguments that the launch may write, with those that share their storages."""
        site, *others = self.check.sites
        read_only = {
            variable.name
            for variable in self.check.unit.variables
            if not (others or variable.after)
            and variable.step == site.index
            and variable.position not in site.written
        }
        groups = by_storage(self.arguments)
        return [name for group in groups if not read_only.issuperset(group) for name in group]

    def _copied(self, names: Sequence[str]) -> Arguments:
        """The arguments, with copies in place of these."""
        copies = copy_values([self.arguments[name] for name in names], margin=self._margin)
        return self.arguments | dict(zip(names, copies, strict=True))


def _stand_in(variable: Variable, names: dict[str, Any]) -> Any:
    if not variable.dtype:
        return names[variable.name]
    size, stride = ([eval(n, names) for n in shape] for shape in (variable.size, variable.stride))
    dtype = getattr(torch, variable.dtype.removeprefix("torch."))
    return torch.empty_strided(size, stride, dtype=dtype, device=names["DEVICE"]).zero_()


def _is_stored_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Atomic additions need not repeat, so of floats only the places of the NaNs are compared."""
    if takes_nan(first):
        return not has_nan([second]) or torch.equal(plain(first).isnan(), plain(second).isnan())
    return _same_bits(first, second)


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.resolve_conj().resolve_neg()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return tensor.view(_INTEGERS[tensor.element_size()])

    return torch.equal(bits(first), bits(second))

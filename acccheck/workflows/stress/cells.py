"""Lists what `acccheck stress` tries: every distribution, at the recorded shape and at others."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.copies import has_memory, overlap, storage_key
from ...dumps.kernel_dump import LoadedDump
from . import distributions
from .roles import tied_to_shape

# The lanes of AVX2 and of AVX-512 in float32, for kernels that name no block size.
_VECTORS = (8, 16)
# An edge beyond this would take more time than it is likely to repay.
_MAX_BLOCK = 1024


@dataclass(frozen=True)
class StressCell:
    """One launch to try, and one cell of the table: a distribution of values at one shape."""

    distribution: str
    symbol: str = ""  # the size that differs from the recorded one
    size: int = 0

    @property
    def shape(self) -> str:
        return f"{self.symbol} = {self.size}" if self.symbol else distributions.RECORDED

    @property
    def file_name(self) -> str:
        shape = f"_{self.symbol}_{self.size}" if self.symbol else ""
        return f"data_stress_{self.distribution}{shape}.pth"


def cells_of(dumped: LoadedDump) -> list[StressCell]:
    """The cells of the table, row by row. Only one symbolic size changes at a time."""
    shapes = [("", 0)]
    if not why_one_shape(dumped):
        recorded = dumped.sizes
        shapes += [(s, n) for s in recorded for n in _sizes(dumped) if n != recorded[s]]
    return [StressCell(name, *shape) for shape in shapes for name in distributions.NAMES]


def why_one_shape(dumped: LoadedDump) -> str:
    """Why the kernel can run only at its recorded shape; empty if it can run at others."""
    variables = dumped.dump.unit.variables
    if not dumped.sizes:
        return "it was compiled for fixed shapes; with dynamic=True it would take others"
    if any(variable.dtype == "workspace" or variable.whole_storage for variable in variables):
        return "it uses memory whose size the dump has no recipe for"
    if tied_to_shape(dumped):
        return "some of its arguments hold counts that follow from the shape"
    tensors = [value for value in dumped.snapshot.arguments.values() if has_memory(value)]
    for index, first in enumerate(tensors):
        if any(storage_key(first) == storage_key(t) and overlap(first, t) for t in tensors[:index]):
            return "its arguments overlap, in a way that the dump has no recipe for"
    return ""


def _sizes(dumped: LoadedDump) -> list[int]:
    """Sizes at and beside the edges of the kernel's blocks, where masks and tails go wrong."""
    configs = (source.config for source in dumped.dump.sources)
    blocks = {n for config in configs for name, n in config.items() if "BLOCK" in name}
    usable = [n for n in blocks if 2 < n <= _MAX_BLOCK] or _VECTORS
    edges = {n + step for n in usable for step in (-1, 0, 1)}
    return sorted({1, 3, 2 * max(usable) + 1, *edges})

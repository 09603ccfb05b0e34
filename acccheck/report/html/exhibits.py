"""What a failure's dump adds to the page: heat maps of the wrong elements, and listings of code.

The folder may be gone, damaged or someone else's, so nothing in it is run, and whatever cannot be
read becomes a sentence on the page.
"""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from torch import Tensor

from ...base.comparing import plain, same
from ...base.errors import InputError
from ...base.log import printable
from ...base.sources import shorten
from ...dumps import kernel_dump
from ...plan import Op
from ...replay.graph_replay import read_index
from ...snapshot import Snapshot
from ...trace import printer
from ..records import Failure, FailureKind

# A cell is at least a pixel in a column of the page.
MAX_ROWS, MAX_COLUMNS = 128, 256
# Each cell that is not right adds its values to the page. A map with more gets coarser.
_MAX_LIT = 4096
# A cell's digit: 0 is right; 1 is off by under 1e-6, and each level up is ten times that, to 8,
# which is off by 1 or more; 9 is a NaN or an infinity on one side only.
_SMALLEST, _LEVELS, _NOT_FINITE = -6, 8, 9


@dataclass(frozen=True)
class HeatMap:
    """An output as a matrix of `height` by `width`; a cell shows the worst element of a block."""

    shape: list[int]
    height: int
    width: int
    block: tuple[int, int]
    cells: list[str]  # a string of digits for each row
    # For each cell that is not right, as "row,column": its worst element's flat index, and in text
    # that element's value, eager's, and the gap between them.
    worst: dict[str, tuple[int, str, str, str]]


def heat_map(actual: Tensor, expected: Tensor, wrong: int) -> HeatMap:
    """A snapshot has no mask, so the `wrong` elements furthest from eager's stand for it."""
    actual, expected = plain(actual), plain(expected)
    got, wanted = actual.flatten(), expected.flatten()
    levels = _levels(got, wanted, wrong)
    height, width = _matrix(list(actual.shape))
    block = math.ceil(height / MAX_ROWS), math.ceil(width / MAX_COLUMNS)
    matrix = torch.nn.functional.pad(levels, (0, height * width - len(levels))).view(height, width)
    while True:
        pooled, places = torch.nn.functional.max_pool2d(
            matrix[None], block, ceil_mode=True, return_indices=True
        )
        if pooled.count_nonzero() <= _MAX_LIT:
            break
        block = min(height, 2 * block[0]), min(width, 2 * block[1])
    cells = ["".join(map(str, row)) for row in pooled[0].int().tolist()]
    lit = places[pooled > 0]
    values = (own.tolist() for own in (pooled[0].nonzero(), lit, got[lit], wanted[lit]))
    worst = {
        f"{down},{across}": (at, _text(own, 7), _text(eagers, 7), _text(abs(own - eagers), 3))
        for (down, across), at, own, eagers in zip(*values, strict=True)
    }
    return HeatMap(list(actual.shape), height, width, block, cells, worst)


def _text(number: float, digits: int) -> str:
    return f"{number:.{digits}g}" if isinstance(number, float) else str(number)


def _levels(actual: Tensor, expected: Tensor, wrong: int) -> Tensor:
    got, wanted = actual.double(), expected.double()
    size = wanted.abs().nan_to_num(0, 0, 0)
    # The mean keeps rounding noise on an element near zero from outranking a real error.
    error = (got - wanted).abs() / (size + (size.mean().item() or 1))
    equal = same(actual, expected)
    error = error.nan_to_num(math.inf, math.inf).masked_fill_(equal, -1)
    threshold = error.kthvalue(min(max(len(error) - wrong + 1, 1), len(error))).values
    # The fraction of a level only tells which element of a cell is the worst.
    levels = (error.clamp(min=0).log10() - _SMALLEST + 2).clamp(1, _LEVELS + 0.9).float()
    levels.masked_fill_(~(got.isfinite() & wanted.isfinite()), _NOT_FINITE)
    return levels.masked_fill_(equal | (error < threshold), 0)


def _matrix(shape: list[int]) -> tuple[int, int]:
    """The last dimension runs across. A vector is wrapped at a power of two, as blocks are."""
    sizes, elements = [size for size in shape if size != 1], math.prod(shape)
    if len(sizes) > 1:
        return elements // sizes[-1], sizes[-1]
    width = min(elements, 2 ** math.ceil(math.log2(2 * math.sqrt(elements))))
    return math.ceil(elements / width), width


# A fused C++ kernel can run to many thousands of lines; the dump has them all.
_MAX_LINES, _MAX_WIDTH = 400, 1000


class Listing:
    """Coloured code of bounded length. Each line comes with whether it is marked as a suspect."""

    def __init__(
        self, title: str, lines: Sequence[str], marked: Collection[int] = (), lexer: str = "python"
    ) -> None:
        start = max(0, min(min(marked, default=0) - _MAX_LINES // 2, len(lines) - _MAX_LINES))
        shown = [printable(line.expandtabs(4)[:_MAX_WIDTH]) for line in lines[start:][:_MAX_LINES]]
        language = get_lexer_by_name(lexer, stripnl=False)
        # Pygments escapes the text, and closes its tags at the end of each line.
        coloured = highlight("\n".join(shown), language, HtmlFormatter(nowrap=True)).splitlines()
        self.lines = [(Markup(html), at in marked) for at, html in enumerate(coloured, start)]
        self.title, self.omitted = title, len(lines) - len(shown)


# A heat map takes about ten times its output's bytes while it is made.
_MAX_SNAPSHOT_BYTES, _MAX_MAPS = 2**29, 3


class Exhibits:
    """All that the dump of one failure shows. `missing` says what it could not show, and why."""

    def __init__(self, failure: Failure, folder: Path | None) -> None:
        self.listings: list[Listing] = []
        self.maps: dict[int, HeatMap] = {}  # by place in `Failure.mismatches`
        self.missing: list[str] = []
        code = _graphs if failure.level == "graph" else _kernel
        with self._attempt("code"):
            self.listings += code(failure, _inside(folder, failure.script).parent)
        with self._attempt("heat map"):
            self.maps.update(_maps(failure, _inside(folder, failure.snapshot)))

    @contextlib.contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.missing.append(f"No {what}: {error}.")
        except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            self.missing.append(f"No {what}: the dump is damaged ({error!r}).")


def _inside(folder: Path | None, name: str | None) -> Path:
    if not (folder and name):
        raise InputError("nothing was saved for this failure")
    if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise InputError(f"{name} is outside the run's folder")
    if not path.is_file():
        raise InputError(f"{name} is missing")
    return path


def _maps(failure: Failure, path: Path) -> Iterator[tuple[int, HeatMap]]:
    if path.stat().st_size > _MAX_SNAPSHOT_BYTES:
        raise InputError(f"{path.name} is over {_MAX_SNAPSHOT_BYTES >> 20} MB")
    snapshot = Snapshot.load(path)
    if not snapshot.expected:
        raise InputError(f"{path.name} was saved without eager's results")
    labels = read_index(path.parent)["facts"]["labels"] if failure.level == "graph" else None
    for at, mismatch in enumerate(failure.mismatches[:_MAX_MAPS]):
        output = mismatch["output"] if labels is None else labels.index(mismatch["label"])
        actual, expected = snapshot.actual[output], snapshot.expected[output]
        tensors = torch.is_tensor(actual) and torch.is_tensor(expected)
        if tensors and actual.shape == expected.shape and actual.numel() and mismatch["mismatched"]:
            yield at, heat_map(actual, expected, mismatch["mismatched"])


def _kernel(failure: Failure, folder: Path) -> Iterator[Listing]:
    described = kernel_dump.read(folder)
    part = described.unit.slice
    guilty = _guilty(failure, part.ops)
    yield _users_lines(part.ops, guilty)
    lines = [f"{op.name} = {op.call}" for op in part.ops] + [f"return {', '.join(part.outputs)}"]
    marked = [at for at, op in enumerate(part.ops) if op in guilty]
    yield Listing("FX slice, the reference", lines, marked)
    lines = []
    for source in described.sources:
        comment = "//" if source.definition.backend == "cpp" else "#"
        config = ", ".join(f"{name}={value}" for name, value in source.config.items())
        lines += [f"{comment} {config or source.name}"]
        lines += source.definition.body.strip("\n").splitlines()
    cpp = any(source.definition.backend == "cpp" for source in described.sources)
    yield Listing("Kernel", lines or described.unit.launch, lexer="cpp" if cpp else "python")


def _guilty(failure: Failure, ops: Sequence[Op]) -> list[Op]:
    """Those that were singled out, or else the ops of the failure's line."""
    if suspects := [op for op in ops if op.name in failure.details.get("suspects", ())]:
        return suspects
    return [op for op in ops if failure.source and op.source.endswith(failure.source)]


def _users_lines(ops: Sequence[Op], guilty: Sequence[Op]) -> Listing:
    lines: list[str] = []
    marked = []
    for source, op in {op.source: op for op in ops if op.source}.items():
        lines += [""] * bool(lines) + [f"# {shorten(source)}"]
        lines += [f"# in {op.module}"] * bool(op.module)
        if any(source == other.source for other in guilty):
            marked.append(len(lines))
        lines.append(op.code)
    return Listing("Your code", lines or ["# no line of yours is recorded"], marked)


def _graphs(failure: Failure, folder: Path) -> Iterator[Listing]:
    """The last right graph and the first wrong one, from the dump's text: no op is looked up.

    Where no change of the graph is to blame, there is one graph, with the guilty op marked.
    """
    traces = {name: trace["steps"] for name, trace in read_index(folder)["traces"].items()}
    names = ["before", "after"] if {"before", "after"} <= traces.keys() else list(traces)[-2:]
    changed = _changed_steps(traces[names[0]], traces[names[-1]])
    if failure.kind is FailureKind.NOT_FINITE or not any(changed):
        steps = traces[names[0]]
        on_line = [at for at, step in enumerate(steps) if step["origin"][1] == failure.source]
        guilty = [at for at in on_line if steps[at]["op"] in failure.ops] or on_line
        yield Listing("The graph", list(map(_statement, steps)), guilty)
        return
    for name, marked in zip(names, changed, strict=True):
        title = f"Graph {name} the culprit" if name in ("before", "after") else f"Graph at {name}"
        yield Listing(title, list(map(_statement, traces[name])), marked)


def _changed_steps(before: list[Any], after: list[Any]) -> tuple[set[int], set[int]]:
    """The positions of the steps that each graph has and the other lacks."""
    matcher = difflib.SequenceMatcher(None, _comparable(before), _comparable(after), autojunk=False)
    old, new = set(range(len(before))), set(range(len(after)))
    for in_old, in_new, size in matcher.get_matching_blocks():
        old.difference_update(range(in_old, in_old + size))
        new.difference_update(range(in_new, in_new + size))
    return old, new


def _comparable(steps: list[Any]) -> list[str]:
    """Two graphs number their values differently, so a value goes by the op that makes it."""
    makers = {
        name: f"{step['op']} of {step['origin'][0]}" for step in steps for name in step["results"]
    }

    def spell(value: Any) -> str | None:
        name = value.get("ref") if isinstance(value, dict) else None
        return makers[name] if name and name in makers else _tagged(value)

    return [printer.call(step["op"], step["args"], step["kwargs"], spell) for step in steps]


def _statement(step: dict[str, Any]) -> str:
    call = printer.call(step["op"], step["args"], step["kwargs"], _tagged)
    results = ", ".join(name or "_" for name in step["results"])
    return f"{results} = {call}" if results else call


def _tagged(value: Any) -> str | None:
    """A dump stores a name, a dtype or a float as a one-entry dict, such as `{"ref": "add_1"}`."""
    return " ".join(map(str, value.values())) if isinstance(value, dict) else None

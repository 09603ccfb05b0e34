"""What a failure's folder adds to the page. The folder may be gone, damaged or someone else's."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base.errors import InputError
from ...base.sources import shorten
from ...dumps import kernel_dump
from ...plan import Op
from ..records import Failure
from .listing import Listing, listing

if TYPE_CHECKING:
    from .heatmap import HeatMap

# A heat map takes about ten times its output's bytes while it is made.
_MAX_SNAPSHOT_BYTES = 2**29
_MAX_MAPS = 3


@dataclass
class Exhibits:
    listings: list[Listing] = field(default_factory=list)
    maps: dict[int, HeatMap] = field(default_factory=dict)  # by place in `Failure.mismatches`
    missing: list[str] = field(default_factory=list)


def gather(failure: Failure, folder: Path | None) -> Exhibits:
    exhibits = Exhibits()

    def attempt(what: str, name: str | None, add: Callable[[Path], None]) -> None:
        try:
            add(_inside(folder, name))
        except InputError as error:
            exhibits.missing.append(f"No {what}: {error}.")
        except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            exhibits.missing.append(f"No {what}: the dump is damaged ({error!r}).")

    if failure.level == "program":
        return exhibits
    code = _graphs if failure.level == "graph" else _kernel
    attempt("code", failure.script, lambda at: exhibits.listings.extend(code(failure, at.parent)))
    attempt("heat map", failure.snapshot, lambda at: exhibits.maps.update(_maps(failure, at)))
    return exhibits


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
    import torch

    from ...snapshot import Snapshot
    from .heatmap import heat_map

    snapshot = Snapshot.load(path)
    if not snapshot.expected:
        raise InputError(f"{path.name} was saved without eager's results")
    labels = _index(path.parent)["facts"]["labels"] if failure.level == "graph" else None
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
    yield listing("FX slice, the reference", "python", lines, marked)
    lines = []
    for source in described.sources:
        comment = "//" if source.definition.backend == "cpp" else "#"
        config = ", ".join(f"{name}={value}" for name, value in source.config.items())
        lines += [f"{comment} {config or source.name}"]
        lines += source.definition.body.strip("\n").splitlines()
    cpp = any(source.definition.backend == "cpp" for source in described.sources)
    yield listing("Kernel", "cpp" if cpp else "python", lines or described.unit.launch)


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
    return listing("Your code", "python", lines or ["# no line of yours is recorded"], marked)


def _graphs(failure: Failure, folder: Path) -> Iterator[Listing]:
    """The last right graph and the first wrong one, from the dump's text: no op is looked up."""
    traces = _index(folder)["traces"]
    names = ["before", "after"] if {"before", "after"} <= traces.keys() else list(traces)[-2:]
    changed = _changed_steps(*(traces[name]["steps"] for name in names)) if len(names) > 1 else ()
    for side, name in enumerate(names):
        steps, line = traces[name]["steps"], failure.source or ""
        on_line = [at for at, step in enumerate(steps) if step["origin"][1] == line]
        marked = changed[side] if any(changed) else on_line
        title = f"Graph {name} the culprit" if name in ("before", "after") else f"Graph at {name}"
        yield listing(title, "python", [_statement(step) for step in steps], marked)


def _changed_steps(before: list[Any], after: list[Any]) -> tuple[list[int], list[int]]:
    """The positions of the steps that each graph has and the other lacks."""
    old, new = _comparable(before), _comparable(after)
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    changed = [block for block in blocks if block[0] != "equal"]
    return (
        [at for _, start, end, _, _ in changed for at in range(start, end)],
        [at for _, _, _, start, end in changed for at in range(start, end)],
    )


def _comparable(steps: list[Any]) -> list[str]:
    """Two graphs number their values differently, so a value goes by the op that makes it."""
    makers = {
        name: f"{step['op']} of {step['origin'][0]}" for step in steps for name in step["results"]
    }

    def spell(value: Any) -> str | None:
        name = value.get("ref") if isinstance(value, dict) else None
        return makers[name] if name and name in makers else _tagged(value)

    from ...trace import printer

    return [printer.call(step["op"], step["args"], step["kwargs"], spell) for step in steps]


def _index(folder: Path) -> dict[str, Any]:
    from ...replay.graph_dump import read_index

    return read_index(folder)


def _statement(step: dict[str, Any]) -> str:
    from ...trace import printer

    call = printer.call(step["op"], step["args"], step["kwargs"], _tagged)
    results = ", ".join(name or "_" for name in step["results"])
    return f"{results} = {call}" if results else call


def _tagged(value: Any) -> str | None:
    """A dump stores a name, a dtype or a float as a one-entry dict, such as `{"ref": "add_1"}`."""
    return " ".join(map(str, value.values())) if isinstance(value, dict) else None

"""The names of the files in a dump's folder. Stored dumps have them, so they never change."""

from __future__ import annotations

import re
from pathlib import Path

from .errors import InputError

# Every dump has a script, and beside it the part of acccheck that the script imports.
SCRIPT, SUPPORT, CHECKSUMS = "replay.py", "replay_support", "checksums.json"
# What the script holds, as data: for a kernel, and for a graph.
UNIT, GRAPHS = "unit.json", "graphs.json"
# The snapshot of a launch that is not known to be wrong.
FIRST_LAUNCH = "data.pth"
# The Dynamo graph in which the failure happened, and that graph's inputs.
DYNAMO_GRAPH, DYNAMO_INPUTS = "surroundings.json", "surroundings.pth"


def failure_name(invocation: int | str) -> str:
    return f"data_fail_{invocation}.pth"


def is_graph_dump(path: Path) -> bool:
    """`path` is a dump's folder, or a file in it."""
    return ((path if path.is_dir() else path.parent) / GRAPHS).is_file()


def find_snapshot(folder: Path, given: str | None = None) -> Path:
    """Returns the named snapshot, or else the folder's first failure, or else its first launch."""
    if given is not None:
        # Every dump has files of the same names, so a bare name means the folder's own.
        bare = Path(given).name == given and (folder / given).exists()
        return folder / given if bare else Path(given)
    failures = {
        int(match[1]): path
        for path in folder.iterdir()
        if (match := re.fullmatch(r"data_fail_(\d+)\.pth", path.name))
    }
    if failures:
        return failures[min(failures)]
    if not (folder / FIRST_LAUNCH).exists():
        raise InputError(f"there is no data_fail_N.pth or {FIRST_LAUNCH} in {folder}")
    return folder / FIRST_LAUNCH

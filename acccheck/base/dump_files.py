"""The files of a dump's folder, and how damage in them is found before anything is run.

Stored dumps have these names, so they never change. A damaged dump must never give a verdict: an
empty `replay.py` would exit 0, a cut one 1, and a snapshot with flipped bytes would be judged like
any other. The files that only programs read carry checksums, unless the dump is an old one. The
scripts are there to be edited, so they only have to be complete Python.

This file travels with a dump, and needs only the standard library.
"""

from __future__ import annotations

import ast
import re
import zipfile
import zlib
from pathlib import Path

from .errors import InputError
from .formats import decoding, parse_json, read_bytes, reading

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


_GRAPH_SCRIPTS = ("eager.py", "before.py", "after.py")
_CHECKSUM_AT_END = re.compile(rb'(.*),"checksum":"(\w*)"}\n', re.DOTALL)


def checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


def with_checksum(text: str) -> str:
    """A JSON object with one more key, `checksum`, which covers all the text before it."""
    body = text.rstrip().removesuffix("}")
    return f'{body},"checksum":"{checksum(body.encode())}"}}\n'


def require_whole(folder: Path) -> None:
    """Raises InputError for the first damaged file. Snapshots are checked as they are loaded."""
    for name in (UNIT, GRAPHS, DYNAMO_GRAPH):
        _require_description(folder / name)
    if (folder / SCRIPT).exists():
        require_runnable(folder / SCRIPT)


def require_runnable(script: Path) -> None:
    """The part of `require_whole` that `python replay.py` depends on."""
    folder = script.parent
    calls = (node.func for node in ast.walk(_parsed(script)) if isinstance(node, ast.Call))
    if not {getattr(f, "attr", getattr(f, "id", "")) for f in calls} & {"main", "judge"}:
        raise InputError(f"{script} is cut short: it ends before the call of `main`")
    _require_description(folder / GRAPHS)
    for path in (folder / name for name in _GRAPH_SCRIPTS):
        if path.exists() and not any(isinstance(n, ast.Return) for n in ast.walk(_parsed(path))):
            raise InputError(f"{path} is cut short: it ends before its graph returns")
    _require_support(folder / SUPPORT)


def require_archive(path: Path) -> None:
    """Checks the CRC of each record in a file of `torch.save`, which `torch.load` does not."""
    with reading(path):
        file = path.open("rb")
    try:
        with file, zipfile.ZipFile(file) as archive:
            # The CRC is zero after torch.serialization.set_crc32_options(False).
            for entry in (entry for entry in archive.infolist() if entry.CRC):
                with archive.open(entry) as record:
                    while record.read(1 << 20):
                        pass
    except Exception as error:  # zipfile raises many kinds for a bad header
        raise InputError(f"{path} is damaged ({error})") from None


def _require_description(path: Path) -> None:
    if not path.exists():
        return
    data = read_bytes(path)
    if (found := _CHECKSUM_AT_END.fullmatch(data)) and checksum(found[1]).encode() != found[2]:
        raise InputError(
            f"{path} is damaged: its checksum does not match. If you changed it on purpose, "
            'delete its "checksum" key'
        )
    parse_json(data, path)


def _require_support(package: Path) -> None:
    if not (package / CHECKSUMS).exists():
        for path in (package / "__init__.py", *sorted(package.rglob("*.py"))):
            if not _parsed(path).body:
                raise InputError(f"{path} is damaged: it is empty")
        return
    with decoding(listing := package / CHECKSUMS):
        checksums = parse_json(read_bytes(listing), listing).items()
    for name, recorded in checksums:
        if checksum(read_bytes(package / name)) != recorded:
            raise InputError(
                f"{package / name} is damaged: its checksum does not match. If you changed it on "
                f"purpose, delete {listing}"
            )


def _parsed(path: Path) -> ast.Module:
    source = read_bytes(path)
    try:
        return ast.parse(source, path.name)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None

"""`data.pth` and `data_fail_N.pth`: the arguments of a launch, and what came of them."""

from __future__ import annotations

import os
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .base import copies
from .base.copies import has_memory, span, storage_key
from .base.dump_files import require_archive
from .base.errors import InputError
from .base.formats import FileFormat, atomic, decoding, reading

if TYPE_CHECKING:
    from .verdict import Verdict

FORMAT = FileFormat("a snapshot", 1)
_KIND = "acccheck snapshot"
# Well above any one kernel's arguments on today's largest GPUs.
MAX_BYTES = 256 * 2**30
# A kernel that strays outside an argument should find the same neighbours in the replay.
MARGIN = 2**16
# A larger file is mapped instead of read, so that only the pages in use take memory.
_MAX_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class Snapshot:
    """One launch, as `replay.py` needs it: its arguments, and optionally its results.

    Saving copies nothing on the CPU, and one storage at a time from a GPU. The bytes of an output
    are stored once: the argument that receives it, one of `fresh`, shares them with `actual`.
    """

    name: str  # of the kernel or graph
    invocation: int
    arguments: dict[str, Any]  # tensors and numbers, as they were before the launch
    actual: tuple[Any, ...] = ()
    expected: tuple[Any, ...] = ()
    whole_storage: bool = False  # whether an argument is read beyond its own elements
    # The arguments that were on the CPU; None if those are the ones that are now.
    # The others go to the device that a replay runs on.
    on_cpu: frozenset[str] | None = None
    # The arguments that the launch only writes. They may hold its results.
    fresh: frozenset[str] = frozenset()
    # For each wrong output, the position of its worst element; empty if its form is wrong.
    worst: dict[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Roughly the bytes that `save` writes."""
        memory = self._memory()
        results = filter(has_memory, (*self.actual, *self.expected))
        apart = [value for value in results if memory.in_place(value) is None]
        return sum(map(len, memory.blocks)) + sum(value.nbytes for value in apart)

    def with_results(self, actual: Sequence[Any], verdict: Verdict | None) -> Snapshot:
        """The same launch, with what the kernel gave and what the verdict says of it."""
        worst = {
            wrong.output: wrong.samples[0].position if wrong.samples else ()
            for wrong in (() if verdict is None else verdict.mismatches)
        }
        expected = () if verdict is None else verdict.expected
        return replace(self, actual=tuple(actual), expected=expected, worst=worst)

    def save(self, path: str | os.PathLike[str]) -> None:
        memory = self._memory()
        data = {
            "kind": _KIND,
            "format": FORMAT.version,
            "name": self.name,
            "invocation": self.invocation,
            "whole_storage": self.whole_storage,
            "on_cpu": sorted(self._host_names()),
            "fresh": sorted(self.fresh),
            "worst": self.worst,
            "arguments": {name: memory.describe(value) for name, value in self.arguments.items()},
            "memory": [_TensorOnBlock(b, torch.uint8, 0, (len(b),), (1,)) for b in memory.blocks],
            "actual": [memory.in_place(value) or _compact(value) for value in self.actual],
            "expected": [memory.in_place(value) or _compact(value) for value in self.expected],
        }
        with atomic(Path(path)) as file:
            try:
                torch.save(data, file)
            except RuntimeError as error:
                # torch reports a full disk as a failure of its zip writer.
                raise (error.__context__ or error) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """All tensors are on the CPU; see `arguments_on`."""
        path = Path(path)
        data = _read(path)
        with decoding(path):
            arguments = {k: _rebuild(v, data["memory"]) for k, v in data["arguments"].items()}
            return cls(
                name=str(data["name"]),
                invocation=int(data["invocation"]),
                arguments=arguments,
                actual=tuple(data["actual"]),
                expected=tuple(data["expected"]),
                whole_storage=bool(data["whole_storage"]),
                on_cpu=frozenset(data["on_cpu"]),
                fresh=frozenset(data.get("fresh", ())),
                worst={int(at): tuple(place) for at, place in data.get("worst", {}).items()},
            )

    def arguments_on(self, device: torch.device | str, *, copy: bool = True) -> dict[str, Any]:
        """A copy of the arguments for one launch to overwrite, with its outputs poisoned.

        Without `copy` they are only for reading, and those that are in place stay as they are.
        """
        placed = dict(self.arguments)
        for place, on_cpu in (("cpu", True), (device, False)):
            if copy or torch.device(place).type != "cpu":
                names = [name for name in placed if (name in self._host_names()) == on_cpu]
                values = copies.copy_values(
                    [placed[name] for name in names], device=place, margin=None
                )
                placed.update(zip(names, values, strict=True))
        for name in self.fresh if copy else ():
            copies.poison(placed[name])
        return placed

    def _host_names(self) -> frozenset[str]:
        if self.on_cpu is not None:
            return self.on_cpu
        return frozenset(n for n, v in self.arguments.items() if torch.is_tensor(v) and v.is_cpu)

    def _memory(self) -> _Memory:
        return _Memory(self.arguments, None if self.whole_storage else MARGIN)


@dataclass(frozen=True)
class _TensorOnBlock:
    """Is saved as a tensor on a block of bytes: torch.save refuses aliases of different dtypes."""

    block: torch.UntypedStorage
    dtype: torch.dtype
    offset: int
    size: Sequence[int]
    stride: Sequence[int]

    def __reduce__(self) -> tuple[Any, ...]:
        # The two values after the layout are `requires_grad` and the backward hooks.
        layout = self.offset, self.size, self.stride
        arguments: Any = self.block, *layout, False, OrderedDict(), self.dtype
        return torch._utils._rebuild_tensor_v3, arguments


class _Memory:
    """The parts of storages that go into the file. Each block is a view, on its own device."""

    def __init__(self, arguments: dict[str, Any], margin: int | None) -> None:
        self.blocks: list[torch.UntypedStorage] = []
        # By storage: the index, the start and the end of each of its blocks.
        self._places: defaultdict[object, list[tuple[int, int, int]]] = defaultdict(list)
        for group in copies.by_storage(arguments):
            tensors = list(group.values())
            self._add(tensors[0], *copies.extent(tensors, margin))

    def describe(self, argument: Any) -> Any:
        if (found := self._find(argument)) is None:
            return _compact(argument)
        return {"memory": found[0], "offset": found[1], **copies.description(argument)}

    def in_place(self, result: Any) -> _TensorOnBlock | None:
        """If a result can be saved as it lies, a block holds it from now on."""
        if not (has_memory(result) and result.numel()) or result.is_conj() or result.is_neg():
            return None
        start, end = span(result)
        if self._find(result) is None and end - start <= result.nbytes:
            self._add(result, start, end)
        if (found := self._find(result)) is None:
            return None
        block, offset = self.blocks[found[0]], found[1]
        return _TensorOnBlock(block, result.dtype, offset, tuple(result.shape), result.stride())

    def _add(self, tensor: torch.Tensor, start: int, end: int) -> None:
        block = tensor.untyped_storage()[start:end]
        # torch.save brings one storage at a time to the host. This makes it load there, too.
        block._fake_device = "cpu"
        self._places[tensor.device, storage_key(tensor)].append((len(self.blocks), start, end))
        self.blocks.append(block)

    def _find(self, value: Any) -> tuple[int, int] | None:
        """The block that holds a tensor, and the tensor's offset in it."""
        if not has_memory(value):
            return None
        (first, last), item = span(value), value.element_size()
        for index, start, end in self._places[value.device, storage_key(value)]:
            if not value.numel():
                return index, 0
            if start <= first and last <= end and (first - start) % item == 0:
                return index, (first - start) // item
        return None


def _rebuild(value: Any, blocks: list[torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    layout = dict(value)
    memory = blocks[layout.pop("memory")]
    last = sum((n - 1) * step for n, step in zip(value["size"], value["stride"], strict=True))
    if all(value["size"]) and (value["offset"] + last + 1) * value["dtype"].itemsize > len(memory):
        raise ValueError("a tensor reaches beyond its memory")
    return copies.tensor_on(memory, **layout)


def _compact(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    value = value.to_dense() if value.is_mkldnn else value.detach()
    return value.to("cpu", copy=True).resolve_conj().resolve_neg()


def _read(path: Path) -> dict[str, Any]:
    with reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise InputError(f"{path} is truncated, or is not a snapshot of acccheck") from None
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than a snapshot may be ({MAX_BYTES >> 30} GB)")
    if size > path.stat().st_size:  # torch.save never compresses, and this could fill the memory
        raise InputError(f"{path} unpacks to more than its size, so it is no snapshot of acccheck")
    require_archive(path)
    try:
        data = torch.load(path, map_location="cpu", weights_only=True, mmap=size > _MAX_READ_BYTES)
    except Exception:
        raise InputError(f"{path} is damaged, or is not a snapshot of acccheck") from None
    if not isinstance(data, dict) or data.get("kind") != _KIND:
        raise InputError(f"{path} is not a snapshot of acccheck")
    return FORMAT.require(data, path)

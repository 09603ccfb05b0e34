"""`data.pth` and `data_fail_N.pth`: the arguments of a launch, and what came of them."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .copies import copy_values, description, has_memory, raw_bytes, storage_key, tensor_on
from .errors import InputError
from .files import atomic

FORMAT = 1
_KIND = "acccheck snapshot"
# Well above any one kernel's arguments on today's largest GPUs.
MAX_BYTES = 256 * 2**30
# A kernel that strays outside an argument should find the same neighbours in the replay.
MARGIN = 2**16


@dataclass(frozen=True)
class Snapshot:
    name: str  # of the kernel or graph
    invocation: int
    arguments: dict[str, Any]  # tensors and numbers, as they were before the launch
    actual: tuple[Any, ...] = ()
    expected: tuple[Any, ...] = ()
    whole_storage: bool = False  # whether an argument is read beyond its own elements
    # The arguments that were on the CPU; None if those are the ones that are now.
    # The others go to the device that a replay runs on.
    on_cpu: frozenset[str] | None = None

    @property
    def size(self) -> int:
        """Roughly the bytes that `save` writes."""
        values = (*self.arguments.values(), *self.actual, *self.expected)
        return sum(value.numel() * value.element_size() for value in values if has_memory(value))

    def save(self, path: Path) -> None:
        margin = None if self.whole_storage else MARGIN
        values = copy_values(list(self.arguments.values()), device="cpu", margin=margin)
        memory = _Memory()
        data = {
            "kind": _KIND,
            "format": FORMAT,
            "name": self.name,
            "invocation": self.invocation,
            "whole_storage": self.whole_storage,
            "on_cpu": sorted(self._host_names()),
            "arguments": dict(zip(self.arguments, map(memory.describe, values), strict=True)),
            "memory": memory.blocks,
            "actual": [_compact(value) for value in self.actual],
            "expected": [_compact(value) for value in self.expected],
        }
        with atomic(path) as file:
            try:
                torch.save(data, file)
            except RuntimeError as error:
                # torch reports a full disk as a failure of its zip writer.
                raise (error.__context__ or error) from None

    @classmethod
    def load(cls, path: Path) -> Snapshot:
        """All tensors are on the CPU; see `arguments_on`."""
        data = _read(path)
        try:
            return cls(
                name=str(data["name"]),
                invocation=int(data["invocation"]),
                arguments={
                    name: _rebuild(value, data["memory"])
                    for name, value in data["arguments"].items()
                },
                actual=tuple(data["actual"]),
                expected=tuple(data["expected"]),
                whole_storage=bool(data["whole_storage"]),
                on_cpu=frozenset(data["on_cpu"]),
            )
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged ({type(error).__name__}: {error})") from None

    def arguments_on(self, device: torch.device | str) -> dict[str, Any]:
        """A copy of the arguments for one launch to overwrite."""
        copies: dict[str, Any] = {}
        for place, on_cpu in (("cpu", True), (device, False)):
            names = [name for name in self.arguments if (name in self._host_names()) == on_cpu]
            values = copy_values([self.arguments[n] for n in names], device=place, margin=None)
            copies.update(zip(names, values, strict=True))
        return {name: copies[name] for name in self.arguments}

    def _host_names(self) -> frozenset[str]:
        if self.on_cpu is not None:
            return self.on_cpu
        return frozenset(n for n, v in self.arguments.items() if torch.is_tensor(v) and v.is_cpu)


class _Memory:
    """Tensors go as bytes and descriptions: torch.save refuses aliases of different dtypes."""

    def __init__(self) -> None:
        self.blocks: list[torch.Tensor] = []
        self._index: dict[int, int] = {}

    def describe(self, value: Any) -> Any:
        if not has_memory(value):
            return _compact(value)
        block = self._index.setdefault(storage_key(value), len(self.blocks))
        if block == len(self.blocks):
            self.blocks.append(raw_bytes(value, 0, value.untyped_storage().nbytes()))
        return {"memory": block, "offset": value.storage_offset(), **description(value)}


def _rebuild(value: Any, blocks: list[torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    layout = dict(value)
    memory = blocks[layout.pop("memory")]
    last = sum((n - 1) * step for n, step in zip(value["size"], value["stride"], strict=True))
    if all(value["size"]) and (value["offset"] + last + 1) * value["dtype"].itemsize > len(memory):
        raise ValueError("a tensor reaches beyond its memory")
    return tensor_on(memory, **layout)


def _compact(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    value = value.to_dense() if value.is_mkldnn else value.detach()
    return value.to("cpu", copy=True).resolve_conj().resolve_neg()


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise InputError(f"{path} is truncated, or is not a snapshot of acccheck") from None
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than a snapshot may be ({MAX_BYTES >> 30} GB)")
    if size > path.stat().st_size:  # torch.save never compresses, and this could fill the memory
        raise InputError(f"{path} unpacks to more than its size, so it is no snapshot of acccheck")
    try:
        data = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        raise InputError(f"{path} is damaged, or is not a snapshot of acccheck") from None
    if not isinstance(data, dict) or data.get("kind") != _KIND:
        raise InputError(f"{path} is not a snapshot of acccheck")
    if not isinstance(data.get("format"), int) or data["format"] > FORMAT:
        raise InputError(f"{path} has format {data.get('format')}; upgrade acccheck to read it")
    return data

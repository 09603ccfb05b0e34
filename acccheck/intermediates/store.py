"""Tensors on disk, one to a file. Most are the same at every stage, so content names a file."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..base.errors import InputError
from ..base.files import atomic
from ..base.integrity import require_archive
from .catalogue import ValueEntry

FOLDER = "tensors"
FULL = "not saved: ACCCHECK_MAX_DISK is used up"


class Allowance:
    """So many bytes, each of which `outer` must grant too."""

    def __init__(self, size: int, outer: Callable[[int], bool] = lambda size: True) -> None:
        self._left, self._outer = size, outer

    def __call__(self, size: int) -> bool:
        granted = size <= self._left and self._outer(size)
        self._left -= size * granted
        return granted


class Store:
    def __init__(self, folder: Path, reserve: Callable[[int], bool] = lambda size: True) -> None:
        """`folder` holds `values.json`. `reserve` tells whether so many bytes may be written."""
        self._folder, self._reserve = folder / FOLDER, reserve
        self._checked: set[Path] = set()

    def put(self, value: ValueEntry, tensor: Tensor) -> ValueEntry:
        """The value with its form, and with its file or the reason why it has none."""
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        dtype = str(dense.dtype).removeprefix("torch.")
        value = dataclasses.replace(value, shape=tuple(dense.shape), dtype=dtype)
        own = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
        digest = hashlib.sha256(f"{value.shape}{dtype}".encode())
        digest.update(own.view(-1).view(torch.uint8).numpy().data)
        path = self._folder / f"{digest.hexdigest()[:32]}.pth"
        if not path.exists():
            if not self._reserve(own.nbytes):
                return dataclasses.replace(value, file="", missing=FULL)
            self._folder.mkdir(exist_ok=True)
            with atomic(path) as file:
                torch.save(own, file)
        return dataclasses.replace(value, file=path.name, missing="")

    def get(self, value: ValueEntry) -> Tensor:
        """Mapped, so that only the pages in use take memory."""
        path = self._folder / Path(value.file).name
        if path not in self._checked:
            require_archive(path)
            self._checked.add(path)
        try:
            tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception:  # torch.load raises many kinds for a bad file
            raise InputError(f"{path} is damaged") from None
        if not isinstance(tensor, Tensor) or tuple(tensor.shape) != value.shape:
            raise InputError(f"{path} is not the tensor that the dump lists")
        return tensor

"""The anchors of a forward pass, kept for its backward in as little memory as can be.

The tensors that the compiled forward saved are alive anyway, so they are read from there. Eager
computes the rest again from those, and a library call then gives the very bits that it gave before.
Copies are kept only of what effects returned and, while there is room, of what kernels computed,
which spares the backward a replay of the whole residual stream.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...base.copies import has_memory, storage_key
from ...trace.dataflow import Dataflow
from ...trace.graph_trace import Form
from .draws import LoggedDraw
from .log import Logged, digest
from .segments import Known, unit_of


class _Entry(NamedTuple):
    real: Logged
    is_soft: bool
    is_served: bool
    is_same: bool  # as eager's own value


class CarryOver:
    def __init__(self, max_bytes: float) -> None:
        self.nodes = 0  # how many of a backward run's nodes are the forward's
        self.draws: dict[str, LoggedDraw] = {}
        self.given: set[str] = set()  # the values that the backward need not compute
        self._entries: dict[str, _Entry] = {}
        self._copies: dict[str, Tensor] = {}
        self._live: dict[str, Tensor] = {}
        self._forms: dict[str, Form] = {}
        self._ops: list[tuple[Any, ...]] = []
        self._claims: Counter[int] = Counter()  # how many values each logged tensor has replaced
        self._bytes_left = max_bytes

    @property
    def tensors(self) -> list[Tensor]:
        """The copies that it holds."""
        return list(self._copies.values())

    def again(self) -> CarryOver:
        """One with the same anchors, which a backward pass can use up while this one stays."""
        other = CarryOver(self._bytes_left)
        other.draws, other._ops = self.draws, self._ops
        other._entries, other._copies = dict(self._entries), dict(self._copies)
        return other

    def add(
        self, name: str, real: Logged, *, is_soft: bool, is_served: bool, is_same: bool = True
    ) -> None:
        assert real.tensor is not None
        self._entries[name] = _Entry(real.without_copy(), is_soft, is_served, is_same)
        self._claims[real.number] += 1
        if (is_served or real.sources is None) and name not in self._copies:
            self._copies[name] = real.tensor
            self._bytes_left -= real.form.nbytes
        while self._bytes_left < 0:
            # The residual stream is narrow, and so stays longest.
            largest = max(
                self._copies, key=lambda k: (not self._entries[k].is_served, self._copies[k].nbytes)
            )
            self._bytes_left += self._copies.pop(largest).nbytes

    def end_forward(self, flow: Dataflow, outputs: Sequence[Any]) -> None:
        """Drops the copies of saved tensors. The user may change an output, so its copy stays."""
        self._ops = [(node.op, node.makes) for node in flow.nodes]
        # Where one tensor has replaced two values, it may be only a neighbour of either.
        for name, entry in list(self._entries.items()):
            if not entry.is_same and self._claims[entry.real.number] > 1:
                del self._entries[name]
                self._copies.pop(name, None)
        returned = {storage_key(value) for value in outputs if has_memory(value)}
        for name in list(self._copies):
            live = self._entries[name].real.revisit()
            if live is not None and storage_key(live) not in returned:
                del self._copies[name]

    def match(self, flow: Dataflow) -> None:
        """Before the compiled backward runs. `flow` begins with the forward's nodes again."""
        same = (ours == (n.op, n.makes) for ours, n in zip(self._ops, flow.nodes, strict=False))
        self.nodes = next((at for at, is_same in enumerate(same) if not is_same), len(self._ops))
        self._forms = flow.forms
        names = {name for node in flow.nodes[: self.nodes] for name in node.makes}
        self._entries = {k: v for k, v in self._entries.items() if k in names}
        live = {name: entry.real.revisit() for name, entry in self._entries.items()}
        self._live = {name: tensor for name, tensor in live.items() if tensor is not None}
        served = {k for k, v in self._entries.items() if v.is_served and k in self._copies}
        self.given = served | self._live.keys()

    def keep_only(self, names: Sequence[str]) -> None:
        self._live = {name: self._live[name] for name in names if name in self._live}

    def protect(self, written: Sequence[Any]) -> None:
        """The backward reuses the memory of saved tensors, and eager may lag behind it."""
        storages = {storage_key(tensor) for tensor in written if has_memory(tensor)}
        for name in [k for k, tensor in self._live.items() if storage_key(tensor) in storages]:
            self._copies[name] = self._live.pop(name).clone()

    def take(self, name: str) -> Known | None:
        if name not in self.given:
            return None
        tensor = self._live.pop(name).clone() if name in self._live else self._copies.pop(name)
        return self._anchor(name, self._forms[name].holding(tensor))

    def as_before(self, known: Known) -> Known:
        """For a value that eager has computed again: the forward's anchor, if there was one."""
        entry, copy = self._entries.get(known.name), self._copies.pop(known.name, None)
        if entry is None or known.has_drifted:
            return known
        if copy is not None:  # the forward has judged this very tensor
            return self._anchor(known.name, Form.of(known.value).holding(copy), known.value)
        is_same = digest(known.value) == entry.real.digest
        return self._anchor(known.name, known.value) if is_same else known

    def differs(self, name: str, real: Logged) -> bool:
        return name not in self._entries or self._entries[name].real.digest != real.digest

    def _anchor(self, name: str, tensor: Tensor, replaced: Tensor | None = None) -> Known:
        is_soft = self._entries[name].is_soft
        return Known(
            name,
            tensor,
            is_soft=is_soft,
            replaced=replaced,
            unit=unit_of(tensor) if is_soft else 0.0,
        )

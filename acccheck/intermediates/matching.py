"""Which value of one stage is which of another. It goes by provenance, never by the numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .catalogue import INNER, INPUT, OUTPUT, RESULT, ValueEntry

# Two unrelated tensors of one size differ by 1.4 times either, as a norm. A guess is believed
# only well below that.
RELATED = 0.5
_Group = list[tuple[int, ValueEntry]]


def match(
    first: Sequence[ValueEntry],
    second: Sequence[ValueEntry],
    renamed: Mapping[str, str] | None = None,
) -> dict[int, int]:
    """From positions in `first` to those in `second`. `renamed` translates the first's names.

    Results are paired by the node that made them and the nodes that take them. The values on the
    way to a result are paired only where both stages compute it by the same ops.
    """
    renamed, pairs = renamed or {}, {}
    theirs = _groups(second, {})
    for key, ours in _groups(first, renamed).items():
        others = theirs.get(key, [])
        found = dict(_results(ours, others, renamed))
        for own, other in _same_ops(ours, others):
            if own not in found and other not in found.values():
                found[own] = other
        pairs.update(found)
    pairs.update(_parts_of_batches(first, second, pairs, renamed))
    back = {other: own for own, other in renamed.items()}
    inverse = {other: own for own, other in pairs.items()}
    return pairs | {own: other for other, own in _parts_of_batches(second, first, inverse, back)}


def is_guess(a: ValueEntry, b: ValueEntry, renamed: Mapping[str, str]) -> bool:
    """Whether a pair may be two different things, so that only a likeness shows it to be one.

    A node whose op went into another's kernel or library call is left with views and casts: of
    its result, as in a batch of matmuls, or of its operands, as in `addmm`.
    """
    return (a.shape, a.moved, renamed.get(a.node, a.node)) != (b.shape, b.moved, b.node)


def is_slice(part: Sequence[int], whole: Sequence[int]) -> bool:
    return len(part) == len(whole) and all(0 < p <= w for p, w in zip(part, whole, strict=True))


def _groups(
    values: Sequence[ValueEntry], renamed: Mapping[str, str]
) -> dict[tuple[bool, bool, str], _Group]:
    groups = defaultdict(list)
    for index, value in enumerate(values):
        at_edge = value.role in (INPUT, OUTPUT)
        name = value.name if at_edge else value.node
        groups[value.backward, at_edge, renamed.get(name, name)].append((index, value))
    return groups


def _results(ours: _Group, others: _Group, renamed: Mapping[str, str]) -> Iterator[tuple[int, int]]:
    """The best pairs first; of equal ones the later, since a node's result is its last value."""
    ours, others = ([pair for pair in group if pair[1].role != INNER] for group in (ours, others))
    ranked = []
    for own, a in ours:
        users = {renamed.get(user, user) for user in a.users}
        for other, b in others:
            shared = not users.isdisjoint(b.users)
            only = len(ours) == len(others) == 1 and not a.backward
            if a.role != RESULT or ((shared or only) and _may_be_one(a, b)):
                form = a.shape == b.shape, a.dtype == b.dtype
                ranked.append(
                    (
                        users == set(b.users),
                        shared,
                        form if _known(a, b) else (True, True),
                        own,
                        other,
                    )
                )
    taken: set[tuple[bool, int]] = set()
    for *_, own, other in sorted(ranked, reverse=True):
        if taken.isdisjoint(both := {(False, own), (True, other)}):
            taken |= both
            yield own, other


def _same_ops(ours: _Group, others: _Group) -> Iterator[tuple[int, int]]:
    ours, others = ([pair for pair in group if not pair[1].view] for group in (ours, others))
    if [a.op for _, a in ours] == [b.op for _, b in others]:
        for (own, a), (other, b) in zip(ours, others, strict=True):
            if a.shape == b.shape or not _known(a, b):
                yield own, other


def _parts_of_batches(
    values: Sequence[ValueEntry],
    others: Sequence[ValueEntry],
    pairs: Mapping[int, int],
    renamed: Mapping[str, str],
) -> list[tuple[int, int]]:
    """Batch fusion makes many results as one. Its slices are known only by the nodes they go to."""
    taken, found = set(pairs.values()), []
    parts = defaultdict(list)
    for at, b in enumerate(others):
        for user in (b.users or [b.node]) if b.view else ():
            parts[b.backward, user].append(at)
    for own, a in enumerate(values):
        if a.role == RESULT and not a.moved and own not in pairs:
            near = (at for user in a.users for at in parts[a.backward, renamed.get(user, user)])
            fitting = (at for at in near if at not in taken and _may_be_one(a, others[at]))
            if (other := next(fitting, None)) is not None:
                taken.add(other)
                found.append((own, other))
    return found


def _known(a: ValueEntry, b: ValueEntry) -> bool:
    return bool(a.dtype and b.dtype)


def _may_be_one(a: ValueEntry, b: ValueEntry) -> bool:
    return (
        not _known(a, b)
        or math.prod(a.shape) == math.prod(b.shape)
        or is_slice(a.shape, b.shape)
        or is_slice(b.shape, a.shape)
    )

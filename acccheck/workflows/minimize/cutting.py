"""Removes ops from a subject. Their results become inputs, with the values that eager gave."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

from ...plan import Op
from ...plan.slicing import ancestors, called_subgraphs
from ...plan.subject import NO_BACKWARD, Subject
from .evaluation import EagerFacts, evaluate


def only(subject: Subject, facts: EagerFacts, names: Collection[str]) -> Subject:
    """The subject with only the named ops, and those that they cannot do without.

    `facts` must be this subject's. Random ops always go, since compiled code draws other numbers.
    """
    spec = subject.spec
    kept = _with_containers(spec.ops, facts, set(names) - facts.random)
    read_inside = {used for op in spec.ops if op.name in kept for used in op.uses}
    read_outside = {used for op in spec.ops if op.name not in kept for used in op.uses}
    ends = (read_outside - read_inside - facts.effects) | set(spec.outputs)
    outputs = tuple(op.name for op in spec.ops if op.name in kept & ends & facts.tensors)
    ops = ancestors([op for op in spec.ops if op.name in kept], *outputs, *facts.effects)
    values = evaluate(subject, {op.name for op in ops}).taken
    with_grad = tuple(name for name in values if name in facts.with_grad & facts.tensors)
    smaller = dataclasses.replace(
        spec,
        ops=ops,
        outputs=outputs,
        subgraphs=called_subgraphs(ops, spec.subgraphs),
        requires_grad=with_grad,
        backward=spec.backward if facts.with_grad.intersection(outputs) else NO_BACKWARD,
    )
    return Subject(smaller, values)


def returning(subject: Subject, facts: EagerFacts, outputs: Iterable[str]) -> Subject:
    """The subject with only these outputs, and without the ops that only the others needed."""
    narrowed = subject.with_spec(outputs=tuple(outputs))
    needed = ancestors(subject.spec.ops, *narrowed.spec.outputs, *facts.effects)
    return only(narrowed.with_spec(ops=needed), facts, {op.name for op in needed})


def _with_containers(ops: Iterable[Op], facts: EagerFacts, kept: set[str]) -> set[str]:
    """A tuple or a size cannot be an input: its op stays, or its readers go too if it is random."""
    plain, ops = facts.tensors | facts.numbers, list(ops)
    for op in ops:
        if not plain.issuperset(facts.random.intersection(op.uses)):
            kept.discard(op.name)
    for op in reversed(ops):
        if op.name in kept:
            kept.update(name for name in op.uses if name not in plain)
    return kept

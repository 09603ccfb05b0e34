"""Finds the lowerings, decompositions and passes that others have added to Inductor."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch._inductor import config, decomposition, lowering
from torch._inductor.pattern_matcher import PatternMatcherPass

from ..base.sources import Extension, Owner, owner_of
from .frontend import settings_of


def lowering_owner(target: str) -> Owner | None:
    """Who has added or replaced the lowering of an op such as "aten.exp.default", if anyone."""
    return next(filter(None, (owner_of(f) for op, f in _lowerings() if str(op) == target)), None)


def pass_owner(code: Any) -> Owner | None:
    """Whose pass, list of passes or pattern this is; None if it is torch's."""
    if isinstance(code, PatternMatcherPass):
        code = [entry for entries in code.patterns.values() for entry in entries]
    if isinstance(code, (list, tuple)):
        return next(filter(None, map(pass_owner, code)), None)
    parts = (code, getattr(code, "handler", None), getattr(code, "extra_check", None))
    return next(filter(None, map(owner_of, parts)), None)


def extensions(settings: Mapping[str, Any] | None = None) -> tuple[Extension, ...]:
    """All that is in force in this process. `settings` stands in for Inductor's config."""
    found = [
        Extension(f"the pass {key}", owner, key, _expression(value, owner))
        for key, value in (settings or settings_of(config)).items()
        if (owner := pass_owner(value))
    ]
    tables = {"lowering": _lowerings(), "decomposition": decomposition.decompositions.items()}
    found += [
        Extension(f"the {kind} of {getattr(op, 'overloadpacket', op)}", owner)
        for kind, table in tables.items()
        for op, function in table
        if (owner := owner_of(function))
    ]
    found += [
        Extension(f"a pattern of the {stage} passes", owner)
        for stage in ("joint_graph", "post_grad")
        for value in vars(sys.modules.get(f"torch._inductor.fx_passes.{stage}", sys)).values()
        for table in (value if isinstance(value, list) else [value])
        if isinstance(table, PatternMatcherPass) and (owner := pass_owner(table))
    ]
    return tuple(dict.fromkeys(found))


def _lowerings() -> Iterator[tuple[Any, Any]]:
    yield from getattr(lowering, "user_lowerings", {}).items()
    yield from lowering.lowerings.items()


def _expression(value: Any, owner: Owner) -> str:
    """The global of its module that holds a pass, or else a call of its class."""
    names = vars(sys.modules.get(owner.module) or sys.modules["__main__"])
    for name, held in names.items():
        if held is value:
            return name
    kind = type(value)
    is_global = names.get(kind.__name__) is kind
    return f"{kind.__name__}()" if is_global and not inspect.signature(kind).parameters else ""

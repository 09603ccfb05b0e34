"""Gives a graph that is compiled with `cpp_wrapper` a twin, whose kernels can be checked."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..base.guard import swallowed
from ..graphs.graph import GraphCopy
from ..inductor.aoti import with_python_wrapper
from ..session import activation
from ..session.state import Session
from ..shipped.twin import Twin, require_no_effects
from . import whole_graph


def with_twin(
    session: Session,
    compile_shipped: Callable[[], Any],
    compile_fx: Callable[..., Any],
    graph: Any,
    inputs: Any,
    options: Mapping[str, Any],
) -> Any:
    """Compiles both. The result runs the twin on copies, and then the shipped graph."""
    name, duplicate = whole_graph.name_of_graph(), None
    try:
        require_no_effects(graph, inputs, session.settings.pure_ops)
        duplicate, own = copy.deepcopy(graph), GraphCopy.of(graph, lambda node: "")
    except Exception as error:
        session.skip_kernels(name, swallowed("copying a graph for its twin", error))
    shipped = compile_shipped()
    if duplicate is None:
        return shipped
    try:
        patches = with_python_wrapper(options.get("config_patches") or {})
        patches["triton.cudagraphs"] = False  # the trees belong to the program's own calls
        with whole_graph.naming(f"twin of {name}"):
            twin = Twin(
                name, own, compile_fx(duplicate, inputs, **{**options, "config_patches": patches})
            )
    except Exception as error:
        session.skip_kernels(name, swallowed("compiling a twin", error))
        return shipped

    @functools.wraps(shipped)
    def call(*args: Any) -> Any:
        if (now := activation.current()) and not whole_graph.is_being_traced():
            twin.run_beside(now, args)
        return shipped(*args)

    return whole_graph.hidden_from_dynamo(call)

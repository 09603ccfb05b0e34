"""The ops behind a lowering pattern.

Such a pattern replaces some nodes by a Python function that builds Inductor's IR, and that cannot
run eagerly. The nodes it replaces can, so they are kept.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg


def keep(match: Any) -> None:
    """Call before the matched nodes are erased."""
    fragment = Graph()
    given = arguments(match.args, match.kwargs)
    copies = {node: fragment.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in sorted(set(match.nodes).difference(given)):
        # A node that is neither matched nor given raises KeyError: then there is no fragment.
        copies[node] = fragment.node_copy(node, copies.__getitem__)
    fragment.output(copies[match.nodes[-1]])
    match.acccheck_fragment = fragment


def fragment_of(node: Node) -> Graph | None:
    """A graph that takes `arguments(node.args, node.kwargs)`."""
    bound = getattr(node.target, "args", ())
    return getattr(bound[0], "acccheck_fragment", None) if bound else None


def arguments(args: Any, kwargs: Any) -> list[Node]:
    nodes: list[Node] = []
    map_arg((args, kwargs), nodes.append)
    return nodes

"""A compiler pass that changes one node in the middle of a forward or a backward graph."""

import dataclasses
import random

import torch
from torch.fx import Node

aten = torch.ops.aten

KINDS = ("constant", "scale", "operand", "op")
STAGES = {"post_grad": "post_grad_custom_post_pass", "joint_graph": "joint_custom_post_pass"}
OTHER_OPS = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.sub.Tensor: aten.add.Tensor,
    aten.rsqrt.default: aten.sqrt.default,
    aten.tanh.default: aten.sigmoid.default,
    aten.sigmoid.default: aten.tanh.default,
    aten.exp.default: aten.exp2.default,
    aten.erf.default: aten.tanh.default,
    aten.neg.default: aten.abs.default,
    aten.relu.default: aten.abs.default,
}
ARITHMETIC = (*OTHER_OPS, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


@dataclasses.dataclass
class Fault:
    kind: str
    stage: str
    backward: bool
    size: float
    seed: int
    min_nodes: int = 90  # the graph of a model has more, and that of its loss alone has fewer
    node: str = ""
    planted: str = ""  # its op

    def options(self):
        def planted_fault(graph):
            self._plant(graph)

        return {STAGES[self.stage]: planted_fault}

    def _plant(self, graph):
        dice, nodes = random.Random(self.seed), self._of_this_pass(graph)
        middle = nodes[len(nodes) // 4 : -len(nodes) // 4]
        fitting = [node for node in middle if self._fits(node)]
        if not fitting or len(graph.nodes) <= self.min_nodes:
            return
        # The search for the guilty pass compiles again, and must meet the same fault.
        node = {own.name: own for own in nodes}.get(self.node) or dice.choice(fitting)
        self.node, self.planted = node.name, str(node.target)
        if self.kind == "constant":
            node.update_arg(1, node.args[1] * (1 + self.size))
        elif self.kind == "op":
            node.target = OTHER_OPS[node.target]
        elif self.kind == "operand":
            node.update_arg(0, _earlier_like(node))
        else:
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, 1 + self.size))
            scaled.meta.update(node.meta)
            node.replace_all_uses_with(scaled, lambda user: user is not scaled)

    def _of_this_pass(self, graph):
        reached = {node for node in graph.find_nodes(op="placeholder") if "tangent" in node.name}
        if self.stage == "post_grad" and bool(reached) != self.backward:
            return []
        for node in graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        return [
            n for n in graph.nodes if n.op == "call_function" and (n in reached) == self.backward
        ]

    def _fits(self, node):
        value = node.meta.get("val")
        if node.target not in ARITHMETIC or not value.is_floating_point():
            return False
        if self.kind == "constant":
            # A norm's epsilon is left alone: 3% of it changes next to nothing.
            return type(node.args[-1]) in (int, float) and abs(node.args[-1]) > 1e-3
        if self.kind == "operand":
            return _earlier_like(node) is not None
        return self.kind == "scale" or node.target in OTHER_OPS


def _earlier_like(node):
    """The nearest other result that could stand in for the node's first operand."""

    def form(node):
        value = node.meta.get("val") if isinstance(node, Node) else None
        return str((value.shape, value.dtype, value.stride())) if torch.is_tensor(value) else None

    own, other = form(node.args[0]), node.prev
    while own and other.op == "call_function":
        if other not in node.all_input_nodes and other.target in ARITHMETIC and form(other) == own:
            return other
        other = other.prev
    return None

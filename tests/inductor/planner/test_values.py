"""Views and mutation in an FX graph, without compiling."""

import operator

import torch
from torch.fx import Graph

from acccheck.graphs.graph import origin
from acccheck.inductor.planner.values import FxValue, ValueHistory, declared_mutations

aten = torch.ops.aten


def history_of(graph):
    history = ValueHistory()
    for node in graph.nodes:
        history.add(node)
        for mutation in declared_mutations(node):
            history.add_mutation(mutation)
    return history


def test_a_write_through_one_view_is_seen_through_another():
    graph = Graph()
    x = graph.placeholder("x")
    row = graph.call_function(aten.select.int, (x, 0, 0))
    column = graph.call_function(aten.select.int, (x, 1, 0))
    early = graph.call_function(aten.sin.default, (column,))
    write = graph.call_function(aten.copy_.default, (row, early))
    late = graph.call_function(aten.add.Tensor, (column, write))
    history = history_of(graph)
    assert history.seen_by(early, column) == FxValue(column, 0)
    assert history.seen_by(write, row) == FxValue(row, 0)
    assert history.seen_by(late, column) == FxValue(column, 1)
    assert history.seen_by(late, write) == FxValue(row, 1)
    assert history.latest(early) == FxValue(early, 0)


def test_a_foreach_op_writes_each_tensor_of_its_first_list_alone():
    graph = Graph()
    a, b, step = (graph.placeholder(name) for name in ("a", "b", "step"))
    update = graph.call_function(aten._foreach_add_.List, ([a, b], [step, step]))
    second = graph.call_function(operator.getitem, (update, 1))
    history = history_of(graph)
    assert history.latest(second) == FxValue(b, 1)
    assert history.mutation(FxValue(b, 1)).place == 1
    assert history.latest(step) == FxValue(step, 0)


def test_the_source_is_the_innermost_line_outside_torch():
    node = Graph().placeholder("x")
    node.meta["stack_trace"] = (
        '  File "/app/main.py", line 3, in main\n    model(x)\n'
        '  File "/app/my "odd" model.py", line 41, in forward\n    return self.act(x)\n'
        f'  File "{torch.nn.functional.__file__}", line 9, in relu\n    return torch.relu(x)\n'
    )
    node.meta["nn_module_stack"] = {"act": ("L['self']._modules['act']", torch.nn.ReLU)}
    assert origin(node) == ('/app/my "odd" model.py:41', "return self.act(x)", "self.act (ReLU)")
    node.meta["nn_module_stack"] = {"1": ("L['fn'].__self__._modules['1']", torch.nn.ReLU)}
    assert origin(node).module == "self.1 (ReLU)"

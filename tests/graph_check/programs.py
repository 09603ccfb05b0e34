"""Ways to get checked graphs without generating code."""

import contextlib

import torch
import torch._inductor.compile_fx as inductor
from torch._inductor.virtualized import V

import acccheck
from acccheck.graphs.call import GraphCall
from acccheck.verdict.decide import Criteria
from acccheck.verdict.graph_comparison import compare
from tests.harness import uncached


def call_of(*args):
    return GraphCall.capture({f"x{index}": value for index, value in enumerate(args)}, 1 << 30)


def differences(reference, other, *args, tangents=None, criteria=None):
    """How `other` differs from `reference`, as (label, kind's name)."""
    call = call_of(*args)
    call.tangents.update(tangents or {})
    found = compare(
        call.run(reference), call.values, call.run(other).outcome, criteria or Criteria()
    )
    return [(difference.label, difference.kind.name) for difference in found.differences]


def without_codegen(tamper=None, decompositions=None, **options):
    """A backend that runs the post-grad graph eagerly. `tamper` edits its outputs, as a bad
    code generator might."""

    def inner_compile(module, examples, is_inference=False, is_backward=False, **_):
        with torch.no_grad():
            mode = inductor.fake_tensor_prop(module, examples)
        with V.set_fake_mode(mode):
            inductor._recursive_post_grad_passes(module, is_inference)
        module.recompile()

        def run(args):
            outputs = list(module(*args))
            return tamper(outputs, args, is_backward) if tamper else outputs

        run._boxed_call = True
        return run

    def backend(module, examples):
        return inductor.compile_fx(module, examples, inner_compile, options, decompositions)

    return backend


@contextlib.contextmanager
def checking(**settings):
    with uncached(), acccheck.checking(**settings) as report:
        yield report


def replacing(old, new, then=lambda node: None):
    """A custom pass that calls `new` wherever `old` was."""

    def wrong_pass(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new
            then(node)

    return wrong_pass


def tally(report):
    graphs = report.graphs
    reasons = [reason for graph in graphs for reason in graph.skip_reasons]
    return sum(graph.passed for graph in graphs), sum(graph.failed for graph in graphs), reasons

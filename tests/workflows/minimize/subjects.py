"""Subjects traced from plain functions, and a compiler that is wrong on purpose."""

import inspect
import json
from unittest import mock

import torch

from acccheck.dumps.graph_dump import GraphSpec, Subject
from acccheck.graph_check.printed_graph import PrintedGraph
from acccheck.workflows.minimize.runner import CandidateRunner
from acccheck.workflows.minimize.worker import _defined, answer


def subject(fn, *values, **spec):
    names = inspect.signature(fn).parameters
    printed = PrintedGraph(torch.fx.symbolic_trace(fn))
    return Subject(
        GraphSpec(printed.ops, printed.outputs, **spec), dict(zip(names, values, strict=True))
    )


def miscompiling(function, wrong):
    """`torch.compile` gives eager, but for `wrong` in place of one function of torch."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (wrong if func is function else func)(*args, **(kwargs or {}))

    def compile(fn, **_):
        def compiled(*args):
            with Mode():
                return fn(*args)

        return compiled

    return mock.patch("torch.compile", compile)


class LocalRunner(CandidateRunner):
    """With the worker in this process."""

    def _ask(self, request, spec):
        _defined.cache_clear()  # `torch.compile` may be another function by now
        return json.loads(json.dumps(answer(json.loads(json.dumps(request)))))

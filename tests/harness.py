"""What tests of whole compilations share."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import torch
import torch._inductor.config
from torch._inductor.output_code import CompiledFxGraph

import acccheck
from acccheck.base.patching import Patch, PatchSet
from acccheck.workflows.sweep.contract import count_launches


def checked(fn, *args, compile=None, **settings):
    """Compiles and calls `fn` with its kernels checked; gives the report and the result."""
    with acccheck.checking(**{"stages": False, **settings}) as report:
        result = torch.compile(fn, **(compile or {}))(*args)
    return report, result


def generated(report):
    return [kernel for kernel in report.kernels if kernel.backend != "extern"]


def assert_all_checked(report):
    assert not report.failures, report.failures[0].message
    assert generated(report), "no kernel ran"
    for kernel in generated(report):
        assert kernel.passed == kernel.launches > 0, (kernel.name, kernel.skip_reasons)


@contextlib.contextmanager
def wrappers():
    """The source of each wrapper that is called inside."""
    sources = []

    def watch(original):
        def call(graph, inputs):
            sources.append(graph.source_code)
            return original(graph, inputs)

        return call

    # Ours goes in first, so that undoing this patch does not take it out.
    from acccheck.hooks import compile_fx

    compile_fx.ready()
    with PatchSet([Patch(f"{CompiledFxGraph.__module__}:CompiledFxGraph.__call__", watch)]):
        yield sources


def launches_in(sources):
    return sum(sum(count_launches(source).values()) for source in sources)


def relu_bug():
    return torch._inductor.config.patch(
        {f"{kind}.inject_relu_bug_TESTING_ONLY": "accuracy" for kind in ("cpp", "triton")}
    )


@contextlib.contextmanager
def edited_wrappers(edit):
    """Plants a fault in the text of whatever is compiled inside, before acccheck reads it."""

    def wrap(original):
        def generate(wrapper, *args, **kwargs):
            result = original(wrapper, *args, **kwargs)
            edited = edit(result[0].value)
            changes.append(edited != result[0].value)
            result[0].value = edited
            return result

        return generate

    changes = []
    target = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate"
    # Newer torch would run the text that it kept of each kernel, not the wrapper's.
    as_text = target.replace("generate", "defines_triton_kernels_as_code")
    patches = [Patch(target, wrap), Patch(as_text, lambda _: lambda _: False, optional=True)]
    with PatchSet(patches), uncached():
        yield
    assert any(changes), "the edit changed nothing"


@contextlib.contextmanager
def uncached():
    """Graphs are compiled afresh and stay out of the caches; kernels are cached by their text."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def cold_cache():
    """Variables that give a new process no cached graphs, until it is run with them again."""
    return {"TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex}


def python(*args, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
        timeout=900,
    )


def reports_below(folder):
    paths = sorted(Path(folder).rglob("report.json"))
    return [(path.parent, json.loads(path.read_text())) for path in paths]

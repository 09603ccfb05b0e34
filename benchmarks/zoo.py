"""Coverage and false alarms on ten architectures.

    python -m benchmarks.zoo --backend cpp|interpreter|cuda [--jobs N]

Launches are counted as the wrappers call their kernels, by a counter that knows nothing of the
plan. A launch counts as checked if the report has it as passed or failed.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from acccheck.base.patching import Patch, PatchSet
from acccheck.workflows.sweep.contract import count_launches

NAMES = "gpt2 llama gemma2 mixtral bert t5 whisper vit resnet convnext"
CALLS = 2


@contextlib.contextmanager
def counting_launches():
    """The zoo has no loops or branches, so each launch statement runs once in each call."""
    from acccheck.hooks import compile_fx

    def watch(original):
        def call(graph, inputs):
            wrapper = graph.current_callable

            # The whole-graph check also calls a graph to run its ops eagerly, without the wrapper.
            def counted(inputs):
                launches.update(count_launches(graph.source_code))
                return wrapper(inputs)

            with mock.patch.object(graph, "current_callable", counted):
                return original(graph, inputs)

        return call

    launches = collections.Counter()
    compile_fx.ready()
    with PatchSet([Patch("torch._inductor.output_code:CompiledFxGraph.__call__", watch)]):
        yield launches


def measure(name, mode, dtype, device, settings):
    import torch

    import acccheck
    from benchmarks.models import workload

    with acccheck.checking(**settings) as report, counting_launches() as launches:
        step = workload(name, mode, getattr(torch, dtype), device)
        for _ in range(CALLS):
            step()
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    return collections.Counter(
        launches=launches.total(),
        checked=sum(kernel.passed + kernel.failed for kernel in generated),
        ill_conditioned=sum(kernel.ill_conditioned for kernel in generated),
        library_checked=sum(k.passed + k.failed for k in report.kernels if k.backend == "extern"),
        graphs_checked=sum(graph.passed + graph.failed for graph in report.graphs),
        graphs_skipped=sum(graph.skipped for graph in report.graphs),
        failures=len(report.failures),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpp", "interpreter", "cuda"], default="cpp")
    parser.add_argument("--models", nargs="+", default=NAMES.split(), choices=NAMES.split())
    parser.add_argument("--modes", nargs="+", default=["inference", "training"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--library", action="store_true", help="check library calls too")
    parser.add_argument("--no-stages", action="store_true", help="leave out whole-graph checks")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    device = "cuda" if args.backend == "cuda" else "cpu"
    settings = {"library": args.library, "stages": not args.no_stages}
    runs = list(itertools.product(args.models, args.modes, args.dtypes))
    total, broken = collections.Counter(), 0
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(measure, *run, device, settings) for run in runs]
        for run, job in zip(runs, jobs, strict=True):
            if error := job.exception():
                broken += 1
                print(*run, f"DID NOT RUN: {error!r:.300}", flush=True)
            else:
                total.update(job.result())
                print(*run, dict(job.result()), flush=True)
    share = total["checked"] / max(total["launches"], 1)
    print(
        f"{args.backend}: {len(runs) - broken} of {len(runs)} runs, {share:.2%} checked,",
        dict(total),
    )
    return 1 if total["failures"] or broken else 0


if __name__ == "__main__":
    sys.exit(main())

"""Faults planted in the source of generated kernels, and how many of them are caught.

    python -m benchmarks.faults --backend cpp|interpreter|cuda [--faults N] [--seed N] [--jobs N]

Each model gets the values of a trained one (`benchmarks/lifelike.py`). Its training step is
compiled once, and the inputs of its wrappers are recorded. A fault is a seeded draw of a kind, a
phase, a kernel and an edit (`mutations.py`). The edited and the unedited kernel first run on the
same arguments, without the checker; an edit that changes no bit is drawn again. The wrapper then
runs from end to end with the edited kernel in it, in a new session. The fault is caught if that
kernel is named, and no other.

Two other verdicts get the same inputs, outputs and eager reference: torch_npu's fixed tolerances,
and `torch._dynamo.utils.same` with a float64 reference. They are credited whenever they object to
the edited kernel, even if they object to it unedited, or to others as well.

With --large the batches grow, and faults go only into kernels that have an argument of more than
2**20 elements. That is too slow for the interpreter. There, a low ACCCHECK_MAX_MEMORY makes the
verdict work in pieces on the small models; every ACCCHECK_* setting applies as it does to any run.
"""

import argparse
import itertools
import json
import os
import queue
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.zoo import NAMES

from .mutations import KINDS
from .planting import Options, Workload
from .tables import print_misses, print_table
from .workers import Results, work

DEFAULT_MODELS = "gpt2 llama bert t5 mixtral resnet"


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--backend", choices=["cpp", "interpreter", "cuda"], default="cpp")
    parser.add_argument("--faults", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="each takes one model in one dtype")
    parser.add_argument(
        "--models", nargs="+", default=DEFAULT_MODELS.split(), choices=NAMES.split()
    )
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--dtypes", nargs="+", default=dtypes, choices=dtypes)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--large", action="store_true", help="tensors of millions of elements")
    parser.add_argument(
        "--alone",
        action="store_true",
        help="check the edited kernel only: quicker, but no other kernel can be named wrongly",
    )
    parser.add_argument(
        "--keep", type=Path, help="save the misses in this folder, for benchmarks.faults.kept"
    )
    parser.add_argument("--seconds", type=float, help="stop then and report; 170 for cuda")
    parser.add_argument("--json", type=argparse.FileType("w"), help="write every fault there")
    args = parser.parse_args()
    if min(args.faults, args.jobs) < 1:
        parser.error("--faults and --jobs must be at least 1")
    if args.seconds is None and args.backend == "cuda":
        args.seconds = 170
    return args


def main():
    args = parse_arguments()
    device = "cuda" if args.backend == "cuda" else "cpu"
    pairs = itertools.product(args.models, args.dtypes)
    workloads = [Workload(model, dtype, device, args.large) for model, dtype in pairs]
    options = Options(args.seed, tuple(args.kinds), args.alone, args.keep)
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    tasks, results = queue.SimpleQueue(), Results()
    for at, workload in enumerate(workloads):
        tasks.put((workload, range(len(range(at, args.faults, len(workloads))))))
    deadline = args.seconds and time.monotonic() + args.seconds
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as threads:
        os.environ["ACCCHECK_DIR"] = folder
        jobs = [threads.submit(work, tasks, options, deadline, results) for _ in range(args.jobs)]
        for job in jobs:
            job.result()
    if args.json:
        json.dump(results.faults, args.json, indent=1)
    print_misses(results.faults)
    print_table(args.backend, results)
    for line in results.broken:
        print("DID NOT RUN:", line)
    print(
        f"{len(results.faults)} of {args.faults} faults and {len(results.clean)} of"
        f" {len(workloads)} models ran; seed {args.seed}, torch {torch.__version__},"
        f" memory cap {os.environ.get('ACCCHECK_MAX_MEMORY') or 'as by default'},"
        f" {sum(os.times()[:4]):.0f} s of CPU time"
    )
    return 1 if results.broken or not results.faults else 0


if __name__ == "__main__":
    sys.exit(main())

"""False alarms and gaps on models that were not written for acccheck.

    python -m benchmarks.architectures --count 100 --seed 0 [--backend cpp|interpreter]
    python -m benchmarks.architectures --models jamba UNet2DModel

Each model trains for a few bfloat16 steps, in a forked process. Its result is added to `--results`
at once, so a run that is stopped goes on where it was. A model that does not run in eager, or that
torch cannot compile with checking off, is listed apart and is no part of `--count`. Reports and the
dumps of failures go to ACCCHECK_DIR, as always.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import random
import resource
import signal
import statistics
import tempfile
import time
import warnings
from pathlib import Path

STEPS = 3
# The outcomes that say nothing about acccheck. Any other is a conclusion, or `DIED`.
NOT_BUILT, NOT_COMPILED = "does not run in eager", "does not compile unchecked"
TOO_DEEP = "has more than --max-tensors"
DIED = "dies only when checked"


def training(name):
    """Gives a function that trains a model for one step, and returns the CPU time of that."""
    import torch

    from .models import BUILDERS

    torch.manual_seed(0)
    model, batch, loss_of = BUILDERS[name]()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)

    def step(forward):
        inputs, start = batch(), time.process_time()
        loss_of(forward(**inputs)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    return model, step


def unchecked(name):
    import torch

    model, step = training(name)
    step(torch.compile(model))
    return {}


def checked(name, max_tensors):
    import torch

    import acccheck

    try:
        model, step = training(name)
        step(model)
    except Exception as error:
        return {"outcome": NOT_BUILT, "why": error_text(error)}
    if len(list(model.parameters())) > max_tensors:
        return {"outcome": TOO_DEEP}
    with acccheck.checking() as report:
        compiled = torch.compile(model)
        first = step(compiled)
        # A later step may compile again, as when layer drop takes another branch.
        graphs, later = torch._dynamo.utils.counters["stats"], []
        for _ in range(STEPS - 1):
            before, seconds = graphs["unique_graphs"], step(compiled)
            later += [seconds] if graphs["unique_graphs"] == before else []
    # Outside the block the same kernels run with no checks, which spares a second compilation.
    plain = min(step(compiled) for _ in range(2))
    return {
        "outcome": report.conclusion,
        "failures": [found.message[:600] for found in (*report.failures, *report.undecided())][:3],
        "gaps": [line[:400] for line in report.missing],
        "launches": sum(kernel.passed + kernel.failed for kernel in report.kernels),
        "first_step": round(first, 1),
        "slowest_ratio": round(max(later) / plain, 1) if later else None,
    }


def error_text(error):
    return f"{type(error).__name__}: {error}"[:300]


def forked(function, name, seconds):
    """What the function returns in a child process, or else the `error` that ended it."""

    def run():
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
        try:
            result = function(name)
        except Exception as error:
            result = {"error": error_text(error)}
        sender.send(result)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        child.join()
        is_signal = child.exitcode < 0
        return {"error": signal.strsignal(-child.exitcode) if is_signal else "it exited"}
    finally:
        child.join()


def measure(name, seconds, max_tensors):
    if "error" not in (result := forked(lambda name: checked(name, max_tensors), name, seconds)):
        return result
    plain = forked(unchecked, name, seconds)
    return {"outcome": NOT_COMPILED, **plain} if "error" in plain else {"outcome": DIED, **result}


def warm_up():
    """Pays once for the imports and pattern tables that every child needs."""
    import torch
    import transformers.modeling_utils

    import acccheck

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    # No backward: a forked child cannot use autograd once the parent has started its threads.
    caches_off = torch._inductor.config.patch(force_disable_caches=True)
    with tempfile.TemporaryDirectory() as folder, caches_off, acccheck.checking(dir=folder):
        torch.compile(lambda x: (x @ x).softmax(-1))(torch.ones(2, 2))
    torch.compiler.reset()
    gc.freeze()
    gc.set_threshold(50_000)


def summary(rows):
    for key in sorted({(row["torch"], row["backend"]) for row in rows}):
        own = [row for row in rows if (row["torch"], row["backend"]) == key]
        print("torch {}, {}:".format(*key), dict(collections.Counter(r["outcome"] for r in own)))
        if ratios := {r["name"]: r["slowest_ratio"] for r in own if r.get("slowest_ratio")}:
            worst = max(ratios, key=ratios.get)
            print(
                f"  slowest later step, in unchecked steps: median "
                f"{statistics.median(ratios.values()):.0f}, most {ratios[worst]:.0f} ({worst})"
            )
        for row in filter(lambda row: counts(row) and row["outcome"] != "verified", own):
            why = [*row.get("failures", ()), *row.get("gaps", ()), row.get("error")][0]
            print(f"  {row['name']}: {row['outcome']}: {why}")


def counts(row):
    return row["outcome"] not in (NOT_BUILT, NOT_COMPILED, TOO_DEEP)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--backend", choices=["cpp", "interpreter"], default="interpreter")
    parser.add_argument("--count", type=int, default=100, help="models that --results is to hold")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", help="these, in place of a draw")
    parser.add_argument("--results", type=Path, default=Path("architectures.jsonl"))
    parser.add_argument("--seconds", type=int, default=300, help="of CPU time for one model")
    parser.add_argument(
        "--max-tensors", type=float, default="inf", help="leaves out models with more parameters"
    )
    args = parser.parse_args()
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    os.environ["HF_HUB_OFFLINE"] = "1"

    import torch

    from .models import BUILDERS

    if unknown := set(args.models or ()) - BUILDERS.keys():
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    rows = list(map(json.loads, lines))
    names = args.models or random.Random(args.seed).sample(sorted(BUILDERS), len(BUILDERS))
    warm_up()
    for name in names:
        if not args.models and sum(map(counts, rows)) >= args.count:
            break
        if all(row["name"] != name for row in rows):
            row = {"name": name, "torch": torch.__version__, "backend": args.backend}
            rows.append(row := row | measure(name, args.seconds, args.max_tensors))
            with args.results.open("a") as results:
                print(json.dumps(row), file=results)
            print(f"{name}: {row['outcome']}", flush=True)
    summary(rows)
    return int(any(row["outcome"] in ("failed", "undecided", DIED) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())

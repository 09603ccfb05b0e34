"""Faults planted in compiler passes, and how many the whole-graph check catches and names.

    python -m benchmarks.passes [--jobs 28] [--faults 4] [--seed 0] [--only llama:bfloat16:all]

A job is one model of the zoo with three layers, in one dtype and one set-up (`setups.py`), with
the values of a trained model (`benchmarks/lifelike.py`). Its training step first runs as it is, and
must end `verified`. It is then compiled again for each fault (`planting.py`), which changes a
constant or a result by 0.2% in float32 and 3% in bfloat16, or exchanges an operand or an op. One
that changes no bit of the results, and is not caught, does not count. The set-up `optimizer`
compiles a step of AdamW instead of the model.

A fault's effect is the greatest relative change, as a norm, of the logits, of any gradient or of
any update.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import acccheck
from benchmarks import models
from benchmarks.lifelike import LEARNING_RATE, make_lifelike
from benchmarks.passes import setups
from benchmarks.passes.planting import KINDS, Fault

SIZES = {"float32": 0.002, "bfloat16": 0.03}
OPTIMIZER, _WEIGHTS = "optimizer", 8


def training_step(name, dtype, setup, layers):
    torch.manual_seed(0)
    with models.depth(layers):
        model, inputs = models.MODELS[name]()
    make_lifelike(model, inputs)
    model.to(dtype).train()
    if name == "gpt2":
        model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    if setup == OPTIMIZER:
        model(**inputs).loss.backward()
        return optimizer_step([p for p in model.parameters() if p.grad is not None][:_WEIGHTS])
    setups.apply(setup, model)
    dynamic = True if setup == "symbolic_float" else None

    def step(options, folder, **settings):
        torch.manual_seed(1)
        model.zero_grad()
        with acccheck.checking(dir=folder, **settings) as report:
            output = torch.compile(model, options=options, dynamic=dynamic)(**inputs)
            output.loss.backward()
        gradients = (p.grad for p in model.parameters() if p.grad is not None)
        results = [getattr(t, "_local_tensor", t) for t in (output.logits.detach(), *gradients)]
        return report, [result.double() for result in results]

    return step


def optimizer_step(parameters):
    def step(options, folder, **settings):
        torch.compiler.reset()
        weights = [parameter.detach().clone().requires_grad_() for parameter in parameters]
        for weight, parameter in zip(weights, parameters, strict=True):
            weight.grad = parameter.grad
        optimizer = torch.optim.AdamW(weights, LEARNING_RATE)
        optimizer.step()  # so that its moments are not zero
        before = [weight.detach().double() for weight in weights]
        with acccheck.checking(dir=folder, **settings) as report:
            torch.compile(optimizer.step, options=options)()
        moments = [
            state[key] for state in optimizer.state.values() for key in state if key != "step"
        ]
        updates = [now.detach() - was for now, was in zip(weights, before, strict=True)]
        return report, [*updates, *(moment.double() for moment in moments)]

    return step


def effect(results, right):
    """Gradients that are zero but for rounding, as that of the keys' bias is, do not count."""
    floor = 1e-3 * float(torch.stack([r.square().mean().sqrt() for r in right[1:]]).median())
    changes = [
        float((a - b).norm() / b.norm())
        for a, b in zip(results, right, strict=True)
        if b.square().mean().sqrt() > floor
    ]
    return max(1.0 if change != change else change for change in changes)


def run_job(job, arguments, folder):
    name, dtype, setup = job.split(":")
    step, dice = (
        training_step(name, getattr(torch, dtype), setup, arguments.layers),
        random.Random(f"{arguments.seed} {job}"),
    )
    report, right = step({}, folder)
    yield {"job": job, "conclusion": report.conclusion, "missing": report.missing}
    for kind in dice.sample(KINDS * arguments.faults, arguments.faults):
        stage = "joint_graph" if dice.random() < 0.25 else "post_grad"
        is_backward = dice.random() < 0.5 and setup != OPTIMIZER
        fault = Fault(kind, stage, is_backward, SIZES[dtype], dice.randrange(1 << 30))
        report, results = step(fault.options(), folder)
        failures = [failure for failure in report.failures if failure.level == "graph"]
        if fault.planted and ((moved := effect(results, right)) or failures):
            named = [f.name == stage and "planted_fault" in (f.culprit or "") for f in failures]
            outcome = {"caught": bool(failures), "named": bool(named) and all(named)}
            yield {"job": job, **vars(fault), "effect": moved, **outcome}


def jobs(count, seed):
    dice = random.Random(seed)
    names, kinds = list(models.MODELS), [*setups.SETUPS, "all", OPTIMIZER]
    dice.shuffle(names)
    for at, name in zip(range(count), itertools.cycle(names), strict=False):
        setup = kinds[at % len(kinds)]
        if setup in ("dtensor", "torchao", "all") and name in ("gpt2", "resnet"):
            name = "llama"  # those two have no nn.Linear inside
        yield f"{name}:{list(SIZES)[(at + at // len(kinds)) % 2]}:{setup}"


def summarize(rows):
    print("right runs:", dict(Counter(row["conclusion"] for row in rows if "conclusion" in row)))
    for dtype, size in SIZES.items():
        faults = [row for row in rows if "kind" in row and f":{dtype}:" in row["job"]]
        large = [row for row in faults if row["effect"] >= size]
        for title, some in (("all", faults), (f"with an effect of {size:.1%} or more", large)):
            caught, named = (sum(row[key] for row in some) for key in ("caught", "named"))
            print(f"{dtype}, {title}: {len(some)} faults, {caught} caught, {named} named")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=28)
    parser.add_argument("--faults", type=int, default=4, help="for each job")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="MODEL:DTYPE:SETUP")
    parser.add_argument("--journal", type=Path, help="keeps the results; a later run resumes it")
    arguments = parser.parse_args()
    journal = arguments.journal
    rows = list(map(json.loads, journal.open())) if journal and journal.exists() else []
    for job in arguments.only or jobs(arguments.jobs, arguments.seed):
        if any(row["job"] == job for row in rows):
            continue
        started = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            for row in run_job(job, arguments, folder):
                rows.append(row)
                print(*row.values(), f"{time.process_time() - started:.0f} s", flush=True)
        if journal:
            journal.write_text("".join(json.dumps(row) + "\n" for row in rows))
    summarize(rows)


if __name__ == "__main__":
    main()

"""What checking launches adds on the simulated device: ops, bytes moved and waits for the device.

    python -m tools.simcuda -m benchmarks.launch_cost

Each figure is the count of a checked call less that of the same call unchecked. The whole-graph
check is off. The workloads are in bfloat16, and the block has a 16th of the width of Llama 3 8B's.
"""

import tempfile
from typing import NamedTuple

import torch
import torch.nn.functional as F

import acccheck
from benchmarks.llama import Block, rotations
from tools import simcuda

STEADY = 7  # The first calls are checked more closely, and prepare the fast path.


class Cost(NamedTuple):
    launches: int  # of generated kernels, in the unchecked call
    syncs: float  # for each of those launches
    ops: float
    traffic: float  # the bytes that checks move, over those that the generated kernels do


def block_step(width, is_training):
    block = Block(width, heads=8).to("cuda", torch.bfloat16)
    compiled = torch.compile(block)

    def step(tokens):
        x = torch.randn(1, tokens, width, device="cuda", dtype=torch.bfloat16)
        cos, sin = (x.to("cuda", torch.bfloat16) for x in rotations(tokens, block.head_width))
        with torch.set_grad_enabled(is_training):
            y = compiled(x.requires_grad_(is_training), cos, sin)
        if is_training:
            y.backward(x.detach())

    return step


def loss_step(vocabulary):
    loss = torch.compile(lambda logits, labels: F.cross_entropy(logits.float(), labels))

    def step(tokens):
        logits = torch.randn(tokens, vocabulary, device="cuda").bfloat16().requires_grad_()
        loss(logits, torch.randint(vocabulary, (tokens,), device="cuda")).backward()

    return step


def counts_of(build, lengths):
    """For each call of a step that is compiled afresh."""
    torch.compiler.reset()
    torch.manual_seed(0)
    step = build()
    for tokens in lengths:
        before = simcuda.counts()
        step(tokens)
        yield simcuda.counts() - before


def measure(build, lengths):
    """The cost of each call."""
    list(counts_of(build, lengths[:1]))  # Inductor's first compilation runs ops of its own.
    plain = list(counts_of(build, lengths))
    with (
        tempfile.TemporaryDirectory() as folder,
        acccheck.checking(stages=False, dir=folder) as report,
    ):
        checked = list(counts_of(build, lengths))
    generated = [kernel for kernel in report.kernels if kernel.backend != "extern"]
    if any(kernel.passed != kernel.launches for kernel in generated):
        raise RuntimeError(f"not every launch was checked and passed:\n{report}")
    return [_cost(own, total - own) for own, total in zip(plain, checked, strict=True)]


def _cost(own, added):
    each = (count / own.launches for count in (added.syncs, added.ops + added.launches))
    return Cost(own.launches, *each, added.bytes / own.launch_bytes)


def main():
    if not simcuda.is_installed():
        raise SystemExit("run this under `python -m tools.simcuda`, which does the counting")
    steady = {1: "the first", 2: "the second", STEADY: "a steady one"}
    workloads = {
        "a block, 96 tokens, training": (lambda: block_step(256, True), [96] * STEADY, steady),
        "a block, decoding one token": (lambda: block_step(256, False), [1] * STEADY, steady),
        "a block, prompts of growing length": (
            lambda: block_step(256, False),
            range(50, 64),
            {14: "at a new length, after 13 others"},
        ),
        "cross-entropy, 8 x 32064, training": (
            lambda: loss_step(32064),
            [8] * STEADY,
            {STEADY: steady[STEADY]},
        ),
    }
    print("| workload | call | launches | syncs | ops | bytes |\n|---|---|---|---|---|---|")
    for name, (build, lengths, calls) in workloads.items():
        costs = measure(build, lengths)
        for number, label in calls.items():
            launches, *added = costs[number - 1]
            print(f"| {name} | {label} | {launches} |", *(f"{x:.1f} |" for x in added), flush=True)


if __name__ == "__main__":
    main()

"""What a GPU would pay for each checked launch: the ops dispatched, and the waits for the device.

    ACCCHECK_INTERPRET=1 python -m benchmarks.launch_cost [--by-part]

It needs no GPU. A Llama block in bfloat16 gets Triton kernels in the interpreter, its tensors deny
being on the CPU while they are checked, and the profiler counts the ops that are not views.
"""

import argparse
import collections
import contextlib
import functools
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile, record_function

import acccheck
from acccheck.kernel_check import checksums, launch_loop, statistics
from acccheck.verdict.fast import estimate_path

WIDTH = 64
SYNCS = {"is_nonzero", "item", "_local_scalar_dense", "equal", "nonzero", "tolist", "masked_select"}
FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "view"),
    *("_unsafe_view", "as_strided", "slice", "select", "permute", "t", "transpose", "expand"),
    *("reshape", "unsqueeze", "squeeze", "detach", "detach_", "alias", "set_", "split", "chunk"),
    *("split_with_sizes", "movedim", "resolve_conj", "resolve_neg", "lift_fresh", "result_type"),
    *("flatten", "narrow", "unbind"),
}
PARTS = {
    "check": (launch_loop.LaunchLoop, ("before", "after")),
    "checksums": (checksums.BufferChecksums, ("before", "after", "record")),
    "statistics": (statistics, ("observe",)),
    "preparing the fast path": (estimate_path.EstimatePath, ("prepare",)),
    "aten::tolist": (torch.Tensor, ("tolist",)),
}


def norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * weight


def block(x, cos, sin, scale, query, gate, up, down):
    q = F.linear(norm(x, scale), query)
    first, second = q.chunk(2, -1)
    x = x + F.linear(q * cos + torch.cat([-second, first], -1) * sin, query)
    h = norm(x, scale)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def labelled(label, function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        with contextlib.ExitStack() as stack:
            if label == "check":
                stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))
            stack.enter_context(record_function(label))
            return function(*args, **kwargs)

    return run


def count(event, part, counts):
    for child in event.cpu_children:
        name = child.name.removeprefix("aten::")
        if name == child.name:
            count(child, name if name in PARTS else part, counts)
        elif name in SYNCS:
            counts[part, "syncs"] += 1
        elif name not in FREE and (name != "to" or child.cpu_children):
            counts[part, "ops"] += 1


def cost(run):
    """The syncs and ops of our hooks during `run()`, by the part that made them."""
    counts = collections.Counter()
    with contextlib.ExitStack() as stack:
        for label, (owner, names) in PARTS.items():
            for name in names:
                patched = labelled(label, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, patched))
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            run()
    for event in profiler.events():
        if event.name == "check":
            count(event, "check", counts)
    return counts


def measure(folder):
    """For some calls of the block: the counts for each launch."""

    def draw(*shape):
        return (torch.randn(*shape) / 4).bfloat16()

    def run(tokens):
        with torch.no_grad():
            compiled(*draw(3, tokens, WIDTH).unbind(), *weights)

    torch.manual_seed(0)
    shapes = (WIDTH,), (WIDTH, WIDTH), (128, WIDTH), (128, WIDTH), (WIDTH, 128)
    weights, compiled = [draw(*shape) for shape in shapes], torch.compile(block, dynamic=True)
    calls = {1: "first launch", 2: "second launch", 6: "steady", 17: "new size, after ten others"}
    with acccheck.checking(stages=False, dir=folder) as report:
        for number, tokens in enumerate([48] * 6 + list(range(50, 61)), 1):
            before = sum(kernel.passed for kernel in report.kernels)
            counts = cost(functools.partial(run, tokens))
            launches = sum(kernel.passed for kernel in report.kernels) - before
            if number in calls:
                yield calls[number], {key: total / launches for key, total in counts.items()}


def total(counts, unit):
    return sum(value for (_, own), value in counts.items() if own == unit)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--by-part", action="store_true")
    by_part = parser.parse_args().by_part
    with tempfile.TemporaryDirectory() as folder:
        for label, counts in measure(folder):
            print(f"{label:28} {total(counts, 'syncs'):4.1f} syncs {total(counts, 'ops'):6.1f} ops")
            for (part, unit), value in sorted(counts.items()) if by_part else ():
                print(f"    {part:24} {value:6.1f} {unit}")


if __name__ == "__main__":
    main()

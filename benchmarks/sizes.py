"""Right and wrong kernels at the sizes that people train on, and what their verdicts cost.

    python -m benchmarks.sizes [CASE ...]            one call of each, as a whole process
    python -m benchmarks.sizes --steady [CASE ...]   later calls, passing and failing
    acccheck run -m benchmarks.sizes --child gpt2 [--wrong]

Everything runs with default settings, on C++ kernels and one thread. In the wrong version, the
source of one kernel is edited so that four elements of its largest output are half too large. Each
process is run once to warm the caches, and measured on its second run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

BF16 = torch.bfloat16
STEADY_CALLS, FIRST_STEADY_CALL = 16, 4  # the calls before it keep checksums and save snapshots


class Case(NamedTuple):
    build: Callable  # gives the function to compile, and a function that draws its arguments
    backward: bool = False  # whether the backward runs too. The fault is then planted in it.
    least: int = 4  # the fault goes into the first kernel with an output of this many elements


def normal(*shape, grad=False):
    return torch.randn(shape, dtype=BF16, requires_grad=grad)


def rms_norm(x, weight):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


def fake_quantized(x):
    y = F.layer_norm(x, x.shape[-1:])
    scale = y.abs().amax(-1, keepdim=True) / 127
    return (y / scale).round().clamp(-127, 127) * scale


def norm_case(grad):
    return rms_norm, lambda: (normal(16384, 4096, grad=grad), normal(4096, grad=grad))


def loss_case(grad):
    def loss(logits, labels):
        return F.cross_entropy(logits.float(), labels, reduction="mean" if grad else "none")

    return loss, lambda: (normal(2048, 128256, grad=grad), torch.randint(128256, (2048,)))


def scatter_case():
    def segment_sums(x, segments):
        return x.new_zeros(4096, 1024, dtype=torch.float32).index_add(0, segments, x.float().relu())

    return segment_sums, lambda: (normal(65536, 1024), torch.randint(4096, (65536,)))


def gpt2_case():
    import transformers as hf

    name = "openai-community/gpt2"
    model = hf.GPT2LMHeadModel.from_pretrained(name).train()
    text = (Path(__file__).parent.parent / "docs/reference.md").read_text()
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :1024]

    def loss(ids):
        with torch.autocast("cpu", BF16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss

    return loss, lambda: (ids,)


def plain(function, *shapes):
    return Case(lambda: (function, lambda: [normal(*shape) for shape in shapes]))


LARGE = {
    "swiglu": plain(lambda gate, up: F.silu(gate) * up, (8192, 14336), (8192, 14336)),
    "rms_norm": Case(lambda: norm_case(False)),
    "rms_norm_backward": Case(lambda: norm_case(True), backward=True),
    "cross_entropy": Case(lambda: loss_case(False)),
    "cross_entropy_backward": Case(lambda: loss_case(True), backward=True),
    "column_sums": plain(lambda x: x.sum(0), (16384, 4096)),
    "centred": plain(lambda x: x - x.mean(0), (16384, 4096)),
    "scatter": Case(scatter_case),
}
SMALL = {
    "fake_quantized": plain(fake_quantized, (256, 1024)),
    "small_swiglu": plain(lambda gate, up: F.silu(gate) * up, (1024, 1024), (1024, 1024)),
}
CASES = LARGE | SMALL | {"gpt2": Case(gpt2_case, backward=True, least=1024 * 50257)}


def plant_fault(case):
    from torch._inductor.codegen.cpp import KernelGroup
    from torch._inductor.virtualized import V

    torch.compiler.config.cache_key_tag = "four wrong elements"
    generate = KernelGroup.codegen_group

    def edited(group, *args):
        source, graph = generate(group, *args), V.graph
        definitions, buffers, _ = group.args.cpp_argdefs()
        written = [
            (int(graph.get_numel(buffer)), position, definition.split()[-1])
            for position, (definition, buffer) in enumerate(zip(definitions, buffers, strict=True))
            if "out_ptr" in definition
        ]
        size, _, pointer = max(written, default=(0, 0, ""))
        if not source or size < case.least or graph.is_backward != case.backward:
            return source
        KernelGroup.codegen_group = generate
        body, end = source.rsplit("}", 1)
        places = (f"{pointer}[{size * eighths // 8 + 1}L]" for eighths in (1, 3, 5, 7))
        return body + "".join(f"    {at} = float({at}) * 1.5f;\n" for at in places) + "}" + end

    KernelGroup.codegen_group = edited


def child(name, wrong, calls):
    """The user's program. It prints the CPU seconds of each call."""
    case, seconds = CASES[name], []
    torch.manual_seed(0)
    if wrong:
        plant_fault(case)
    function, draw = case.build()
    compiled = torch.compile(function, dynamic=False)
    for _ in range(calls):
        arguments, start = draw(), time.process_time()
        result = compiled(*arguments)
        if case.backward:
            drawn = time.process_time()
            tangent = torch.randn_like(result) if result.dim() else None
            start += time.process_time() - drawn
            result.backward(tangent)
        seconds.append(time.process_time() - start)
        del arguments, result
    print(json.dumps(seconds))


class Run(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    calls: list[float]
    outcome: str


def run(name, *, checked, wrong=False, calls=1):
    command = [sys.executable, "-m", "benchmarks.sizes", "--child", name, "--calls", str(calls)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment |= {"ACCCHECK": str(int(checked)), "ACCCHECK_DIR": folder}
        options = {"env": environment, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command + ["--wrong"] * wrong, **options) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} did not run:\n{Path(log.name).read_text()}")
        said = outcome(Path(folder)) if checked else ""
    return Run(usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10, json.loads(printed), said)


def outcome(folder):
    (path,) = folder.glob("*/report.json")
    report = json.loads(path.read_text())
    kernels = [kernel for kernel in report["kernels"] if kernel.get("backend") != "extern"]
    counts = (f"{sum(k.get(n, 0) for k in kernels)} {n}" for n in ("passed", "failed", "skipped"))
    reasons = {r for tally in (*kernels, *report["graphs"]) for r in tally.get("skip_reasons", ())}
    return "; ".join([f"{report['conclusion']}: {', '.join(counts)}", *sorted(reasons)])


def warm(name, **options):
    run(name, **options)
    return run(name, **options)


def whole_process(name):
    own = warm(name, checked=False)
    print(f"{name}: {own.cpu_seconds:.1f} s and {own.peak_bytes >> 20:,} MB unchecked")
    for wrong in (False, True):
        got = warm(name, checked=True, wrong=wrong)
        cost = (
            f"{got.cpu_seconds / own.cpu_seconds:.1f}x, {got.peak_bytes - own.peak_bytes >> 20:+,}"
        )
        print(f"  {'wrong' if wrong else 'right'}: {cost} MB; {got.outcome}", flush=True)


def steady(name):
    runs = [
        run(name, checked=checked, wrong=wrong, calls=STEADY_CALLS)
        for checked, wrong in ((False, False), (True, False), (True, True))
    ]
    own, passing, failing = (statistics.mean(got.calls[FIRST_STEADY_CALL:]) for got in runs)
    print(f"{name}: {own * 1e3:.1f} ms a call unchecked")
    print(f"  passing: {passing / own:.1f}x that; {runs[1].outcome}")
    print(f"  failing: {failing / passing:.1f}x a passing call; {runs[2].outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--steady", action="store_true")
    parser.add_argument("--child", choices=CASES, help="be the measured program")
    parser.add_argument("--wrong", action="store_true")
    parser.add_argument("--calls", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if args.child:
        child(args.child, args.wrong, args.calls)
    else:
        for name in args.cases or (SMALL | LARGE if args.steady else LARGE):
            (steady if args.steady else whole_process)(name)


if __name__ == "__main__":
    main()

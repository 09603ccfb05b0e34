"""How the cost of checking grows: with the graph, with the tensors, and with the length of a run.

    python -m benchmarks.scaling compile [--layers 2 20] [--caches empty kernels all]
    python -m benchmarks.scaling steps
    python -m benchmarks.scaling blame [--layers 8 32]
    python -m benchmarks.scaling memory [--megabytes 64] [--models block]
    python -m benchmarks.scaling launches [--count 1000000] [--failing]
    python -m benchmarks.scaling import

Each takes --device cuda. Every measurement has a process of its own, set up by the environment.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._inductor.compile_fx
import torch._inductor.cpu_vec_isa

MB = 2**20
VARIANTS = {
    "unchecked": {},
    "kernels": {"ACCCHECK": "1", "ACCCHECK_STAGES": "0"},
    "checked": {"ACCCHECK": "1"},
}


def apart(device, environment, function, *args):
    """`function(device, *args)` in a new process. A fork spares the CPU's runs their imports."""
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
        environment = {"ACCCHECK_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1", **environment}
        return pool.submit(_run, environment, function, device, *args).result()


def _run(environment, function, *args):
    os.environ.update(environment)
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with open(Path(os.environ["ACCCHECK_DIR"], "log"), "w") as log:
        os.dup2(log.fileno(), 2)
    return function(*args)


def outcomes():
    """Of the generated kernels' launches so far."""
    from acccheck.session import activation

    if (session := activation.current()) is None:
        return ""
    kernels = [kernel for kernel in session.report.kernels if kernel.backend != "extern"]
    counts = [f"{sum(getattr(k, n) for k in kernels)} {n}" for n in ("passed", "failed", "skipped")]
    counts.append(f"{sum(graph.checked for graph in session.report.graphs)} whole-graph checks")
    tallies = [*kernels, *session.report.graphs]
    return ", ".join([*counts, *{reason for tally in tallies for reason in tally.skip_reasons}])


def first_call(device, layers):
    """CPU seconds, the compiler's subprocesses included, until the first call has returned."""
    from benchmarks.speed import gpt2

    step = gpt2(device, layers)(torch.compile)
    before = sum(os.times()[:4])
    step()
    return sum(os.times()[:4]) - before, outcomes()


def compile_time(args):
    import benchmarks.speed

    benchmarks.speed.hf.GPT2LMHeadModel  # noqa: B018  (imported on first use)

    def timed(variant, layers, caches):
        with tempfile.TemporaryDirectory() as empty:
            folders = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR") if caches == "empty" else ()
            environment = dict.fromkeys(folders, empty)
            function = first_call_uncached if caches == "kernels" else first_call
            return apart(args.device, VARIANTS[variant] | environment, function, layers)

    variants = ["unchecked", *args.variants]
    for layers in args.layers:
        if args.caches != ["empty"]:
            for variant in ("unchecked", "checked"):
                timed(variant, layers, "all")
        for caches in args.caches:
            rounds = [{v: timed(v, layers, caches) for v in variants} for _ in range(args.rounds)]
            plain = [times["unchecked"][0] for times in rounds]
            print(f"{layers} layers, cached: {caches}: {spread(plain, '.2f')} s unchecked")
            for variant in args.variants:
                ratios = [times[variant][0] / times["unchecked"][0] for times in rounds]
                print(f"  {variant:8} {spread(ratios, '.2f')}; {rounds[0][variant][1]}", flush=True)


def first_steps(device):
    """The CPU seconds until a BERT is built, and those of each of its first training steps."""
    from benchmarks.speed import bert

    step, seconds = bert(device)(torch.compile), [time.process_time()]
    for _ in range(20):
        start = time.process_time()
        step()
        seconds.append(time.process_time() - start)
    return seconds, outcomes()


def steps_time(args):
    """A whole short job on warm caches. A fork has its imports from this process."""
    import benchmarks.speed

    benchmarks.speed.hf.BertForMaskedLM  # noqa: B018  (imported on first use)
    imports = time.process_time() if args.device == "cpu" else 0
    rounds = [
        [apart(args.device, VARIANTS[name], first_steps) for name in ("unchecked", "checked")]
        for _ in range(1 + args.rounds)
    ][1:]
    whole = [(imports + sum(on)) / (imports + sum(off)) for (off, _), (on, _) in rounds]
    steps = [sum(on[1:]) / sum(off[1:]) for (off, _), (on, _) in rounds]
    later = [max(on[2:]) / statistics.median(off[2:]) for (off, _), (on, _) in rounds]
    print(f"the process: {spread(whole, '.2f')}; its 20 steps alone: {spread(steps, '.2f')}")
    print(f"the slowest step after the first: {spread(later, '.0f')}; {rounds[0][1][1]}")


def first_call_uncached(device, layers):
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    return first_call(device, layers)


def first_call_with_fault(device, layers, stage):
    from acccheck.session import activation
    from benchmarks.passes.planting import Fault

    with torch._inductor.config.patch(Fault("scale", stage, False, 0.002, 0).options()):
        seconds, _ = first_call(device, layers)
    session = activation.current()
    return seconds, session and [(f.name, f.culprit) for f in session.report.failures]


def blame_time(args):
    """Until a faulty pass is named, over one plain compile-and-run, both on empty caches."""

    def timed(variant, layers, stage):
        with tempfile.TemporaryDirectory() as empty:
            environment = VARIANTS[variant] | {"TORCHINDUCTOR_CACHE_DIR": empty}
            return apart(args.device, environment, first_call_with_fault, layers, stage)

    import benchmarks.speed

    benchmarks.speed.hf.GPT2LMHeadModel  # noqa: B018  (imported on first use)
    for layers in args.layers:
        plain, _ = timed("unchecked", layers, "post_grad")
        for stage in ("post_grad", "joint_graph"):
            seconds, named = timed("checked", layers, stage)
            print(f"{layers} layers, {stage}: {seconds / plain:.2f}x of {plain:.0f} s; {named}")


def block(x, w):
    hidden = torch.nn.functional.layer_norm(x, x.shape[-1:], w[0], w[1]) @ w
    return (torch.nn.functional.gelu(hidden, approximate="tanh") @ w + x).softmax(-1)


def centred(x, w):
    """No row can be judged without the others."""
    return x - x.mean(0)


# With the tensors of x's size among the arguments of the largest kernel.
MEMORY_MODELS = {
    "block": (block, 2),
    "softmax": (lambda x, w: x.softmax(-1), 2),
    "centred": (centred, 2),
}


def peak_memory(device, model, megabytes):
    """Over three calls, above what the compiled model and its input hold."""
    x, w = torch.randn(megabytes * MB // 256, 64, device=device), torch.randn(64, 64, device=device)
    compiled = torch.compile(MEMORY_MODELS[model][0], dynamic=False)
    with torch.no_grad():
        compiled(x[:64].clone(), w)  # loads the compiler and the checker
        before = memory_now(device)
        for _ in range(3):
            compiled(x, w)
    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (on_cpu if device == "cpu" else torch.cuda.max_memory_allocated()) - before, outcomes()


def memory_now(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory(args):
    for model in args.models:
        peaks = {
            variant: apart(args.device, environment, peak_memory, model, args.megabytes)
            for variant, environment in VARIANTS.items()
            if variant in ("unchecked", *args.variants)
        }
        own, _ = peaks.pop("unchecked")
        largest = MEMORY_MODELS[model][1] * args.megabytes * MB
        print(
            f"{model}: {own / MB:.0f} MB unchecked; largest kernel's arguments {largest // MB} MB"
        )
        for variant, (peak, said) in peaks.items():
            added = f"{(peak - own) / MB:+.0f} MB, {(peak - own) / largest:.1f}x the arguments"
            print(f"  {variant:12} {added}; {said}", flush=True)


def long_run(device, count, failing):
    """Ten kernels a call. With `failing`, one of them fails at every launch."""

    def model(x, w):
        for _ in range(9):
            x = x.sin() @ w
        return x.relu()

    for kind in (torch._inductor.config.cpp, torch._inductor.config.triton):
        kind.inject_relu_bug_TESTING_ONLY = "accuracy" if failing else None
    x, w = torch.randn(4, 8, device=device), torch.randn(8, 8, device=device)
    compiled, rows, folder = torch.compile(model), [], Path(os.environ["ACCCHECK_DIR"])
    marks = {count // 1000, count // 100, count // 10}
    with torch.no_grad():
        for call in range(1, count // 10 + 1):
            compiled(x, w)
            if call in marks:
                log = (folder / "log").stat().st_size
                disk = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file()) - log
                rows.append((call * 10, memory_now("cpu"), memory_now(device), disk, log))
    return rows, outcomes()


def launches(args):
    rows, said = apart(args.device, VARIANTS["checked"], long_run, args.count, args.failing)
    print(f"{'launches':>10} {'RSS MB':>8} {'device MB':>10} {'disk KB':>8} {'log KB':>7}")
    for count, host, device, disk, log in rows:
        print(f"{count:10,} {host / MB:8.1f} {device / MB:10.1f} {disk >> 10:8} {log >> 10:7}")
    print(said)


def import_time(args):
    """The entry point is held back, and then loaded and called under a timer."""
    for variant in ("unchecked", "checked"):
        times = []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:
                profile = subprocess.run(
                    [sys.executable, "-c", IMPORT_TIMER],
                    env={**os.environ, **VARIANTS[variant], "ACCCHECK_DIR": folder},
                    capture_output=True,
                    text=True,
                    check=True,
                )
            times.append(float(profile.stdout) * 1e3)
        print(f"{variant}: acccheck adds {spread(times, '.1f')} ms to `import torch`")


IMPORT_TIMER = """
import os, time
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch
start = time.thread_time()
import acccheck.autoload
acccheck.autoload.install()
print(time.thread_time() - start)
"""


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    commands = {"compile": compile_time, "memory": memory, "launches": launches}
    commands |= {"steps": steps_time, "blame": blame_time, "import": import_time}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=commands)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, nargs="+", default=[2])
    caches = ["empty", "kernels", "all"]
    parser.add_argument("--caches", nargs="+", choices=caches, default=caches)
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument("--models", nargs="+", choices=MEMORY_MODELS, default=list(MEMORY_MODELS))
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--failing", action="store_true")
    checked = list(VARIANTS)[1:]
    parser.add_argument("--variants", nargs="+", choices=checked, default=checked)
    args = parser.parse_args()
    if args.device == "cpu" and args.what != "import":
        torch._inductor.cpu_vec_isa.pick_vec_isa()  # seconds of probing, the same for all
    commands[args.what](args)


if __name__ == "__main__":
    main()

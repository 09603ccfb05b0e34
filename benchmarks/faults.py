"""Faults planted in the source of generated kernels, and how many of them are caught.

    python -m benchmarks.faults --backend cpp|interpreter|cuda [--faults N] [--seed N] [--jobs N]

Each model's training step is compiled once, and the inputs of its wrappers are recorded. A fault is
a seeded draw of a kind, a phase, a kernel and an edit (`mutations.py`). The edited and the unedited
kernel first run on the same arguments, without the checker; an edit that changes no bit is drawn
again. The wrapper then runs from end to end with the edited kernel in it, in a new session. The
fault is caught if that kernel is named, and no other.

Two other verdicts get the same inputs, outputs and eager reference: torch_npu's fixed tolerances,
and `torch._dynamo.utils.same` with a float64 reference. They are credited whenever they object to
the edited kernel, even if they object to it unedited, or to others as well.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
import os
import queue
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import acccheck
from acccheck import activation, api, kernels
from acccheck.copies import copy_values, raw_bytes, storage_key
from acccheck.patching import Patch, PatchSet
from acccheck.report.log import logger
from benchmarks import mutations
from benchmarks.zoo import NAMES

DEFAULT_MODELS = "gpt2 llama bert t5 mixtral resnet"
# An optimizer has few kernels, so it gets a share of its own.
PHASES = {"forward": 9, "backward": 9, "optimizer": 2}
# `acc_comp_tol` in torch_npu/_inductor/config.py.
NPU_RTOL = collections.defaultdict(lambda: 1.3e-6, {torch.float16: 1e-3, torch.bfloat16: 1.6e-2})
NPU_ATOL = 1e-5
# The last step is recorded: by then the optimizer's moments are not zero.
STEPS = 2
MAX_DRAWS = 30
# What new buffers hold when bits are compared, so that a dropped store does not depend on luck.
JUNK = 0x5A
VERDICTS = ("acccheck", "fixed", "same")


@dataclasses.dataclass
class Wrapper:
    phase: str
    graph: object
    inputs: list
    names: dict  # the globals of its module

    @functools.cached_property
    def unedited(self):
        return checked_run(self)

    def run(self):
        torch.manual_seed(0)
        inputs = copy_values(self.inputs, margin=None)
        with torch.no_grad():
            return [*self.graph(list(inputs)), *inputs]

    def run_on_junk(self, stands):
        """Unchecked, with other kernels in place. Gives the results, and the inputs as left."""
        junk = {k: _junk(v) for k, v in self.names.items() if k.startswith("empty_strided_c")}
        with mock.patch.dict(self.names, junk | stands):
            return [value.flatten().cpu() for value in self.run() if torch.is_tensor(value)]


def _junk(allocate):
    def allocated(*args):
        tensor = allocate(*args)
        raw_bytes(tensor, 0, tensor.untyped_storage().nbytes()).fill_(JUNK)
        return tensor

    return allocated


class Stand:
    """Takes a kernel's place in a wrapper's globals."""

    def __init__(self, original, launch):
        self._original, self.run = original, launch

    def __call__(self, *args):
        return self.run(*args)

    def __getattr__(self, name):
        return getattr(self._original, name)


@dataclasses.dataclass(eq=False)
class Kernel:
    wrapper: Wrapper
    name: str
    definition: object
    launches: list = dataclasses.field(default_factory=list)

    @functools.cached_property
    def edits(self):
        found = mutations.edits(self.definition.source, self.definition.backend)
        return {kind: [edit for edit in found if edit.kind == kind] for kind in mutations.KINDS}

    @functools.cached_property
    def right(self):
        """Built as a mutant is, so that the edit is the only difference."""
        return self.memory_after(self.build(self.definition.source))

    def build(self, source):
        if self.definition.backend == "cpp":
            return kernels.cpp_kernel(self.definition.argtypes, source)
        config = kernels.launch_config(self.wrapper.names[self.name])
        return kernels.triton_kernel(self.definition.function, source, config).run

    def memory_after(self, launch):
        """All of every argument's storage, after each recorded launch."""
        memory = []
        for recorded in self.launches:
            args = copy_values(recorded, margin=None)
            launch(*args)
            tensors = {storage_key(a): a for a in args if torch.is_tensor(a) and a.numel()}
            memory += [_whole(tensor).cpu() for tensor in tensors.values()]
        return memory

    def recorder(self):
        original = self.wrapper.names[self.name]

        def launch(*args, **kwargs):
            self.launches.append(copy_values(args, margin=None))
            return getattr(original, "run", original)(*args, **kwargs)

        return Stand(original, launch)


def _whole(tensor):
    size = tensor.untyped_storage().nbytes()
    memory = raw_bytes(tensor, 0, size - size % tensor.element_size())
    return memory if tensor.dtype == torch.bool else memory.view(tensor.dtype)


def record_wrappers(model, dtype, device):
    from benchmarks.models import workload

    def attach(original):
        def attached(names, literal):
            enter = original(names, literal)

            def entered(*args):
                wrappers[-1].names = names
                return enter(*args)

            return entered

        return attached

    def call(original):
        def called(graph, inputs):
            phase = "backward" if graph.fx_kwargs.get("is_backward") else "forward"
            if phase == "forward" and any(w.phase == "backward" for w in wrappers):
                phase = "optimizer"
            wrappers.append(Wrapper(phase, graph, copy_values(inputs, margin=None), {}))
            return original(graph, inputs)

        return called

    wrappers = []
    patches = [
        Patch("acccheck.runtime:attach", attach),
        Patch("torch._inductor.output_code:CompiledFxGraph.__call__", call),
    ]
    with acccheck.checking(stages=False, kernels="!*"), PatchSet(patches):
        step = workload(model, "training", getattr(torch, dtype), device)
        for _ in range(STEPS):
            wrappers.clear()
            step()
    for wrapper in wrappers:
        if not wrapper.names and _definitions(wrapper):
            raise RuntimeError(f"a {wrapper.phase} wrapper with kernels has no plan")
    # Copies, as `entered` stays in the wrappers.
    return [dataclasses.replace(wrapper) for wrapper in wrappers if wrapper.names]


def _definitions(wrapper):

    from acccheck.definitions import definitions

    return definitions(wrapper.graph.source_code)


def record_kernels(wrapper):
    found = [Kernel(wrapper, name, text) for name, text in _definitions(wrapper).items()]
    stands = {kernel.name: kernel.recorder() for kernel in found}
    wrapper.run_on_junk(stands)
    return [kernel for kernel in found if kernel.launches]


def difference(right, wrong):
    """How far two lists of tensors are apart, or None if they have the same bits."""
    pairs = [(a, b, _ordinal(a) != _ordinal(b)) for a, b in zip(right, wrong, strict=True)]
    pairs = [(a, b, changed) for a, b, changed in pairs if changed.any()]
    if not pairs:
        return None
    return {
        "changed": sum(int(changed.sum()) for _, _, changed in pairs),
        "elements": sum(a.numel() for a, _, _ in pairs),
        "ulps": max(int((_ordinal(a) - _ordinal(b)).abs().max()) for a, b, _ in pairs),
        "of_largest": max(_relative(a, b, changed) for a, b, changed in pairs),
        "dtypes": sorted({str(a.dtype).removeprefix("torch.") for a, _, _ in pairs}),
    }


def _ordinal(tensor):
    """Neighbouring floats get neighbouring integers, and so do the two zeros."""
    if not tensor.is_floating_point():
        return (tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor).long()
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    bits = tensor.view(word).long()
    return torch.where(bits < 0, torch.iinfo(word).min - bits - 1, bits)


def _relative(right, wrong, changed):
    largest = right.double().nan_to_num(0, 0, 0).abs().max().clamp(min=sys.float_info.min)
    gaps = (right.double() - wrong.double())[changed].abs().nan_to_num(math.inf)
    return float(gaps.max() / largest)


class InFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.view.dtype:
            args, kwargs = tree_map(_widened_dtype, (args, kwargs))
        return op(*args, **(kwargs or {}))


def _widened_dtype(value):
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _widened(value):
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return value
    return _whole(value).double().as_strided(value.shape, value.stride(), value.storage_offset())


def objections(reference, inputs, actual):
    """Which of the other verdicts fail a launch."""
    from torch._dynamo.utils import same

    eager = list(reference(*inputs))
    wide = [_widened(value) for value in inputs]
    with InFloat64():
        exact = list(reference(*wide))
    close = all(
        torch.isclose(a.double(), e.double(), NPU_RTOL[a.dtype], NPU_ATOL, equal_nan=True).all()
        for a, e in zip(actual, eager, strict=True)
    )
    alike = same(eager, list(actual), exact, equal_nan=True, log_error=lambda *_: None)
    return [name for name, passed in (("fixed", close), ("same", alike)) if not passed]


def checked_run(wrapper, watched=None, **settings):
    """Gives the report, and what the other verdicts say of the `watched` kernel, or of all.

    That is a count of their objections, and for each kernel that they judged, who objected.
    """

    def noted(original):
        def initialize(check, *args, **kwargs):
            original(check, *args, **kwargs)
            if watched is None or any(station.name == watched for station in check.stations):
                checks.append(check)

        return initialize

    def beside(original):
        def judged(judge, inputs, actual):
            if check := next((c for c in checks if vars(c).get("judge") is judge), None):
                try:
                    found = objections(judge.reference, inputs, actual)
                except Exception as error:
                    found = []
                    others["other verdicts raised"] += 1
                    print(f"the other verdicts raised {error!r:.300}", file=sys.stderr)
                others.update(found)
                for station in check.stations:
                    objectors.setdefault(station.name, set()).update(found)
            return original(judge, inputs, actual)

        return judged

    others, checks, objectors = collections.Counter(), [], {}
    patches = [
        Patch("acccheck.runtime.check:Check.__init__", noted),
        Patch("acccheck.verdict:Judge.__call__", beside),
        # The search for the guilty op compiles, and comes after the kernel is named.
        Patch("acccheck.runtime.failures:_diagnose", lambda _: lambda *_: None, optional=True),
    ]
    chosen = api.block_settings(stages=False, max_snapshots=0, **settings)
    with PatchSet(patches), activation.block(chosen, quiet=True) as session:
        try:
            wrapper.run()
        except Exception:
            if watched is None:
                raise
            others["wrapper raised"] += 1
    if watched and not objectors:
        others["no verdict was asked"] += 1
    return session.report, others, objectors


@functools.lru_cache(1)
def bench(model, dtype, device):
    logger.disabled = True
    torch.set_num_threads(1)
    if device == "cuda":
        from torch._inductor import config

        # One launch config for each kernel, as compiling the others takes most of the time.
        config.triton.autotune_pointwise = False
    wrappers = record_wrappers(model, dtype, device)
    return wrappers, [kernel for wrapper in wrappers for kernel in record_kernels(wrapper)]


def false_alarms(workload):
    """The launches of unedited kernels that each verdict fails."""
    counts = collections.Counter()
    for wrapper in bench(*workload)[0]:
        report, others, _ = wrapper.unedited
        counts.update(others, launches=sum(kernel.checked for kernel in report.kernels))
        counts.update(acccheck=sum(kernel.failed for kernel in report.kernels))
        for failure in report.failures:
            print("FALSE ALARM", *workload, failure.message[:600], flush=True)
    return counts


def draw(workload, seed, number):
    """An edit that changes a bit, and a count of those that were left out before it."""
    rng = random.Random(repr((workload[:2], seed, number)))
    kind, left_out = rng.choice(mutations.KINDS), collections.Counter()
    able = [kernel for kernel in bench(*workload)[1] if kernel.edits[kind]]
    in_phase = collections.Counter(kernel.wrapper.phase for kernel in able)
    weights = [PHASES[k.wrapper.phase] / in_phase[k.wrapper.phase] for k in able]
    for _ in range(MAX_DRAWS):
        [kernel] = rng.choices(able, weights)
        edit, right = rng.choice(kernel.edits[kind]), kernel.right
        try:
            mutant = kernel.build(edit.apply(kernel.definition.source))
            wrong = kernel.memory_after(mutant)
        except Exception as error:
            left_out["does not compile or run"] += 1
            print(f"left out {edit.new.strip()!r}: {error!r:.200}", file=sys.stderr)
            _require_device()
            continue
        if size := difference(right, wrong):
            return kernel, edit, mutant, size, left_out
        left_out["changes no bit"] += 1
    raise RuntimeError(f"no {kind} edit changed a bit in {MAX_DRAWS} draws: {dict(left_out)}")


def plant(workload, seed, number):
    kernel, edit, mutant, size, left_out = draw(workload, seed, number)
    wrapper, settings = kernel.wrapper, {}
    if workload[2] == "cuda" and any("float" not in dtype for dtype in size["dtypes"]):
        # A wrong index would trip an assert in a later kernel, which a GPU does not recover from.
        settings["fallback"] = "failed"
    stands = {kernel.name: Stand(wrapper.names[kernel.name], mutant)}
    with mock.patch.dict(wrapper.names, stands):
        report, others, _ = checked_run(wrapper, kernel.name, **settings)
    _require_device()
    named = sorted({failure.name for failure in report.failures})
    if not named and not settings:  # The wrapper runs again, and no index may be wrong.
        others.update(circumstances(kernel, stands))
    elif any(kernel.name in f.details.get("checked_with", ()) for f in report.failures):
        others["listed as checked together with the named kernel"] += 1
    return {
        **{"model": workload[0], "dtype": workload[1], "number": number, "phase": wrapper.phase},
        **{"kernel": kernel.name, **dataclasses.asdict(edit), **size, "left_out": dict(left_out)},
        **{"acccheck": named == [kernel.name], **{v: v in others for v in VERDICTS[1:]}},
        "named": named,
        "failed_unedited_by": sorted(wrapper.unedited[2].get(kernel.name, ())),
        "skips": [why for k in report.kernels if k.name == kernel.name for why in k.skip_reasons],
        "notes": sorted(others.keys() - VERDICTS),
    }


def circumstances(kernel, stands):
    """What helps to understand a miss, which it remains."""
    if not difference(kernel.wrapper.run_on_junk({}), kernel.wrapper.run_on_junk(stands)):
        yield "changes no bit of the wrapper's results"
    if difference(kernel.right, kernel.memory_after(kernel.build(kernel.definition.source))):
        yield "the unedited kernel's bits vary from run to run"


def _require_device():
    """Raises if a kernel has broken the GPU's context."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Worker:
    """A process that is replaced when a call fails, and killed at the deadline."""

    def __init__(self, deadline):
        self._deadline, self._pool, self._pid = deadline, None, None

    @property
    def late(self):
        return self._deadline is not None and time.monotonic() >= self._deadline

    def call(self, function, *args):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        timeout = self._deadline and max(self._deadline - time.monotonic(), 0)
        try:
            return self._pool.submit(function, *args).result(timeout)
        except Exception:
            for child in multiprocessing.active_children():
                if child.pid == self._pid:
                    child.kill()
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = self._pid = None


@dataclasses.dataclass
class Results:
    faults: list = dataclasses.field(default_factory=list)
    clean: list = dataclasses.field(default_factory=list)  # dtype, and `false_alarms`
    broken: list = dataclasses.field(default_factory=list)


def work(tasks, seed, deadline, results):
    with contextlib.closing(Worker(deadline)) as worker, contextlib.suppress(queue.Empty):
        while not worker.late:
            run_workload(worker, *tasks.get_nowait(), seed, results)


def run_workload(worker, workload, numbers, seed, results):
    def attempt(what, function, *args):
        try:
            return worker.call(function, workload, *args)
        except Exception as error:
            if not worker.late:
                results.broken.append(f"{' '.join(workload)}, {what}: {error!r:.300}")
                print(traceback.format_exc()[-3000:], file=sys.stderr, flush=True)

    start = time.monotonic()
    if (counts := attempt("the unedited model", false_alarms)) is None:
        return
    results.clean.append((workload[1], counts))
    print(*workload, f"ready in {time.monotonic() - start:.0f} s:", dict(counts), flush=True)
    for number in numbers:
        if not worker.late and (fault := attempt(f"fault {number}", plant, seed, number)):
            results.faults.append(fault)


def one_unit(fault):
    """No element moved further than rounding the other way would have moved it."""
    return fault["ulps"] <= 1 and all("float" in dtype for dtype in fault["dtypes"])


def print_misses(faults):
    for fault in faults:
        if not fault["acccheck"]:
            print(
                "\n{label} {model} {dtype} #{number} {phase} {kind} {kernel:.70}\n"
                "  {changed} of {elements} elements of {dtypes}, up to {ulps} ulp,"
                " {of_largest:.1e} of the largest".format(
                    label="WRONG NAME" if fault["named"] else "MISS", **fault
                )
            )
            print(f"  - {fault['old'].strip():.160}\n  + {fault['new'].strip():.160}")
            for key in ("named", "skips", "notes"):
                if fault[key]:
                    print(f"  {key}: {fault[key]!s:.300}")


def print_table(backend, results):
    def row(label, total, counts):
        cells = [f"{counts[v]} ({counts[v] / max(total, 1):.1%})" for v in VERDICTS]
        print(f"| {label} | {total} | {' | '.join(cells)} |")

    faults = results.faults
    groups = {"all": faults}
    for key in ("kind", "dtype", "phase"):
        for value in sorted({fault[key] for fault in faults}):
            groups[value] = [fault for fault in faults if fault[key] == value]
    groups["moves no element by over 1 ulp"] = list(filter(one_unit, faults))
    groups["the others"] = list(itertools.filterfalse(one_unit, faults))
    fair = [fault for fault in faults if not fault["failed_unedited_by"]]
    groups["in kernels that the other two pass unedited"] = fair
    print(f"\n| {backend} | of | acccheck | fixed tolerances | `same` |\n|---|---|---|---|---|")
    for label, group in groups.items():
        row(label, len(group), {v: sum(fault[v] for fault in group) for v in VERDICTS})
    for dtype in sorted({dtype for dtype, _ in results.clean}):
        counts = sum((c for d, c in results.clean if d == dtype), collections.Counter())
        row(f"false alarms, {dtype} launches", counts["launches"], counts)
    left_out = sum((collections.Counter(f["left_out"]) for f in faults), collections.Counter())
    print("\nFaults for which some kernel failed:", sum(bool(f["named"]) for f in faults))
    print("Edits left out:", dict(left_out))
    print("Notes:", dict(collections.Counter(note for f in faults for note in f["notes"])))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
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
    workloads = list(itertools.product(args.models, args.dtypes, [device]))
    tasks, results = queue.SimpleQueue(), Results()
    for at, workload in enumerate(workloads):
        tasks.put((workload, range(len(range(at, args.faults, len(workloads))))))
    deadline = args.seconds and time.monotonic() + args.seconds
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as threads:
        os.environ["ACCCHECK_DIR"] = folder
        jobs = [threads.submit(work, tasks, args.seed, deadline, results) for _ in range(args.jobs)]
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
        f" {len(workloads)} models ran; seed {args.seed}, torch {torch.__version__}"
    )
    return 1 if results.broken or not results.faults else 0


if __name__ == "__main__":
    sys.exit(main())

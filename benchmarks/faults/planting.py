"""Drawing one fault, planting it, and noting who catches it."""

import collections
import dataclasses
import functools
import random
import sys
from unittest import mock

import torch

from acccheck.report.log import logger

from . import mutations
from .distance import difference
from .recording import Stand, record_kernels, record_wrappers
from .verdicts import VERDICTS, checked_run, unedited_run

# An optimizer has few kernels, so it gets a share of its own.
PHASES = {"forward": 9, "backward": 9, "optimizer": 2}
MAX_DRAWS = 30


@functools.lru_cache(1)
def bench(model, dtype, device):
    unedited_run.cache_clear()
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
        report, others, _ = unedited_run(wrapper)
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
    edited = dataclasses.replace(kernel.definition, source=edit.apply(kernel.definition.source))
    with mock.patch.dict(wrapper.names, stands):
        report, others, _ = checked_run(wrapper, kernel.name, edited, **settings)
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
        "failed_unedited_by": sorted(unedited_run(wrapper)[2].get(kernel.name, ())),
        "skips": [why for k in report.kernels if k.name == kernel.name for why in k.skip_reasons],
        "notes": sorted(others.keys() - VERDICTS),
    }


def circumstances(kernel, stands):
    """What helps to understand a miss, which it remains."""
    try:
        if not difference(kernel.wrapper.run_on_junk({}), kernel.wrapper.run_on_junk(stands)):
            yield "changes no bit of the wrapper's results"
    except RuntimeError:
        yield "unchecked, it makes a later kernel raise"
    if difference(kernel.right, kernel.memory_after(kernel.build(kernel.definition.source))):
        yield "the unedited kernel's bits vary from run to run"


def _require_device():
    """Raises if a kernel has broken the GPU's context."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

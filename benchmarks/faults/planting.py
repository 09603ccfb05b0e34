"""Drawing one fault, planting it, and noting who catches it."""

import collections
import dataclasses
import functools
import pathlib
import random
import sys
import typing
from unittest import mock

import torch

from acccheck.base.log import logger

from . import mutations
from .distance import difference
from .kept import as_data
from .recording import Stand, record_kernels, record_wrappers
from .verdicts import VERDICTS, checked_run, unedited_run

# An optimizer has few kernels, so it gets a share of its own.
PHASES = {"forward": 9, "backward": 9, "optimizer": 2}
MAX_DRAWS = 30
LARGE = 2**20


class Workload(typing.NamedTuple):
    model: str
    dtype: str
    device: str
    large: bool = False

    def __str__(self):
        return f"{self.model} {self.dtype} {self.device}{' large' * self.large}"


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int
    kinds: tuple = mutations.KINDS
    alone: bool = False  # whether the edited kernel is the only one that is checked
    keep: pathlib.Path | None = None  # a folder for the launches that are missed


@functools.lru_cache(1)
def bench(model, dtype, device, large):
    unedited_run.cache_clear()
    logger.disabled = True
    torch.set_num_threads(1)
    if device == "cuda":
        from torch._inductor import config

        # One launch config for each kernel, as compiling the others takes most of the time.
        config.triton.autotune_pointwise = False
    wrappers = record_wrappers(model, dtype, device, large)
    kernels = [kernel for wrapper in wrappers for kernel in record_kernels(wrapper)]
    return wrappers, [kernel for kernel in kernels if not large or kernel.largest > LARGE]


def false_alarms(workload):
    """The launches of unedited kernels that each verdict fails."""
    counts = collections.Counter()
    for wrapper in bench(*workload)[0]:
        report, others, _ = unedited_run(wrapper)
        counts.update(others, launches=sum(kernel.checked for kernel in report.kernels))
        counts.update(acccheck=sum(kernel.failed for kernel in report.kernels))
        for failure in report.failures:
            print("FALSE ALARM", workload, failure.message[:600], flush=True)
    return counts


def draw(workload, options, number):
    """An edit that changes a bit, and a count of those that were left out before it."""
    rng = random.Random(repr((workload[:2], options.seed, number)))
    kind, left_out = rng.choice(options.kinds), collections.Counter()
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


def plant(workload, options, number):
    kernel, edit, mutant, size, left_out = draw(workload, options, number)
    wrapper, settings = kernel.wrapper, {"kernels": kernel.name} if options.alone else {}
    if workload.device == "cuda" and any("float" not in dtype for dtype in size["dtypes"]):
        # A wrong index would trip an assert in a later kernel, which a GPU does not recover from.
        settings["fallback"] = "failed"
    stands = {kernel.name: Stand(wrapper.names[kernel.name], mutant)}
    edited = dataclasses.replace(kernel.definition, source=edit.apply(kernel.definition.source))
    launches = []
    note = (lambda *launch: launches.append(as_data(*launch))) if options.keep else None
    with mock.patch.dict(wrapper.names, stands):
        report, others, _ = checked_run(wrapper, kernel.name, edited, note, **settings)
    _require_device()
    named = sorted({failure.name for failure in report.failures})
    if not named and launches:
        name = f"{workload} seed {options.seed} {edit.kind} {number}.pth".replace(" ", "_")
        torch.save({"edit": dataclasses.asdict(edit), "launches": launches}, options.keep / name)
    # The wrapper runs again, and no index may be wrong.
    if not named and "fallback" not in settings:
        others.update(circumstances(kernel, stands))
    elif any(kernel.name in f.details.get("checked_with", ()) for f in report.failures):
        others["listed as checked together with the named kernel"] += 1
    return {
        **{"model": workload.model, "dtype": workload.dtype, "number": number},
        **{"phase": wrapper.phase, "factor": edit.factor, "largest": kernel.largest},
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

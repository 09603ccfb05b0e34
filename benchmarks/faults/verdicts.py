"""A wrapper's run under acccheck, with two other verdicts on the same launches."""

import collections
import dataclasses
import functools
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from acccheck import api
from acccheck.base.patching import Patch, PatchSet
from acccheck.inductor.planner.widths import read_widths
from acccheck.session import activation

from .recording import whole_storage

# `acc_comp_tol` in torch_npu/_inductor/config.py.
NPU_RTOL = collections.defaultdict(lambda: 1.3e-6, {torch.float16: 1e-3, torch.bfloat16: 1.6e-2})
NPU_ATOL = 1e-5
VERDICTS = ("acccheck", "fixed", "same")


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
    return (
        whole_storage(value)
        .double()
        .as_strided(value.shape, value.stride(), value.storage_offset())
    )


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


def replanned(unit, definition):
    if widths := read_widths(definition):
        return dataclasses.replace(unit, literals=widths.literals)
    return dataclasses.replace(unit, in_float32=False, literals=(), reloaded=())


def checked_run(wrapper, watched=None, edited=None, note=None, **settings):
    """Gives the report, and what the other verdicts say of the `watched` kernel, or of all.

    That is a count of their objections, and for each kernel that they judged, who objected.
    `edited` is the watched kernel's definition, which the plan would have been made from.
    `note` is called with the unit, the inputs and the outputs of each launch of it.
    """

    def noted(original):
        def initialize(check, *args, **kwargs):
            original(check, *args, **kwargs)
            if watched is None or any(site.name == watched for site in check.sites):
                checks.append(check)
                if edited and check.unit.in_float32:
                    check.unit = replanned(check.unit, edited)

        return initialize

    def beside(original):
        def judged(judge, inputs, actual):
            if check := next((c for c in checks if vars(c).get("judge") is judge), None):
                if note:
                    note(check.unit, inputs, actual)
                try:
                    found = objections(judge.reference, inputs, actual)
                except Exception as error:
                    found = []
                    others["other verdicts raised"] += 1
                    print(f"the other verdicts raised {error!r:.300}", file=sys.stderr)
                others.update(found)
                for site in check.sites:
                    objectors.setdefault(site.name, set()).update(found)
            return original(judge, inputs, actual)

        return judged

    others, checks, objectors = collections.Counter(), [], {}
    patches = [
        Patch("acccheck.kernel_check.schedule:KernelCheck.__init__", noted),
        Patch("acccheck.verdict:Judge.__call__", beside),
        # The search for the guilty op compiles, and comes after the kernel is named.
        Patch("acccheck.kernel_check.failures:_diagnose", lambda _: lambda *_: None, optional=True),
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


@functools.cache
def unedited_run(wrapper):
    return checked_run(wrapper)

"""State that a serving engine sets only while it compiles, and that its passes read."""

from __future__ import annotations

import copy
import sys

from ...base.patching import Patch

# Each global, and whether the passes write to it.
_GLOBALS = {
    "vllm.compilation.passes.inductor_pass:_pass_context": True,
    "vllm.config.vllm:_current_vllm_config": False,
}


def as_now() -> list[Patch]:
    """Patches that bring back the values of this moment, for a later compilation of ours."""
    patches = []
    for target, is_written in _GLOBALS.items():
        module, _, name = target.partition(":")
        if (value := getattr(sys.modules.get(module), name, None)) is not None:
            patches.append(_bringing_back(target, copy.deepcopy(value) if is_written else value))
    return patches


def _bringing_back(target: str, value: object) -> Patch:
    return Patch(target, lambda _: value)

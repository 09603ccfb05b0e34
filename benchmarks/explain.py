"""`acccheck.explain` on the zoo in bfloat16, with its options applied afterwards.

    python -m benchmarks.explain [MODEL ...]
    python -m benchmarks.explain --cases

The answer is right if it is not "bug", if it is "same" just where the bits are, and if the options
that it gives hold for the largest result in a compilation of our own. Of `tests/cases`, no benign
one may be called a bug, and no miscompile rounding.
"""

import sys
import time

import torch
from torch.utils._pytree import tree_leaves

import acccheck
from benchmarks import models
from benchmarks.zoo import NAMES
from tests import cases


def largest_result(model, inputs):
    return max(filter(torch.is_tensor, tree_leaves(model(**inputs))), key=torch.numel)


def explain_cases():
    saved = torch._inductor.config.save_config()
    for kind, wrong in ("benign", "bug"), ("kernel", "rounding"), ("graph", "rounding"):
        for name in cases.names(kind):
            case = cases.load(name)
            torch.set_flush_denormal(getattr(case, "FLUSH_DENORMAL", False))
            *earlier, args = case.inputs()
            found = acccheck.explain(case.fn, *args, compile=case.COMPILE, earlier=earlier)
            judged = "WRONG" if found.verdict == wrong else "right"
            print(kind, name, judged, found.verdict, found.options, found.compilations, flush=True)
            torch._inductor.config.load_config(saved)


def main():
    for name in sys.argv[1:] or NAMES.split():
        torch.manual_seed(0)
        model, inputs = models.MODELS[name]()
        model.bfloat16()
        inputs = {k: v.bfloat16() if v.is_floating_point() else v for k, v in inputs.items()}
        started = time.perf_counter()
        with torch.no_grad():
            found = acccheck.explain(model.eval(), **inputs)
            seconds = time.perf_counter() - started
            torch.compiler.reset()
            compiled = largest_result(torch.compile(model, options=found.options), inputs)
            is_same = torch.equal(compiled, largest_result(model, inputs))
        is_right = found.verdict != "bug" and is_same == (
            found.verdict == "same" or bool(found.options)
        )
        cost = f"{found.compilations} compilations, {seconds:.0f} s"
        print(f"{name}: {'right' if is_right else 'WRONG'}, {cost}")
        print(found, flush=True)


if __name__ == "__main__":
    explain_cases() if "--cases" in sys.argv else main()

"""`acccheck.explain` on the zoo in bfloat16, with its options applied afterwards.

    python -m benchmarks.explain [MODEL ...]

The answer is right if it is not "bug", if it is "same" just where the bits are, and if the options
that it gives hold in a compilation of our own.
"""

import sys
import time

import torch
from torch.utils._pytree import tree_leaves

import acccheck
from benchmarks import models
from benchmarks.zoo import NAMES


def results(model, inputs):
    return [leaf for leaf in tree_leaves(model(**inputs)) if torch.is_tensor(leaf)]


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
            compiled = results(torch.compile(model, options=found.options), inputs)
            is_same = all(map(torch.equal, compiled, results(model, inputs)))
        is_right = found.verdict != "bug" and is_same == (
            found.verdict == "same" or bool(found.options)
        )
        cost = f"{found.compilations} compilations, {seconds:.0f} s"
        print(f"{name}: {'right' if is_right else 'WRONG'}, {cost}")
        print(found, flush=True)


if __name__ == "__main__":
    main()

"""The verdicts on a seeded corpus stay as they were recorded in `corpus.json`.

The other tests say what a verdict should be. This one says only that none has changed. After a
change that is meant, record them again, and read the diff:

    python -m tests.verdict.test_corpus

Every case is far from the border between two verdicts, so that CPUs and torch versions agree.
"""

import itertools
import json
from pathlib import Path

import pytest
import torch

from acccheck.verdict import Judge
from tests.verdict import kernels as k
from tests.verdict.kernels import as_tuple, computed_in, randn

RECORD = Path(__file__).with_name("corpus.json")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
WIDER = {torch.float32: torch.float64, torch.bfloat16: torch.float32}
# A relative error that is small, yet many times what rounding explains.
SUBTLE = {torch.float32: 1e-3, torch.bfloat16: 0.125}
# The shape of the inputs, and the memory cap. A cap that low makes the judge work in tiles.
SIZES = {"whole": ((24, 64), 1 << 30), "tiles": ((96, 256), 1 << 20)}

REFERENCES = {
    "gelu": lambda x, y: k.gelu(x),
    "swiglu": lambda x, y: x * x.sigmoid() * y,
    "softmax": lambda x, y: k.softmax(x.float()).to(x.dtype),
    "layer_norm": lambda x, y: k.layer_norm(x, y[0], y[1]),
    "rms_norm": lambda x, y: k.rms_norm(x, y, y[0]),
    "rope": lambda x, y: k.rope(x, y.cos(), y.sin()),
    "column_sums": lambda x, y: (x * y).abs().sum(0),
    "var_mean": lambda x, y: k.aten.var_mean.correction(x + 2, [1]),
    "cumsum": lambda x, y: x.abs().cumsum(1),
    "matmul": lambda x, y: x.abs() @ y[:8].abs().t(),
}


def right(reference, inputs):
    return as_tuple(reference)(*inputs)


def rounded(reference, inputs):
    return computed_in(WIDER[inputs[0].dtype], reference, *inputs)


def subtle(reference, inputs):
    """The last output is scaled a little."""
    *others, last = rounded(reference, inputs)
    return (*others, last * (1 + SUBTLE[last.dtype]))


def gross(reference, inputs):
    """The first output has one wrong element, its last."""
    first, *others = (output.contiguous().clone() for output in rounded(reference, inputs))
    first.view(-1)[-1] += 4 * first.abs().max()
    return (first, *others)


def ordinary(reference, kernel, dtype, size):
    shape, cap = SIZES[size]
    inputs = [randn(*shape, seed=seed, dtype=dtype) for seed in range(2)]
    return Judge(as_tuple(reference), max_bytes=cap)(inputs, kernel(reference, inputs))


def cancelling(x):
    return (x + 1e6 - 1e6) * x


def noise_normalized(x):
    noise = (x * 0.1 + 100) - 100 - x * 0.1
    return noise / (noise.abs().amax(-1, True) + 1e-12)


def special(reference, kernel, size="whole"):
    shape, cap = SIZES[size]
    x = randn(*shape)
    return k.verdict(reference, [x], *as_tuple(kernel)(x), max_bytes=cap)


def widely(reference):
    return lambda x: computed_in(WIDER[x.dtype], reference, x)


def sorted_flat(x):
    return x.flatten().sort().values * 0.1


CASES = {
    f"{name} {kernel.__name__} {dtype} {size}": (ordinary, reference, kernel, DTYPES[dtype], size)
    for (name, reference), kernel, dtype, size in itertools.product(
        REFERENCES.items(), (right, rounded, subtle, gross), DTYPES, SIZES
    )
} | {
    "cancellation": (special, cancelling, widely(cancelling)),
    "normalized noise": (special, noise_normalized, widely(noise_normalized)),
    "sum in sequence": (special, lambda x: x.sum(0), k.sequential_sum),
    "softmax by exp2": (special, k.softmax, k.gpu_softmax),
    "NaN for a number": (special, torch.abs, torch.sqrt),
    "NaN on both sides": (special, torch.sqrt, widely(torch.sqrt)),
    "another dtype": (special, torch.exp, lambda x: x.exp().double()),
    "another shape": (special, torch.exp, lambda x: x.exp().t()),
    "argmin for argmax": (special, lambda x: x.argmax(1), lambda x: x.argmin(1)),
    "outputs swapped": (special, lambda x: (x.sin(), x.cos()), lambda x: (x.cos(), x.sin())),
    "no room to decide": (special, sorted_flat, lambda x: sorted_flat(x) + 1, "tiles"),
}


def outcome(name):
    function, *arguments = CASES[name]
    verdict = function(*arguments)
    if verdict.undecided:
        return "undecided"
    if verdict.passed:
        return "ill-conditioned" if verdict.ill_conditioned else "passed"
    return f"failed in outputs {[mismatch.output for mismatch in verdict.mismatches]}"


def test_the_record_has_every_case():
    assert list(json.loads(RECORD.read_text())) == list(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_verdict_is_as_recorded(name):
    assert outcome(name) == json.loads(RECORD.read_text())[name]


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: outcome(name) for name in CASES}, indent=1) + "\n")

"""Looks for miscompiles in random fused expressions, where Inductor's own tests are thin.

    python -m benchmarks.hunt [--backend cpp|interpreter] [--seeds 0 100] [--out FOLDER]

The inputs are narrow integers at their limits, or floats with ties, zeros and infinities. Each
program holds several expressions, since compiling is most of the cost. A third of the programs have
dynamic shapes, and those of floats a backward pass. Each failure is printed with its line, and its
dump stays in FOLDER for `acccheck minimize`.
"""

import argparse
import collections
import os
import random
import re
import runpy
import tempfile
import warnings
from pathlib import Path

# {a} and {b} are matrices of one shape, and so is each result. {d} is a dimension.
COMMON = """
{a} + {b}; {a} - {b}; {a} * {b}; -{a}; {a}.abs(); {a}.sign(); {a}.square(); {a} * 3; {a} + 100
7 - {a}; {a}.add({b}, alpha=3); {a}.pow(3); {a}.relu(); {a}.clamp(-5, 90); {a}.clamp({b}, None)
{a}.maximum({b}); {a}.minimum({b}); {a}.fmax({b}); {a} // 3; {a} // -7; {a} % 5; {a} % -3
{a}.fmod(7); {a}.div(3, rounding_mode="trunc"); {a} / 3; torch.where({a} > {b}, {a}, {b})
{a} > {b}; {a} == {b}; {a} < 0; {a} >= 127; {a}.logical_xor({b}); {a}.signbit(); {a}.bool()
{a}.masked_fill({b} > 0, -1); {a}.float(); {a}.bfloat16(); {a}.half(); {a}.double()
{a}.addcmul({a}, {b}); {a}.heaviside({b}); {a}.flip({d}); {a}.roll(3, {d}); {a}.tril(1)
{a}.t().contiguous().t(); {a}.t().reshape({a}.shape); {a}.cumsum({d}); {a}.cummax({d}).values
{a}.cummin({d}).indices; {a}.sort(dim={d}, stable=True).indices
{a}.diff(dim={d}, prepend={b}.narrow({d}, 0, 1)); {b} + {a}.sum({d}, keepdim=True)
{b} + {a}.amax({d}, keepdim=True); {b} - {a}.amin(); {b} + {a}.argmax({d}, keepdim=True)
{b} + {a}.t().argmin(); {b} * {a}.any({d}, keepdim=True); {b} + {a}.all({d}, keepdim=True)
{b} + {a}.count_nonzero({d}).unsqueeze({d}); {b} + {a}.sum({d}, keepdim=True, dtype={a}.dtype)
{b} + {a}.max({d}, keepdim=True).indices; {b} + {a}[:3].prod(0, dtype={a}.dtype)
F.pad({a}, (2, -2), value=3); F.pad({a}, (-1, 1, 1, -1))
F.pad({a}[None], (2, 0), "reflect")[0, :, :-2]; F.pad({a}[None], (0, 3), "circular")[0, :, 3:]
F.max_pool2d({a}[None], 3, 1, 1)[0]; F.max_pool2d({a}[None], 3, 1, 1, return_indices=True)[1][0]
torch.cat([{a}[:, 5:], {b}[:, :5]], 1); {a}.gather({d}, index); {a}.scatter_add({d}, index, {b})
{a}.scatter_reduce({d}, index, {b}, "amin")
{a}.scatter_reduce({d}, index, {b}, "amax", include_self=False); {a}[index[:, 0]]
{a}.index_add(0, index[:, 0], {b}); {a}.index_put((index[:, 1],), {b}, accumulate=True)
torch.slice_scatter({a}, {b}[1::3], 0, 1, None, 3)
{a}.repeat_interleave(2, {d}).narrow({d}, 1, {a}.size({d}))
{a}.unfold(1, 3, 1).sum(-1, dtype={a}.dtype).repeat(1, 2)[:, :{a}.size(1)]; {a} + {a}.size(0) * 9
{a} + torch.arange({a}.size(1), dtype={a}.dtype) * 9; {a} * torch.full_like({a}, 100)
{a} + torch.ones_like({a}) * 127; torch.bucketize({a}, torch.tensor([-9, 0, 5, 100]))
torch.isin({a}, {b}[0]); {a}.diagonal_scatter({b}.diagonal())
"""
INTEGERS = """
{a} & {b}; {a} | {b}; {a} ^ {b}; ~{a}; {a} << 3; {a} >> 2; {a} >> ({b} & 7); {a} << ({b} & 7)
{a}.to(torch.int8); {a}.to(torch.uint8); {a}.short(); {a}.int(); {a}.long()
{a} // ({b} | 1).clamp(min=-99, max=-3); {a} % ({b} & 63 | 2); {a}.pow({b} & 3)
{a}.gcd({b}); {a}.view(torch.uint8)[:, :{a}.size(1)]; F.avg_pool2d({a}.long()[None], 3, 1, 1)[0]
{a}.round(); {a}.copysign({b}); {a}.sqrt(); {a}.ldexp({b} & 3)
"""
FLOATS = """
{a}.exp(); {a}.log1p(); {a}.tanh(); {a}.sigmoid(); {a}.rsqrt(); {a}.reciprocal(); {a}.floor()
{a}.round(); {a}.frac(); {a}.round(decimals=1); {a}.atan2({b}); {a}.hypot({b}); {a}.logaddexp({b})
{a}.xlogy({b}); {a} / {b}; {a} // {b}; {a} % {b}; {a}.fmod({b}); {a}.pow({b}); {a}.pow(0.5)
{a}.pow(-2); {a}.nan_to_num(); {a}.lerp({b}, 0.7); {a}.sinh(); {a}.cosh(); {a}.asinh(); {a}.acosh()
{a}.erfc(); {a}.sinc(); {a}.logit(0.01); {a}.exp2(); {a}.lgamma(); {a}.softmax({d})
{a}.log_softmax({d}); {a}.logcumsumexp({d}); {b} + {a}.logsumexp({d}, keepdim=True)
{b} + {a}.var({d}, keepdim=True); {b} + {a}.norm(dim={d}, keepdim=True)
{b} + {a}.nansum({d}, keepdim=True); {b} + {a}.norm(p=inf, dim={d}, keepdim=True); {a}.cumprod({d})
F.normalize({a}, dim={d}); F.layer_norm({a}, {a}.shape[1:]); F.gelu({a}); F.silu({a}); F.mish({a})
F.softplus({a}); F.elu({a}); F.hardswish({a}); F.hardsigmoid({a}); F.logsigmoid({a})
F.hardtanh({a}); F.leaky_relu({a}); F.hardshrink({a}); F.softshrink({a}); F.threshold({a}, 0.5, 2)
F.celu({a}, 0.5); F.avg_pool2d({a}[None], 3, 1, 1, count_include_pad=False)[0]
F.adaptive_max_pool2d({a}[None, 2:], {a}.shape)[0]
F.interpolate({a}[None, None, 3:, 2:], {a}.shape)[0, 0]
F.interpolate({a}[None, None, 3:, 2:], {a}.shape, mode="bilinear")[0, 0]
F.smooth_l1_loss({a}, {b}, reduction="none")
F.binary_cross_entropy_with_logits({a}, {b}.sigmoid(), reduction="none"); {a} * 0; {a} - {a}
{a}.frexp().mantissa; {a}.nextafter({b}); {a}.isinf(); {a}.angle(); {a}.clamp(-9, 9).int()
"""
DTYPES = "int8", "bfloat16", "int16", "uint8", "float32", "int8"
HEADER = "from math import inf\n\nimport torch\nimport torch.nn.functional as F\n\n\n"
LINES = 12


def forms(*texts):
    return [
        form.strip()
        for text in texts
        for line in text.strip().splitlines()
        for form in line.split(";")
    ]


def expression(rng, choices, depth):
    if not depth:
        return rng.choice("xy")
    a, b = expression(rng, choices, depth - 1), expression(rng, choices, rng.randrange(depth))
    return "(" + rng.choice(choices).format(a=a, b=b, d=rng.randint(0, 1)) + ")"


def inputs(rng, dtype):
    import torch

    shape = rng.choice([(19, 37), (33, 70), (8, 130)])

    def draw():
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            value = torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)
            special = [limits.min, limits.max, 0, 1]
        else:
            value, special = torch.randn(shape) * 3, [0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0]
            special += [torch.inf, -torch.inf, torch.nan] * (rng.random() < 0.3)
        chosen = torch.tensor(special)[torch.randint(len(special), shape)]
        return torch.where(torch.rand(shape) < 0.1, chosen, value).to(dtype)

    return draw(), draw().t().contiguous().t(), torch.randint(min(shape), shape)


def trial(seed, folder):
    """Gives the program's lines, and the report."""
    import torch

    import acccheck

    rng, dtype = random.Random(seed), getattr(torch, DTYPES[seed % len(DTYPES)])
    torch.manual_seed(seed)
    x, y, index = inputs(rng, dtype)
    backward = dtype.is_floating_point and rng.random() < 0.5
    choices = forms(COMMON, *[FLOATS if dtype.is_floating_point else INTEGERS] * 2)
    if os.environ["ACCCHECK_INTERPRET"] == "1" and not dtype.is_floating_point:
        # Triton has no atomics for narrow integers.
        choices = [form for form in choices if not re.search(r"scatter_|index_(add|put)", form)]
    if backward:
        choices = [form for form in choices if not re.search("//|heaviside", form)]  # no derivative
    names = {
        "torch": torch,
        "F": torch.nn.functional,
        "inf": torch.inf,
        "x": x,
        "y": y,
        "index": index,
    }
    lines = []
    while len(lines) < LINES:
        text = expression(rng, choices, rng.randint(2, 3))
        try:
            if len(text) < 300 and eval(text, names).shape == x.shape:
                lines.append(text)
        except (RuntimeError, TypeError, IndexError, AttributeError):
            pass
    path = folder / f"program_{seed}.py"
    body = "".join(f"        {line},\n" for line in lines)
    path.write_text(f"{HEADER}def fn(x, y, index):\n    return (\n{body}    )\n")
    compiled = torch.compile(
        runpy.run_path(str(path), run_name=__name__)["fn"], dynamic=rng.random() < 0.3
    )
    with acccheck.checking(dir=folder / str(seed), max_pause=0) as report:
        results = compiled(x.requires_grad_(backward), y.requires_grad_(backward), index)
        if ends := [result for result in results if result.requires_grad]:
            torch.autograd.backward(ends, [torch.randn_like(end) for end in ends])
    return dtype, path.read_text().splitlines(), report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["cpp", "interpreter"], default="cpp")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    from acccheck.base.log import logger

    logger.disabled = True
    warnings.simplefilter("ignore")
    folder = args.out or Path(tempfile.mkdtemp(prefix="acccheck_hunt_"))
    folder.mkdir(parents=True, exist_ok=True)
    counts = collections.Counter()
    for seed in range(*args.seeds):
        try:
            dtype, lines, report = trial(seed, folder)
        except Exception as error:
            counts["raised"] += 1
            print(
                seed, "raised", f"{type(error).__name__}: {error}"[:150].splitlines()[0], flush=True
            )
            continue
        counts[report.conclusion] += 1
        for failure in [*report.distinct_failures(), *report.undecided()]:
            number = (failure.source or "").rpartition(":")[2]
            line = lines[int(number) - 1].strip() if number.isdecimal() else ""
            print(seed, dtype, failure.name[:40], failure.culprit, line, sep=" | ", flush=True)
    print(dict(counts), f"in {folder}")


if __name__ == "__main__":
    main()

"""Misses and false alarms on random programs of views, writes, scatters and reductions.

    python -m benchmarks.programs [--backend cpp|interpreter] [--seeds 0 1000] [--keep FOLDER]

The inputs are small whole numbers, so eager and a right compilation agree almost exactly, and a
plain comparison of outputs, inputs and gradients tells which programs are miscompiled. acccheck
should fail those and no others. Some programs have a backward pass, and some dynamic shapes.
"""

import argparse
import collections
import os
import random
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

SIZE = 6
# {a} and {b} are earlier values, {n} is a new one, and {d} is a dimension. All are SIZE by SIZE.
# No view overlaps itself, but for `expand`: eager does not define a write to one that does.
STATEMENTS = """
{n} = {a} + {b}
{n} = {a} * 2 - {b}
{n} = {a} * 1 + 0
{n} = {a}.relu()
{n} = {a}.clamp({b}, None)
{n} = {a}.long().float()
{n} = ({a}.int() // 2 % 3).float()
{n} = ({a} > 0) * {b}
{n} = torch.where({a} > {b}, {a}, {b}.t())
{n} = {a}.tril() + {b}.triu(1)
{n} = {a}.t()
{n} = {a}.t().contiguous()
{n} = {a}.detach()
{n} = {a}.clone()
{n} = {a}.flip({d})
{n} = {a}.roll(1, {d})
{n} = {a}.reshape(4, 9).t().reshape(6, 6)
{n} = {a}.unfold(0, 1, 1).squeeze(-1)
{n} = {a}.as_strided((6, 6), (1, 6))
{n} = {a}.as_strided((6, 6), (1, 5)) * 2
{n} = {a}[::2].repeat(2, 1)
{n} = {a}[rows].repeat_interleave(2, 0)
{n} = torch.cat([{a}[:2], {b}[2:]])
{n} = torch.cat([{a}[:, :3] @ {b}[:3, :3], {b}.sum(1, keepdim=True), {a}[:, :2]], 1)
{n} = torch.cat({a}.chunk(3, {d})[::-1], {d})
{n} = torch.stack({a}.unbind({d})[::-1])
{n} = F.pad({a}[1:, :4], (1, 1, 0, 1), value=2.0)
{n} = F.pad({a}[None, :4, :4], (1, 1, 1, 1), mode="reflect")[0]
{n} = F.max_pool2d({a}[None], 3, 1, 1)[0]
{n} = F.interpolate({a}[None, None, :3, :3], scale_factor=2.0)[0, 0]
{n} = F.conv2d({a}[None, None], {b}[None, None, :3, :3], padding=1)[0, 0]
{n} = F.embedding(index[0], {a})
{n} = {a} @ {b}
{n} = torch.addmm({a}, {b}, {a}, beta=2)
{n} = {a}.sum({d}, keepdim=True).expand(6, 6)
{n} = {a}.amax({d}, keepdim=True) + {b}
{n} = {a}.sum() - {b}
{n} = {a}.cumsum({d})
{n} = {a}.sort(dim={d}, stable=True).values
{n} = {a}.gather({d}, index)
{n} = {a}.scatter_add({d}, index, {b})
{n} = {a}.scatter_reduce({d}, index, {b}, "amax", include_self=False)
{n} = {a}.index_copy({d}, rows, {b}.narrow({d}, 0, 3))
{n} = torch.diagonal_scatter({a}, {b}[0])
{n} = torch.slice_scatter({a}, {b}[:, :2], 1, 1, 3)
{n} = torch.select_scatter({a}, {b}[1], {d}, 2)
{n} = torch.zeros_like({a}); {n}[2:] = {b}[:4]
{n} = torch._foreach_mul([{a}, {b}], 2)[{d}]
{n} = torch.cond({a}.sum() > 0, lambda t: t * 2, lambda t: t - 1, ({b}.contiguous() + 1,))
{a}.add_(1)
{a}.relu_()
{a}.mul_({b}.clone())
{a}.copy_({b} - 1)
{a}.t().sub_({b}.sum(0))
{a}.diagonal().zero_()
{a}.masked_fill_({b} > 0, 3)
{a}[1:3] = {b}[2:4].clone()
{a}[:, 2] += {b}[3].clone()
{a}[rows] = {b}[:3] * 2
{a}[::2, 1::2] = 5
{a}.chunk(2, {d})[1].neg_()
{a}.index_add_({d}, rows, {b}.narrow({d}, 1, 3) + 1)
{a}.index_fill_({d}, rows, -1)
{a}.scatter_add_({d}, index, {b} * 2)
{a}.view(torch.int32).bitwise_and_(-1)
torch._foreach_add_([{a}], [{b} * 1])
""".strip().splitlines()
HEADER = "import torch\nimport torch.nn.functional as F\n\n\ndef fn(x, y, rows, index):\n"
# Skips that leave nothing unchecked that a default run would check.
EXPECTED_SKIPS = ("library call", "it differs from eager")
OUTCOMES = {
    (False, False): "right, and passed",
    (True, True): "wrong, and caught",
    (True, False): "MISSED",
    (False, True): "ALARM ON RIGHT RESULTS",
}


def program_text(rng):
    values, lines = ["x", "y"], []

    def operand():
        return rng.choice(values[-3:] if rng.random() < 0.6 else values)

    for number in range(rng.randint(3, 9)):
        statement, name = rng.choice(STATEMENTS), f"v{number}"
        lines.append(statement.format(n=name, a=operand(), b=operand(), d=rng.randint(0, 1)))
        values += [name] * ("{n}" in statement)
    lines.append(f"return {values[-1]}, {rng.choice(values)} + 1")
    return HEADER + "".join(f"    {line}\n" for line in lines)


def results(function, seed, backward, dtype):
    """The outputs, the inputs as they are left, and the gradients."""
    import torch

    torch.manual_seed(seed)
    leaves = [torch.randint(-3, 4, (SIZE, SIZE)).to(dtype).requires_grad_(backward) for _ in "xy"]
    inputs = [leaf * 1 for leaf in leaves]
    outputs = function(*inputs, torch.tensor([4, 0, 2]), torch.randint(SIZE, (SIZE, SIZE)))
    found = [*outputs, *inputs]
    if backward:
        weights = torch.arange(SIZE * SIZE).view(SIZE, SIZE) if seed % 2 else 1
        loss = sum((output * weights).sum() for output in outputs)
        found += torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [value.detach() for value in found]


def agree(actual, expected):
    """In bfloat16, whole numbers above 256 round."""

    def is_near(a, e):
        limit = 0.02 if e.is_floating_point() and e.itemsize == 2 else 1e-5
        return (a.double() - e.double()).abs().max() <= limit * e.double().abs().max()

    pairs = zip(actual, expected, strict=True)
    return all(a.shape == e.shape and a.dtype == e.dtype and is_near(a, e) for a, e in pairs)


def trial(seed, folder, dtype="float32"):
    """The outcome, and the report if there is one."""
    import torch

    import acccheck

    rng, path = random.Random(seed), folder / f"program_{seed}.py"
    path.write_text(program_text(rng))
    function = runpy.run_path(str(path), run_name=__name__)["fn"]
    backward, dynamic = rng.random() < 0.4, rng.random() < 0.2
    dtype = getattr(torch, dtype)
    backward &= dtype.is_floating_point

    def compiled():
        torch.compiler.reset()
        return results(torch.compile(function, dynamic=dynamic), seed, backward, dtype)

    try:
        expected = results(function, seed, backward, dtype)
    except Exception:
        return "eager refuses it", None
    try:
        with acccheck.checking(dir=folder / str(seed)) as report:
            actual = compiled()
    except Exception:
        try:
            compiled()
        except Exception:
            return "torch.compile refuses it", None
        return "RAISES ONLY WHEN CHECKED", None
    return OUTCOMES[not agree(actual, expected), bool(report.failures)], report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["cpp", "interpreter"], default="interpreter")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 1000], metavar=("FIRST", "END"))
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="taken in turn")
    parser.add_argument("--keep", type=Path, help="where the programs and their dumps stay")
    args = parser.parse_args()
    os.environ["ACCCHECK_INTERPRET"] = str(int(args.backend == "interpreter"))
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    from acccheck.base.log import logger

    logger.disabled = True
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(*args.seeds):
            outcome, report = trial(seed, folder, args.dtypes[seed % len(args.dtypes)])
            records = [*report.kernels, *report.graphs] if report else []
            reasons = {why for record in records for why in record.skip_reasons}
            skips = sorted(why for why in reasons if not why.startswith(EXPECTED_SKIPS))
            counts.update([outcome, *["has a skip"] * bool(skips)])
            failures = [(f.name, f.culprit) for f in report.failures] if report else []
            if outcome.isupper() or failures or skips:
                print(seed, outcome, *failures, *skips, sep="; ", flush=True)
    print(dict(counts))
    return int(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    sys.exit(main())

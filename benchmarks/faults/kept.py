"""Judges the misses that `--keep` has saved once more, without compiling or running a kernel.

    python -m benchmarks.faults.kept FOLDER

A file holds the slice of the graph as Python text, which is run: use only files of your own.
"""

import argparse
import json
from pathlib import Path

import torch

from acccheck import plan
from acccheck.base import formats
from acccheck.base.copies import copy_values
from acccheck.plan import code
from acccheck.verdict import Judge
from acccheck.verdict.roundings import reloaded


def as_data(unit, inputs, actual):
    inputs, actual = (copy_values(list(values), margin=None) for values in (inputs, actual))
    return {"unit": formats.to_json(unit), "inputs": inputs, "actual": actual}


def judge_of(launch):
    unit = formats.from_data(plan.Unit, json.loads(launch["unit"]))
    names = {**code.namespace(unit.device), "reloaded": reloaded}
    reference = code.define(code.reference_source(unit.marked_slice), names)["reference"]
    return Judge(reference, literals=unit.literals if unit.in_float32 else None)


@torch.no_grad()
def is_caught(launches):
    return any(judge_of(each)(each["inputs"], each["actual"]).mismatches for each in launches)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.kept", description=__doc__)
    parser.add_argument("folder", type=Path)
    if not (paths := sorted(parser.parse_args().folder.glob("*.pth"))):
        parser.error("the folder holds no .pth file")
    for path in paths:
        miss = torch.load(path, weights_only=True)
        verdict = "caught" if is_caught(miss["launches"]) else "MISS"
        print(f"{verdict:6} {path.stem}: {miss['edit']['new'].strip():.100}", flush=True)


if __name__ == "__main__":
    main()

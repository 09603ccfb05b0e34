"""The misses, and the catch rates."""

import collections
import itertools

from .distance import one_unit
from .verdicts import VERDICTS


def print_misses(faults):
    for fault in faults:
        if not fault["acccheck"]:
            print(
                "\n{label} {model} {dtype} #{number} {phase} {kind} {kernel:.70}\n"
                "  {changed} of {elements} elements of {dtypes}, up to {ulps} ulp,"
                " {of_largest:.1e} of the largest".format(
                    label="WRONG NAME" if fault["named"] else "MISS", **fault
                )
            )
            print(f"  - {fault['old'].strip():.160}\n  + {fault['new'].strip():.160}")
            for key in ("named", "skips", "notes"):
                if fault[key]:
                    print(f"  {key}: {fault[key]!s:.300}")


def print_table(backend, results):
    def row(label, total, counts):
        cells = [f"{counts[v]} ({counts[v] / max(total, 1):.1%})" for v in VERDICTS]
        print(f"| {label} | {total} | {' | '.join(cells)} |")

    faults = results.faults
    groups = {"all": faults}
    for key in ("kind", "dtype", "phase"):
        for value in sorted({fault[key] for fault in faults}):
            groups[value] = [fault for fault in faults if fault[key] == value]
    for factor in sorted({fault["factor"] for fault in faults} - {None}):
        groups[f"scale by {factor}"] = [fault for fault in faults if fault["factor"] == factor]
    groups["moves no element by over 1 ulp"] = list(filter(one_unit, faults))
    groups["the others"] = list(itertools.filterfalse(one_unit, faults))
    fair = [fault for fault in faults if not fault["failed_unedited_by"]]
    groups["in kernels that the other two pass unedited"] = fair
    print(f"\n| {backend} | of | acccheck | fixed tolerances | `same` |\n|---|---|---|---|---|")
    for label, group in groups.items():
        row(label, len(group), {v: sum(fault[v] for fault in group) for v in VERDICTS})
    for dtype in sorted({dtype for dtype, _ in results.clean}):
        counts = sum((c for d, c in results.clean if d == dtype), collections.Counter())
        row(f"false alarms, {dtype} launches", counts["launches"], counts)
    left_out = sum((collections.Counter(f["left_out"]) for f in faults), collections.Counter())
    print("\nFaults for which some kernel failed:", sum(bool(f["named"]) for f in faults))
    print("Edits left out:", dict(left_out))
    print("Notes:", dict(collections.Counter(note for f in faults for note in f["notes"])))

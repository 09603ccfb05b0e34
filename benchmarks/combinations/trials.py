"""What is asked of one combination, when it is right and when a pass has a fault.

Each trial gives an `outcome` for the table, and the `trouble` that it met. Only a job that counts
has a `conclusion`.
"""

import math
import random

from acccheck.base.skips import Reason
from benchmarks.combinations.running import changes

# As in benchmarks/passes: how much a fault changes a constant or a result.
_SIZES = {"float32": 0.002}
_SIZE_IN_16_BITS = 0.03


def right(runner, combination, number):
    if (unchecked := runner.unchecked(combination))["status"]:
        return _not_run(unchecked)
    checked, trouble = _check(runner, combination, None)
    outcome, missing = checked.get("conclusion", "no report"), checked.get("missing", [])
    if outcome == "partial" and all(_is_asked_for(text, combination) for text in missing):
        outcome = "partial, for the program's own capture or a budget"
    elif outcome != "verified":
        trouble[outcome] = "\n".join(checked.get("failures") or missing or [checked["log"]])
    return _row(outcome, checked, trouble)


def with_fault(runner, combination, number):
    if (good := runner.unchecked(combination))["status"]:
        return _not_run(good)
    fault = draw_fault(combination, number)
    if (unchecked := runner.unchecked(combination, fault))["status"]:
        return _not_run(unchecked)
    if unchecked["bits"] == good["bits"]:
        return {"outcome": "not counted: the fault changes no bit", "trouble": {}}
    checked, trouble = _check(runner, combination, fault)
    trouble.pop("garbage", None)  # the search for the guilty pass compiles, which leaves cycles
    planted = unchecked["planted"] | {"part": fault["part"], "effect": effect(good, unchecked)}
    if (outcome := checked.get("conclusion", "no report")) != "failed":
        trouble["missed"] = "\n".join([str(planted), *checked.get("missing", [])])
    return _row(outcome, checked, trouble) | {"planted": planted}


def with_fault_quickly(runner, combination, number):
    """Spares the two unchecked runs where the job runs to its end and the planted pass is named."""
    checked = runner.checked(combination, draw_fault(combination, number))
    is_named = any("planted_fault" in culprit for culprit in checked.get("culprits", []))
    if is_named and "bits" in checked and not checked["faults"]:
        return _row("named", checked, {})
    return with_fault(runner, combination, number)


def draw_fault(combination, number):
    """The fields of a `Fault`, and the part of the job whose graph gets it."""
    dice = random.Random(f"{number} fault")
    parts = [part for part in ("autograd", "optimizer") if combination[part] == "compiled"]
    part = dice.choice(["model", *parts])
    stage = "joint_graph" if dice.random() < 0.25 else "post_grad"
    # Compiled autograd compiles the backward as a graph of its own, which has no tangents.
    has_backward = part == "model" and (stage == "joint_graph" or "autograd" not in parts)
    return {
        "part": part,
        "kind": dice.choice(["constant", "scale", "operand", "op"]),
        "stage": stage,
        "backward": has_backward and dice.random() < 0.5,
        "size": _SIZES.get(combination["precision"], _SIZE_IN_16_BITS),
        "seed": dice.randrange(1 << 30),
        "min_nodes": 0,
    }


def effect(good, faulty):
    """The greatest relative change of a result, as a norm, in the first step that changes one."""
    by_step = {}
    for name, right in good["values"].items():
        pairs = zip(right, faulty["values"][name], strict=True)
        pairs = [pair for pair in pairs if all(map(math.isfinite, pair))]
        if distance := math.hypot(*(a - b for a, b in pairs)):
            size = max(math.hypot(*side) for side in zip(*pairs, strict=True))
            by_step.setdefault(name.partition(",")[0], []).append(distance / size)
    return max(next(iter(by_step.values()), [0.0]))


def _check(runner, combination, fault):
    checked = runner.checked(combination, fault)
    trouble = changes(combination, runner.unchecked(combination, fault), checked)
    if trouble.keys() & {"bits", "counts"}:  # a kept result may be that of an older simulator
        trouble = changes(combination, runner.unchecked(combination, fault, afresh=True), checked)
    return checked, trouble


def _row(outcome, checked, trouble):
    return {
        "outcome": outcome,
        "conclusion": checked.get("conclusion"),
        "uncompared": [*checked.get("forwards", {}).values()].count(False),
        "trouble": trouble,
    }


def _not_run(unchecked):
    return {"outcome": "not counted: torch cannot run it", "trouble": {"error": unchecked["error"]}}


def _is_asked_for(missing, combination):
    is_captured = combination["mode"] == "capture" and Reason.CAPTURE.value in missing
    return is_captured or (combination["checking"] == "budget" and Reason.BUDGET.value in missing)

"""The search, with a stand-in for the compiler: a rule says which probes are wrong."""

import dataclasses

import pytest
import torch

from acccheck.kernel_check.culprit import Basis, OpBisector
from acccheck.plan import Op, Slice
from acccheck.plan.slicing import all_values, as_lowered, can_compile


def chain(*functions, outputs=(-1,)):
    ops, last = [], "x"
    for index, name in enumerate(functions):
        call = f"aten.{name}.default({last})"
        ops.append(Op(f"v{index}", call, f"aten.{name}.default", (last,), f"m.py:{index}"))
        last = ops[-1].name
    return Slice(("x",), (), tuple(ops), tuple(ops[at].name for at in outputs))


def bisector(part, wrong=None):
    return OpBisector(part, all_values(part, [torch.rand(3, 3)], "cpu"), wrong or part.outputs)


def needing(*names, rounds=None):
    def are_wrong(probes):
        if rounds is not None:
            rounds.append(len(probes))
        return [{op.name for op in probe.ops}.issuperset(names) for probe in probes]

    return are_wrong


def test_a_right_output_clears_what_is_before_it():
    part = chain("sin", "cos", "t", "relu", "exp", outputs=(1, 3, 4))
    finding = bisector(part, ["v4", "v3"]).by_outputs()
    assert (finding.basis, finding.culprit) == (Basis.ONLY_OP, "aten.relu.default")


def test_an_op_that_is_wrong_alone_takes_one_compilation():
    rounds = []
    finding = bisector(chain("sin", "relu", "exp")).by_probes(needing("v1", rounds=rounds))
    assert (finding.basis, finding.place.source, rounds) == (
        Basis.ALONE,
        "m.py:1",
        [3],
    )


@pytest.mark.parametrize("at", [1, 7, 20, 39])
def test_a_wrong_fusion_is_placed_within_three_compilations(at):
    rounds = []
    finding = bisector(chain(*["sin"] * 40)).by_probes(needing("v0", f"v{at}", rounds=rounds))
    assert (finding.basis, finding.op.name) == (Basis.FUSION, f"v{at}")
    assert len(rounds) <= 3
    assert "Only the fusion is wrong" in next(finding.notes())


def test_a_fusion_that_needs_another_output():
    part = chain("sin", "cos", "exp", outputs=(1, 2))
    finding = bisector(part, ["v1"]).by_probes(needing("v1", "v2"))
    assert (finding.basis, finding.culprit) == (Basis.FUSION, "fusion")


def test_what_does_not_happen_again_is_not_guessed():
    part = chain("sin", "cos")
    finding = bisector(part).by_probes(needing("nothing"))
    assert (finding.basis, finding.culprit) == (Basis.NOT_REPRODUCED, None)
    assert "aten.sin.default (m.py:0), aten.cos.default (m.py:1)" in list(finding.notes())[1]
    assert finding.details()["suspects"] == [op.name for op in part.ops]


def test_what_does_not_show_on_a_window_may_need_the_full_size():
    part = chain("sin", "cos")
    finding = dataclasses.replace(bisector(part).by_probes(needing("nothing")), window="64 of 999")
    said = " ".join(finding.notes())
    assert "may need the full size" in said and "64 of 999" in said


def test_precedents_and_stale_inputs_need_no_compilation():
    asked = bisector(chain("t", "sin", "relu", "exp"))
    assert asked.by_outputs().basis is Basis.NOT_PROBED
    assert asked.by_outputs(known_bad_ops=["aten.relu.default"]).op.name == "v2"
    assert asked.by_outputs(stale=["x"]).op.name == "v1"


def test_stand_ins_become_the_ops_that_inductor_saw():
    flip = Op("a", "eager.rev(x, [0])", "prims.rev.default")
    assert as_lowered(flip).call == "prims.rev.default(x, [0])"
    assert not can_compile(
        Op("a", "eager.inductor_random([2], s)", "prims.inductor_random.default")
    )

"""Sparse values in the whole-graph check: rounding passes, and a wrong entry fails."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from acccheck.verdict.decide import Criteria
from acccheck.verdict.graph_comparison import compare
from tests.graph_check.programs import (
    call_of,
    checking,
    differences,
    replacing,
    tally,
    without_codegen,
)
from tests.harness import python

aten = torch.ops.aten
WRONG = [("output 0", "VALUES")]
LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "rows": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
}


def by_formula(x):
    return x / (1 + (-x).exp())


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_may_round_and_may_not_be_wrong(layout):
    torch.manual_seed(0)
    x, sparse = torch.randn(8, 6) * (torch.rand(8, 6) < 0.6), LAYOUTS[layout]
    assert not torch.equal(F.silu(x * 3), by_formula(x * 3) * 7 / 7)

    def eager(x):
        return sparse(F.silu(x * 3))

    assert differences(eager, lambda x: sparse(by_formula(x * 3) * 7 / 7), x) == []
    assert differences(eager, lambda x: sparse(by_formula(x * 3) * 1.001), x) == WRONG
    assert differences(eager, lambda x: sparse(F.silu(x * 3).flip(0)), x) == WRONG


def lookups(rows, entries):
    """A table whose dense form would take 4 TB."""
    return torch.sparse_coo_tensor(rows[None], entries, (1 << 38, 4), check_invariants=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_entries_of_one_position_count_as_their_sum(dtype):
    torch.manual_seed(0)
    rows, x = torch.randint(5, (300,)) * 1000, torch.randn(300, 4).to(dtype)

    def eager(rows, x):
        return lookups(rows, x.sin() * 3)

    def reordered(rows, x):
        return lookups(rows.flip(0), (x.float().sin() * 3).to(dtype).flip(0))

    def coalesced(rows, x):
        return eager(rows, x).float().coalesce().to(dtype)

    assert differences(eager, reordered, rows, x) == []
    assert differences(eager, coalesced, rows, x) == []
    assert differences(eager, lambda rows, x: eager(rows[:250], x[:250]), rows, x) == WRONG


def test_a_mismatch_names_the_position_in_the_whole_tensor():
    call = call_of(torch.tensor([7, 900, 7]), torch.ones(3, 4))
    misplaced = call.run(lambda rows, x: lookups(rows + (rows == 900), x * 2))
    eager = call.run(lambda rows, x: lookups(rows, x * 2))
    (difference,) = compare(eager, call.values, misplaced.outcome, Criteria()).differences
    assert difference.mismatch.expected_shape == (1 << 38, 4)
    assert {sample.position[0] for sample in difference.mismatch.samples} <= {900, 901}
    assert difference.mismatch.mismatched == 8


def train(backend, dtype=torch.float32, dropout=0.0):
    torch.manual_seed(0)
    bag, head = nn.EmbeddingBag(100, 16, sparse=True).to(dtype), nn.Linear(16, 1).to(dtype)

    def model(ids):
        return F.gelu(head(F.dropout(bag(ids), dropout))).sigmoid()

    torch.compile(model, backend=backend)(torch.randint(100, (64, 4))).sum().backward()
    assert bag.weight.grad.is_sparse


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_sparse_gradient_passes(dtype):
    with checking() as report:
        train(without_codegen(), dtype)
    assert tally(report) == (2, 0, [])


def test_a_sparse_gradient_that_depends_on_random_numbers_is_left_out():
    with checking() as report:
        train(without_codegen(), dropout=0.5)
    assert report.ok


def test_a_wrong_sparse_gradient_fails():
    def tamper(outputs, *_):
        return [v * 1.01 if v is not None and v.is_sparse else v for v in outputs]

    with checking() as report:
        train(without_codegen(tamper))
    (failure,) = report.failures
    (difference,) = failure.details["differences"]
    assert failure.name == "generated_code" and "bag" in difference
    replay = python(report.folder / failure.script)
    assert replay.returncode == 1, replay.stderr


def test_a_pass_that_spoils_a_sparse_gradient_is_named():
    wrong_pass = replacing(aten.exp.default, aten.exp2.default)  # only gelu's backward has one
    with checking() as report:
        train(without_codegen(joint_custom_post_pass=wrong_pass))
    assert [failure.name for failure in report.failures] == ["joint_graph"]

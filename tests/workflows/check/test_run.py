"""`acccheck.check`, from end to end."""

import copy
import io
import itertools
import random
import threading

import pytest
import torch
from torch import nn

import acccheck
from acccheck.base.errors import InputError
from acccheck.report.results import Report
from tests import cases
from tests.backends import CPP, CUDA, INTERPRETER, everywhere, on
from tests.graph_check.programs import replacing
from tests.harness import relu_bug, uncached

quickly = on(INTERPRETER, CUDA)
once = on(INTERPRETER)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.calls, self.lock = 0, threading.Lock()

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        hidden = self.first(x)
        active = torch.relu(hidden * scale)
        return self.norm(self.second(active))


def layers(x, w):
    hidden = x @ w
    scaled = hidden * 2
    active = scaled.relu()
    after = active @ w
    return after


def operands(backend):
    torch.manual_seed(0)
    return torch.randn(5, 8, device=backend.device), torch.randn(8, 8, device=backend.device)


def rows(report):
    return {row.name: row for row in report.nodes if not row.backward}


def by_op(report, op):
    return [row for row in report.nodes if row.op == op and not row.backward]


def traced():
    """Stands in for a bug of Dynamo: the traced code is not the eager code."""
    return torch.compiler.is_dynamo_compiling()


@everywhere
def test_each_node_has_a_row_in_graph_order(backend):
    report = acccheck.check(layers, *operands(backend))
    assert not report.failures
    assert [(row.op, row.status) for row in report.nodes] == [
        *(("matmul", "PASS"), ("mul", "SKIP"), ("relu", "PASS"), ("matmul", "PASS")),
        ("", "PASS"),
    ]
    assert report.nodes[1].reason.startswith("fused into")
    assert report.nodes[2].source.endswith(f"test_run.py:{layers.__code__.co_firstlineno + 3}")
    assert all(row.psnr_db > 100 for row in report.nodes if row.status == "PASS")
    assert Report.load(report.folder / "report.json").nodes == report.nodes


@quickly
def test_the_rows_hold_what_the_wrong_kernel_really_gave(backend):
    x, w = operands(backend)
    with relu_bug():
        report = acccheck.check(layers, x, w)
        wrong = torch.compile(layers)(x, w)
    assert [failure.level for failure in report.failures] == ["kernel"]
    assert [row.status for row in report.nodes] == ["PASS", "SKIP", "FAIL", "PASS", "FAIL"]
    assert "a failed node" in report.nodes[3].reason
    assert report.nodes[3].max_error == pytest.approx((wrong - layers(x, w)).abs().max().item())


@once
def test_a_wrong_pass_fails_its_node_and_is_reported_once(backend):
    wrong_pass = replacing(torch.ops.aten.relu.default, torch.ops.aten.abs.default)
    with uncached(), torch._inductor.config.patch(post_grad_custom_post_pass=wrong_pass):
        report = acccheck.check(layers, *operands(backend))
    assert [failure.name for failure in report.failures] == ["post_grad"]
    (row,) = by_op(report, "relu")
    assert row.status == "FAIL" and "post_grad" in row.reason and row.psnr_db < 20


@quickly
def test_the_table_shows_where_bfloat16_loses_accuracy(backend):
    def cancelling(x, w):
        large = (x + 200) @ w
        return (large - large.mean(0)) @ w

    x, w = operands(backend)
    report = acccheck.check(cancelling, x.bfloat16(), w.bfloat16())
    assert not report.failures
    (subtraction,) = by_op(report, "sub")
    assert by_op(report, "matmul")[0].wide_psnr_db > 45 > 30 > subtraction.wide_psnr_db
    assert f"lost at or just before {subtraction.name}" in str(report)


@quickly
def test_the_model_its_inputs_and_the_generators_stay_as_they_were(backend):
    model, (x, _) = Block().to(backend.device), operands(backend)
    outside, counter = nn.Linear(8, 8).to(backend.device), torch.zeros((), device=backend.device)

    def step(model, x):
        counter.add_(1)
        x.mul_(2)
        return outside(model(x, scale=0.5)), torch.rand_like(x) + random.random()

    leaf = x.requires_grad_()
    x = leaf * 1
    model.first.weight.grad = gradient = torch.ones_like(model.first.weight)
    state = copy.deepcopy((model.state_dict(), x.detach(), torch.get_rng_state()))
    pythons = random.getstate()
    report = acccheck.check(step, model, x=x)
    assert not report.failures, report
    now = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(now, state, rtol=0, atol=0)
    assert (model.calls, counter, counter._version, x._version) == (0, 0, 0, 0)
    assert model.first.weight.grad is gradient and (gradient == 1).all()
    assert leaf.grad is outside.weight.grad is model.second.weight.grad is None
    assert random.getstate() == pythons
    found = rows(report)
    assert found["output 1"].reason.startswith("agrees with Dynamo's graphs")
    for label in ("output 0", "gradient of x", "gradient of outside tensor 0"):
        assert found[label].status == "PASS"


@quickly
def test_an_exported_program_keeps_its_dynamic_shapes_and_guards(backend):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).to(backend.device)
    x, w = operands(backend)
    shapes = ({0: torch.export.Dim("batch", max=16)},)
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    state = copy.deepcopy(program.state_dict)
    with relu_bug():
        report = acccheck.check(program, w, backward=False)
    assert [failure.level for failure in report.failures] == ["kernel"]
    assert [row.name for row in report.nodes if row.status == "FAIL"] == ["relu", "output 0"]
    torch.testing.assert_close(program.state_dict, state, rtol=0, atol=0)
    with pytest.raises((AssertionError, RuntimeError), match="16"):
        acccheck.check(program, torch.cat([w] * 3))


@once
@pytest.mark.parametrize("how", ["keyword", "compiled", "marked", "earlier"])
def test_a_trace_case_fails(backend, how):
    case = cases.load("round_size_negative_digits")
    first, (x,) = case.inputs()
    torch.compiler.reset()
    if torch.equal(torch.compile(case.fn, backend="eager", **case.COMPILE)(x), case.fn(x)):
        pytest.skip("this torch traces it rightly")
    if how == "marked":
        torch._dynamo.mark_dynamic(x, 0)
    model = torch.compile(case.fn, **case.COMPILE) if how == "compiled" else case.fn
    keywords = {"keyword": case.COMPILE, "earlier": {"earlier": [first]}}.get(how, {})
    report = acccheck.check(model, x, **keywords)
    assert [(failure.level, failure.name) for failure in report.failures] == [("graph", "dynamo")]
    with pytest.raises(acccheck.AccuracyError, match="Stage: dynamo"):
        report.raise_on_failure()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (3 if traced() else 2)


@torch.library.custom_op("acccheck_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


opaque.register_fake(torch.empty_like)

WRONG_TRACES = {
    "output 1": lambda x, log: (x * 2, 0.5 if traced() else 0.25),
    "output 0['a']": lambda x, log: {"a": (x * 2).to(torch.float64 if traced() else x.dtype)},
    "input x": lambda x, log: (x if traced() else x.mul_(1.5)) * 0,
    "input log": lambda x, log: log.extend([1] if traced() else [1, 2]) or x * 2,
    "gradient of x": lambda x, log: Doubled.apply(x),
    "output 0 is": lambda x, log: x * 2 if traced() else (x * 2).requires_grad_(),
    "output 0 differs": lambda x, log: torch.rand_like(x) + traced(),
    "output 0 differs from": lambda x, log: opaque(x.detach() + traced()),
}


@once
@pytest.mark.parametrize("difference", WRONG_TRACES)
def test_whatever_the_caller_sees_of_a_wrong_trace_fails(backend, difference):
    x = operands(backend)[0].requires_grad_("gradient" in difference)
    (failure,) = acccheck.check(WRONG_TRACES[difference], x, []).failures
    assert failure.name == "dynamo"
    assert failure.details["differences"][0].startswith(difference)


@once
def test_rows_reach_past_custom_ops_into_branches_and_written_inputs(backend):
    def unusual(x, total):
        y = opaque(x.sin())
        total.add_(y.relu())
        return torch.cond(y.abs().sum() > 0, lambda z: z.exp(), lambda z: z.cos(), (y,))

    x = operands(backend)[0]
    with relu_bug():
        report = acccheck.check(unusual, x, torch.zeros_like(x))
    found = {row.op: (row.status, row.psnr_db is not None) for row in report.nodes}
    assert (found["sin"], found["exp"]) == (("PASS", True),) * 2
    assert (found["add_"], found["cos"]) == (("FAIL", True), ("SKIP", False))


@once
def test_a_model_with_a_custom_op_and_dropout_is_verified(backend):
    def noisy(x):
        return torch.nn.functional.dropout(opaque(x.sin())).exp()

    report = acccheck.check(noisy, operands(backend)[0].detach())
    assert report.conclusion == "verified", str(report)
    (row,) = (row for row in report.nodes if row.op == "exp")
    assert row.status == "PASS" and row.psnr_db > 100


@once
def test_state_that_cannot_be_copied_is_not_taken_for_a_bug(backend):
    calls = itertools.count(1)

    def counting(x):
        return x * torch.compiler.disable(next)(calls)

    report = acccheck.check(counting, operands(backend)[0])
    assert not report.failures
    assert rows(report)["output 0"].status == "SKIP" and "keeps state" in str(report)


# The flex attention case holds a mask on the CPU; `tests/test_cases.py` runs it with C++ kernels.
@on(INTERPRETER, CUDA)
@pytest.mark.parametrize("name", sorted({*cases.names("benign")} - {"benign_flex_bf16"}))
def test_a_benign_case_passes(backend, name):
    case = cases.load(name)
    for args in case.inputs():
        report = acccheck.check(case.fn, *(arg.to(backend.device) for arg in args))
        assert not report.failures and "FAIL" not in {row.status for row in report.nodes}


@once
def test_a_comparator_replaces_the_verdict(backend):
    with relu_bug():
        assert not acccheck.check(layers, *operands(backend), comparator=lambda a, e: True).failures
    with pytest.raises(acccheck.AccuracyError):
        strict = {"comparator": lambda a, e: False, "settings": {"on_fail": "raise"}}
        acccheck.check(layers, *operands(backend), **strict)


@once
def test_code_that_ran_eagerly_is_named(backend):
    def broken(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y.relu()

    report = acccheck.check(broken, operands(backend)[0])
    assert len({row.graph for row in report.nodes if row.graph}) == 2
    assert "ran eagerly" in str(report) and "graph_break" in str(report)


@on(CPP)
@pytest.mark.parametrize(
    ("model", "keywords"),
    [(lambda x: x, {}), (lambda x: x * 2, {"backend": "eager"})],
    ids=["no op", "another backend"],
)
def test_it_raises_when_nothing_was_compiled(backend, model, keywords):
    with pytest.raises(InputError, match="NOTHING WAS CHECKED"):
        acccheck.check(model, torch.ones(3), **keywords)


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(InputError, match="not a list"):
        acccheck.check([])
    with pytest.raises(InputError, match="compiled already"):
        acccheck.check(torch.compile(layers), dynamic=True)
    with pytest.raises(InputError, match="sets budget itself"):
        acccheck.check(layers, settings={"budget": "2%"})


@once
def test_a_reordering_that_dynamo_drops_fails_at_the_first_call(backend):
    case = cases.load("lru_reorder_dropped")
    (x, table), (_, other) = case.inputs()[0], case.inputs()[0]
    torch.compile(case.fn, backend="eager")(x, other)
    if list(other) != list(table):
        pytest.skip("this torch traces it rightly")
    (failure,) = acccheck.check(case.fn, x, table).failures
    assert "the keys 'low', 'high'" in failure.message

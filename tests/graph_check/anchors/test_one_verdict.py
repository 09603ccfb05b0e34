"""Random graphs: one list of rules judges each element, by its own operands alone."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from acccheck.graph_check.anchors import Anchoring
from acccheck.graph_check.anchors.following import StageRun
from acccheck.graph_check.anchors.segments import Scope
from acccheck.graph_check.comparing import PassComparison
from acccheck.graphs.value_log import Logged
from acccheck.trace.record import record
from acccheck.verdict import Judge, decide
from acccheck.verdict.decide import Criteria
from acccheck.verdict.envelope import EnvelopeSampler
from acccheck.verdict.estimate import Spread
from acccheck.verdict.graph_comparison import compare
from acccheck.verdict.replay import JudgedLaunch
from tests.graph_check.programs import call_of
from tests.verdict.kernels import randn

WIDTH, LABELS = 16, ["output 0"]


def scaled_in_place(x, w):
    x = x + w[0]
    x[:, ::2] *= 1.3
    return x


# Each works on the rows of x, one at a time.
OPS = {
    "bias": lambda x, w: x + w[0],
    "gate": lambda x, w: x * x.roll(1, 1).sigmoid(),
    "gelu": lambda x, w: F.gelu(x),
    "linear": lambda x, w: F.linear(x, w, w[1]),
    "norm": lambda x, w: F.layer_norm(x, (WIDTH,), w[2], w[3]),
    "softmax": lambda x, w: x.softmax(1),
    "update": lambda x, w: x - 0.01 * w[4],
    "write": scaled_in_place,
}
PROGRAMS = st.lists(st.sampled_from(sorted(OPS)), min_size=1, max_size=4)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 10_000)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def eager(program):
    def function(x, w):
        for name in program:
            x = OPS[name](x, w)
        return (x,)

    return function


def compiled(program, error=None):
    """Like a kernel, it rounds only where it stores. `error` multiplies its result."""

    def function(x, w):
        for name in program:
            x = OPS[name](x.to(w.dtype), w) if name == "linear" else OPS[name](x.float(), w.float())
        return ((x if error is None else x * error).to(w.dtype),)

    return function


def inputs_of(seed, dtype, rows=16, outliers=False):
    """The first 16 rows are the same at every size."""
    x = torch.cat([randn(16, WIDTH, seed=seed), randn(rows - 16, WIDTH, seed=seed + 1)])
    if outliers:
        x[8::8, 3] = 2000
    return x.to(dtype), (randn(WIDTH, WIDTH, seed=seed + 2) / 4).to(dtype)


def anchored(reference, other, inputs):
    call = call_of(*inputs)
    run = call.run(reference)
    real = StageRun(call.run(other).trace, call.values, run.trace, (), 1 << 30)
    return Anchoring(run, call.values, real.log, Scope(LABELS, Criteria())).finish(real.run(LABELS))


def whole(reference, other, inputs):
    call = call_of(*inputs)
    return compare(call.run(reference), call.values, call.run(other).outcome, Criteria())


@seeded(25)
@given(PROGRAMS, DTYPES, SEEDS, st.booleans())
def test_a_right_graph_passes_with_and_without_anchors(program, dtype, seed, outliers):
    inputs = inputs_of(seed, dtype, 64, outliers)
    for way in (anchored, whole):
        found = way(eager(program), compiled(program), inputs)
        assert not (found.differences or found.undecided or found.gap)


@seeded(8)
@given(PROGRAMS, DTYPES, SEEDS, st.sampled_from([anchored, whole]), st.sampled_from([0.25, 60]))
def test_a_faults_verdict_is_the_same_at_every_size_and_beside_outliers(
    program, dtype, seed, way, units
):
    """A quarter of a unit of the type may pass or fail. Sixty units must fail."""
    program = [name for name in program if name != "write"] or ["bias"]  # it cannot be cut
    verdicts = set()
    for rows, outliers in ((16, False), (16, True), (16_384, False), (16_384, True)):
        error = torch.ones(rows, 1)
        error[2] += units * torch.finfo(dtype).eps * (100 if dtype == torch.float32 else 1)
        found = way(
            eager(program), compiled(program, error), inputs_of(seed, dtype, rows, outliers)
        )
        verdicts.add((bool(found.differences), found.undecided))
    assert len(verdicts) == 1
    assert units < 1 or verdicts == {(True, None)}


@seeded(25)
@given(PROGRAMS, DTYPES, SEEDS)
def test_the_shortcuts_accept_only_what_the_decision_accepts(program, dtype, seed):
    """A warm judge runs generated code, and anchors are chosen without sampling."""
    warm, quick = Judge(eager(program), of_graph=True), Criteria(sampling=False)
    for launch in range(1, 4):
        inputs = inputs_of(seed + launch, dtype)
        warm.under(quick, inputs, compiled(program)(*inputs))
    inputs = inputs_of(seed, dtype)
    expected, tape = record(eager(program), inputs, of_graph=True)
    answers = set()
    for units in (0, 1, 2, 4, 8, 32, 128, 4096):
        error = torch.ones(16, WIDTH)
        error[seed % 16] += units * torch.finfo(dtype).eps
        actual = compiled(program, error)(*inputs)
        answers.add(passed := warm.under(quick, inputs, actual).passed)
        assert not passed or decide.decide(tape, inputs, actual, expected, Criteria()).passed
    assert False in answers


def test_a_quick_test_that_keeps_failing_is_no_longer_recorded():
    program, quick = ["norm", "bias"], Criteria(sampling=False)
    judge, inputs = Judge(eager(program), of_graph=True), inputs_of(0, torch.float32)
    right, wrong = (compiled(program, torch.tensor(by))(*inputs) for by in (1.0, 2.0))
    assert all(judge.under(quick, inputs, wrong).undecided for _ in range(2))
    with mock.patch.object(decide, "RULES", None):
        assert judge.under(quick, inputs, wrong).undecided
        assert judge.under(quick, inputs, right).passed
    assert judge.under(Criteria(), inputs, wrong).mismatches


@seeded(20)
@given(PROGRAMS, DTYPES, SEEDS)
def test_the_spread_grants_about_what_sampling_would(program, dtype, seed):
    inputs = inputs_of(seed, dtype)
    expected, tape = record(eager(program), inputs, of_graph=True)
    far = [torch.full_like(expected[0], 1e4)]
    suspects = {0: torch.ones_like(far[0]).bool()}
    sampler = EnvelopeSampler(JudgedLaunch(tape, inputs, far, expected, suspects))
    sampler.wrong_elements()
    (band,) = Spread(tape, inputs).bands()
    granted = band.value.abs() * band.relative + (0 if band.absolute is None else band.absolute)
    ratios = granted / sampler.envelopes[0].allowance()
    # Sampling grants nothing for a result that happens to need no rounding, and the spread does.
    assert ratios.median() < 1.5 and ratios.quantile(0.75) < 3


def test_nothing_but_the_rules_lets_a_value_through():
    program, inputs = ["norm", "linear", "gelu", "bias"], inputs_of(0, torch.bfloat16, 16_384 + 1)
    with mock.patch.object(decide, "RULES", decide.RULES[:2]):  # eager's own value is left
        for way in (anchored, whole):
            assert way(eager(program), compiled(program), inputs).undecided


def test_a_rare_row_is_not_judged_by_the_frequent_ones():
    def gradient(lost):
        def function(ids, rows):
            kept = (ids != lost)[:, None]
            table = torch.zeros(64, WIDTH).index_add(0, ids, rows.float() * kept)
            return (table.to(rows.dtype),)

        return function

    def reference(ids, rows):
        return (rows.new_zeros(64, WIDTH).index_add(0, ids, rows),)

    ids = torch.cat([torch.zeros(4000, dtype=torch.long), torch.tensor([63])])
    inputs = ids, (randn(4001, WIDTH) + 1).bfloat16()
    assert not anchored(reference, gradient(-1), inputs).differences
    assert anchored(reference, gradient(63), inputs).differences[0].mismatch.mismatched == WIDTH


def test_a_matrix_times_itself_gets_no_more_room_than_any_product():
    def squared(factor):
        return lambda x: ((y := x.sin()) @ y * factor,)

    x = randn(WIDTH, WIDTH)
    assert not whole(squared(1), squared(1 + 1e-7), [x]).differences
    assert whole(squared(1), squared(1.001), [x]).differences


def min_p(logits, wide):
    p = (logits.to(wide) / 0.7).softmax(-1)
    return (logits.masked_fill(p < 0.1 * p.amax(-1, keepdim=True), -torch.inf),)


@pytest.mark.parametrize("way", [anchored, whole])
def test_an_infinity_that_the_program_fills_in_is_no_overflow(way):
    logits = randn(8, 2000, dtype=torch.bfloat16)
    (own,), (eagers,) = min_p(logits, torch.float32), min_p(logits, logits.dtype)
    assert (own.isinf() & ~eagers.isinf()).any()
    found = way(lambda x: min_p(x, x.dtype), lambda x: min_p(x, torch.float32), [logits])
    assert not (found.differences or found.not_finite)


@pytest.mark.parametrize("way", [anchored, whole])
def test_an_infinity_that_a_legal_rounding_makes_is_noted_beside_a_mask(way):
    def function(wide):
        def inverse(x, mask):
            y = x.to(wide)
            return (((y * 3 - y - y - y).reciprocal() + mask).to(x.dtype),)

        return inverse

    x, mask = randn(64, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.bfloat16)
    mask[0] = torch.finfo(mask.dtype).min
    found = way(function(x.dtype), function(torch.float32), [x, mask])
    assert not found.differences
    # Only a run from end to end can tell whether eager's results would be finite.
    assert [d.kind.name for d in found.not_finite] == ["NOT_FINITE"] * (way is whole)


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_comparison_frees_its_tensors_without_a_collection(is_finished):
    program = ["norm", "linear", "gelu"] * 20
    call = call_of(*inputs_of(0, torch.bfloat16))
    run = call.run(eager(program))
    gc.disable()
    try:
        comparison = PassComparison(call, run, Scope(LABELS, Criteria()), has_backward=True)
        comparison.log.add(logged := Logged(OPS["norm"](*call.values.values())))
        alive = [weakref.ref(t.untyped_storage()) for t in (logged.tensor, *call.values.values())]
        if is_finished:
            assert not comparison.finish(run.outcome).differences
        del comparison, logged, call, run
        assert [storage() for storage in alive] == [None] * 3
    finally:
        gc.enable()

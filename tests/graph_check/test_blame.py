"""A fault planted in each stage is blamed on that stage, on its rewrite and on the user's line."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import (
    CallFunction,
    KeywordArg,
    PatternMatcherPass,
    register_graph_pattern,
)

from acccheck.graph_check.blame import PassBisector
from acccheck.graphs.stage import Setting
from tests.graph_check.programs import checking, replacing, tally, without_codegen

aten = torch.ops.aten


def model(x):
    hidden = F.softplus(x * x.shape[0]).tanh()
    waved = torch.sin(hidden)
    return F.silu(waved).sum(1)


def line_of(text):
    lines, first = inspect.getsourcelines(model)
    return f"test_blame.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


def failure_of(backend, *, backward=False, **options):
    torch.manual_seed(0)
    with checking() as report:
        output = torch.compile(model, backend=backend, **options)(
            torch.randn(5, 3, requires_grad=backward)
        )
        if backward:
            output.sum().backward()
    (failure,) = report.failures
    assert failure.level == "graph"
    return failure


@pytest.mark.parametrize(
    ("setting", "stage", "dynamic"),
    [
        ("pre_grad_custom_pass", "pre_grad", False),
        ("joint_custom_pre_pass", "joint_graph", False),
        ("joint_custom_post_pass", "joint_graph", True),
        ("post_grad_custom_pre_pass", "post_grad", True),
    ],
)
def test_a_wrong_pass(setting, stage, dynamic):
    ops = (torch.sin, torch.cos) if stage == "pre_grad" else (aten.sin.default, aten.cos.default)
    failure = failure_of(without_codegen(**{setting: replacing(*ops)}), dynamic=dynamic)
    assert (failure.name, failure.culprit) == (stage, f"{setting} (wrong_pass)")
    assert failure.source.endswith(line_of("torch.sin"))
    assert failure.ops == ["aten.cos.default"]
    assert failure.details["setting"] == f"torch._inductor.config.{setting} = None"
    assert failure.details["inductor_options"] == {setting: None}
    assert "not part of PyTorch, but of your code (" in failure.message


def test_a_workaround_that_json_cannot_hold_costs_neither_the_dump_nor_the_report(monkeypatch):
    setting = Setting.of_inductor("post_grad_fusion_options", {"other": {"dtype": torch.half}})
    monkeypatch.setattr(PassBisector, "workaround", lambda *_: setting)
    wrong = replacing(aten.sin.default, aten.cos.default)
    failure = failure_of(without_codegen(post_grad_custom_pre_pass=wrong))
    assert failure.snapshot and json.loads(json.dumps(failure.details))["setting"] == setting.text


@pytest.mark.parametrize("setting", ["joint_custom_post_pass", "post_grad_custom_post_pass"])
def test_a_pass_that_spoils_only_the_backward(setting):
    wrong = replacing(aten.cos.default, aten.tan.default)
    failure = failure_of(without_codegen(**{setting: wrong}), backward=True)
    assert failure.culprit.startswith(setting) and failure.details["backward"]
    assert failure.source.endswith(line_of("torch.sin"))


def test_a_pass_that_is_wrong_only_for_symbolic_sizes():
    def wrong_pass(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            if isinstance(node.meta["val"].shape[0], torch.SymInt):
                node.target = aten.cos.default

    backend = without_codegen(post_grad_custom_post_pass=wrong_pass)
    assert failure_of(backend, dynamic=True).name == "post_grad"


def test_one_wrong_pattern_among_right_ones():
    patterns = PatternMatcherPass()

    @register_graph_pattern(CallFunction(aten.tanh.default, KeywordArg("x")), pass_dict=patterns)
    def right_tanh(match, x):
        match.replace_by_example(lambda x: 2 * torch.sigmoid(2 * x) - 1, [x])

    @register_graph_pattern(CallFunction(aten.sin.default, KeywordArg("x")), pass_dict=patterns)
    def short_series(match, x):
        match.replace_by_example(lambda x: x - x**3 / 6, [x])

    failure = failure_of(without_codegen(post_grad_custom_post_pass=patterns.apply))
    assert failure.culprit.endswith("(short_series)")
    assert failure.source.endswith(line_of("torch.sin"))


def test_a_wrong_decomposition_inside_a_right_one():
    table = select_decomp_table() | {aten.log1p.default: lambda x: x / (1 + x / 2)}
    failure = failure_of(without_codegen(decompositions=table))
    assert failure.name == "aot_and_decompositions"
    assert failure.culprit == "aten.log1p.default decomposition"
    assert failure.source.endswith(line_of("softplus"))


def test_an_unstable_decomposition_is_a_bug():
    table = select_decomp_table() | {aten.log1p.default: lambda x: (1 + x).log()}
    with checking() as report:
        backend = without_codegen(decompositions=table)
        torch.compile(lambda x: x.log1p(), backend=backend)(torch.rand(16) * 1e-6)
    assert [failure.culprit for failure in report.failures] == ["aten.log1p.default decomposition"]


def test_a_decomposition_that_rounds_otherwise_is_none():
    with checking() as report:
        torch.compile(lambda x: F.gelu(x), backend=without_codegen())(torch.linspace(-7, 3, 200))
    assert tally(report) == (1, 0, [])


def test_a_correct_graph_with_wrong_code():
    failure = failure_of(without_codegen(lambda outputs, *_: [outputs[0].flip(0)]))
    assert (failure.name, failure.culprit) == ("generated_code", None)
    assert failure.source.endswith(line_of("sum"))


def overlapping(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize(
    ("fn", "first", "second"),
    [
        (overlapping, [slice(0, 4), slice(2, 6)], [slice(0, 4), slice(1, 5)]),
        (overlapping, [slice(0, 4), slice(2, 6)], [slice(1, 5), slice(3, 7)]),
    ],
)
def test_a_graph_that_is_reused_for_inputs_placed_otherwise(fn, first, second):
    pool, same_pool = torch.arange(9.0), torch.arange(9.0)
    with checking() as report:
        compiled = torch.compile(fn, backend=without_codegen())
        for parts in (first, second):
            actual = compiled(*(pool[part] for part in parts))
            expected = fn(*(same_pool[part] for part in parts))
    if torch.equal(actual, expected):
        assert not report.failures
        pytest.skip("this torch guards on the placement")
    (failure,) = report.failures
    assert failure.invocation == 2 and "no guard" in failure.culprit


def negative_zeros(x):
    """As relu, but for the sign of its zeros."""
    return torch.where(x > 0, x, -0.0)


def relu_report(**options):
    table = {**select_decomp_table(), aten.relu.default: negative_zeros}
    backend = without_codegen(decompositions=table, **options)
    with checking() as report:
        torch.compile(lambda x: x.relu().sin(), backend=backend)(torch.linspace(-1, 1, 8))
    return report


def test_a_decomposition_may_choose_the_sign_of_a_zero():
    assert tally(relu_report()) == (1, 0, [])


def test_a_harmless_sign_does_not_take_the_blame_for_a_later_pass():
    wrong = replacing(aten.sin.default, aten.tan.default)
    (failure,) = relu_report(post_grad_custom_post_pass=wrong).failures
    assert failure.name == "post_grad"


def test_torchs_own_pass_has_no_owner_and_a_failure_names_its_module_and_layer():
    layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softplus(), torch.nn.Tanh())
    table = select_decomp_table() | {aten.log1p.default: torch.sqrt}
    with checking() as report:
        torch.compile(layers, backend=without_codegen(decompositions=table))(torch.randn(3))
    (failure,) = report.failures
    assert "in the forward pass of Softplus, in layer 1" in failure.message
    assert failure.details["owner"] is None


@pytest.mark.parametrize("trouble", ["crash", "wrong code", "wrong graph"])
def test_a_setting_that_does_not_repair_the_call_is_not_printed(trouble):
    def generated(outputs, *_):
        if trouble == "crash" and calls:
            raise RuntimeError("only the pass lets this run")
        calls.append(1)
        return [outputs[0] + (trouble == "wrong code")]

    calls, wrong = [], {"joint_custom_pre_pass": replacing(aten.sin.default, aten.cos.default)}
    if trouble == "wrong graph":
        wrong["post_grad_custom_post_pass"] = replacing(aten.sin.default, aten.tan.default)
    failure = failure_of(without_codegen(generated, **wrong))
    assert failure.name == "joint_graph"
    assert failure.details["setting"] is None and "To turn it off" not in failure.message


def with_no_op_view(x):
    hidden = x.sin()
    return hidden, hidden.view(-1)


def one_object(outputs, *_):
    return [outputs[0], outputs[0]]


@pytest.mark.parametrize("reshapes", [False, True])
def test_a_view_that_is_its_very_base_fails_only_once_it_is_reshaped_in_place(reshapes):
    with checking() as report:
        backend = without_codegen(one_object)
        hidden, flat = torch.compile(with_no_op_view, backend=backend)(torch.ones(4))
        if hidden is not flat:
            pytest.skip("this torch rebuilds the view")
        flat.unsqueeze_(0) if reshapes else flat.add_(1)
    assert report.conclusion == ("failed" if reshapes else "verified"), str(report)
    assert "IS NO VIEW" in str(report)

"""Real miscompiles above the kernels fail at the level of the graph, with the right blame."""

import contextlib
import io
import runpy
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch

import acccheck
from acccheck.replay import graph_replay
from tests import cases
from tests.backends import CPP, INTERPRETER, on, on_triton
from tests.cases.scripts import clamp_bound_wraps
from tests.test_cases import differs, loaded, report_of_bug

# The stage, and a part of the culprit's name.
BLAME = {
    "addmm_decompose_drops_beta": ("post_grad", "decompose_mm_pass (decompose_addmm)"),
    "aliased_inputs_no_recompile": ("aot_and_decompositions", "no guard on input aliasing"),
    "attention_key_permute": ("joint_graph", "fuse_attention"),
    "bilinear_infinity_to_nan": ("aot_and_decompositions", "upsample_bilinear2d"),
    "index_fill_through_expand": ("aot_and_decompositions", "functionalization"),
    "max_pool_picks_another_nan": ("aot_and_decompositions", "max_pool2d_with_indices"),
    "smooth_l1_hides_nan": ("aot_and_decompositions", "smooth_l1_loss_backward"),
    "clone_of_slice_into_custom_op": ("post_grad", "decompose_auto_functionalized"),
    "custom_op_clone_removed": ("post_grad", "reinplace_inplaceable_ops"),
    "index_put_self_source": ("post_grad", "reinplace_inplaceable_ops"),
    "mutated_input_recomputed": ("partitioner", "min-cut"),
    "nearest_unchanged_size": ("aot_and_decompositions", "upsample_nearest2d"),
    "negative_zero_plus_zeros": ("joint_graph", "constant_fold_uniform_value (remove_no_ops)"),
    "noop_output_aliases_input": ("joint_graph", "constant_fold_uniform_value (remove_no_ops)"),
    "region_called_twice": ("generated_code", "invoke_subgraph"),
    "resized_view_grows_base": ("joint_graph", "pointless_view"),
    "scatter_result_overwritten": ("post_grad", "reinplace_inplaceable_ops"),
    "triton_same_tensor_twice": ("aot_and_decompositions", "functionalization"),
    "while_loop_cond_mutation": ("generated_code", "while_loop"),
}
HAS_WORKAROUND = (
    "addmm_decompose_drops_beta",
    "custom_op_clone_removed",
    "noop_output_aliases_input",
)


@pytest.mark.parametrize("name", cases.names("graph", "cpp"))
def test_graph_case_is_blamed_and_replays(name):
    assert_blamed(name, CPP)


@on_triton
@pytest.mark.parametrize("name", sorted({*cases.names("graph")} - {*cases.names("graph", "cpp")}))
def test_graph_case_of_triton_kernels_is_blamed_and_replays(backend, name):
    assert_blamed(name, backend)


def assert_blamed(name, backend):
    with loaded(name, backend) as case:
        report = report_of_bug(lambda: differs(case, backend.device))
    (failure,) = [failure for failure in report.failures if failure.level == "graph"]
    stage, culprit = BLAME[name]
    assert failure.name == stage and culprit in (failure.culprit or ""), failure.message
    assert f"{name}.py:" in failure.source
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1
    if setting := failure.details["setting"]:
        with loaded(name, backend) as case, applied(setting):
            options = (
                case.COMPILE.get("options", {}).keys() - failure.details["inductor_options"].keys()
            )
            kept = {"options": {key: case.COMPILE["options"][key] for key in options}}
            with mock.patch.object(case, "COMPILE", case.COMPILE | kept):
                assert not differs(case, backend.device), setting
    assert setting or name not in HAS_WORKAROUND


@contextlib.contextmanager
def applied(setting):
    """Runs a printed workaround, as the user would."""
    modules = torch._inductor.config, torch._functorch.config
    saved = [module.save_config() for module in modules]
    torch.compiler.reset()
    try:
        exec(setting, {"torch": torch})
        yield
    finally:
        for module, values in zip(modules, saved, strict=True):
            module.load_config(values)


# The stage, and a part of the message.
SCRIPTS = {
    "aoti_counter_folded": ("package", "at its call 2"),
    "aoti_input_other_strides": (None, "HAS OTHER STRIDES: input 0"),
    "autocast_leaks_into_backward": ("aot_and_decompositions", "backward_pass_autocast"),
    "bce_target_above_one": ("aot_and_decompositions", "should be between 0 and 1"),
    "budget_redraws_dropout": ("partitioner", "min-cut"),
    "cached_custom_op_schema": ("cache", "lacks cases.square_into"),
    "cached_opaque_in_checkpoint": ("cache", "has aten.div.Tensor(0.5)"),
    "clamp_bound_wraps": ("generated_code", "without overflow")
    if clamp_bound_wraps.outcome(clamp_bound_wraps.fn) == "raises"
    else ("cpp_fused_clamp_0", "aten.clamp_min"),
    "conv_input_gradient_strides": (None, "HAS OTHER STRIDES"),
    "copysign_output_strides": (None, "HAS OTHER STRIDES"),
    "frozen_weights_after_load": ("generated_code", "freezing"),
    "index_add_negative_index": ("aot_and_decompositions", "out of range"),
    "rand_like_integers_zero": ("joint_graph", "not implemented for 'Long'"),
}


@contextlib.contextmanager
def settings_restored():
    with (
        torch._inductor.config.patch(freezing=False),
        torch._functorch.config.patch(activation_memory_budget=1.0),
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),
    ):
        yield


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_that_differs_fails(name):
    def prints_differs():
        with settings_restored(), contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(f"{Path(cases.__file__).parent}/scripts/{name}.py", run_name="__main__")
        return printed.getvalue().strip() != "same"

    report = report_of_bug(prints_differs)
    stage, text = SCRIPTS[name]
    assert [failure.name for failure in report.failures] == [stage] * bool(stage), str(report)
    assert text in str(report) + "".join(failure.message for failure in report.failures)


def test_a_float_that_is_baked_into_a_cached_graph_fails():
    with settings_restored(), loaded("stale_step_size", CPP) as case:
        report = report_of_bug(lambda: differs(case))
    assert "cache" in {failure.name for failure in report.failures}, str(report)


class EditedPass(torch._inductor.custom_graph_pass.CustomGraphPass):
    """Its author has fixed it, and left its `uuid` as it was."""

    is_fixed = False

    def uuid(self):
        return "one version"

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = node.target if EditedPass.is_fixed else torch.ops.aten.cos.default


@on(INTERPRETER)
@pytest.mark.parametrize("was_wrong", [False, True])
def test_the_entry_that_a_plain_run_would_hit_is_looked_at(backend, was_wrong):
    step = torch.compile(
        lambda x: x.sin() + 2, options={"post_grad_custom_post_pass": EditedPass()}
    )
    with settings_restored():
        torch.compiler.reset()
        EditedPass.is_fixed = not was_wrong
        step(torch.ones(3))
        EditedPass.is_fixed = True
        with acccheck.checking() as report:
            step(torch.ones(3))
    assert [failure.name for failure in report.failures] == ["cache"] * was_wrong
    assert all("has aten.cos.default" in failure.message for failure in report.failures)

"""Real miscompiles above the kernels fail at the level of the graph, with the right blame."""

import pytest
import torch

import acccheck
from acccheck.replay import graph_replay
from tests import cases
from tests.backends import CPP
from tests.test_cases import agree, loaded, run

# The stage, and a part of the culprit's name.
BLAME = {
    "addmm_decompose_drops_beta": ("post_grad", "decompose_mm_pass (decompose_addmm)"),
    "aliased_inputs_no_recompile": ("aot_and_decompositions", "no guard on input aliasing"),
    "attention_key_permute": ("joint_graph", "fuse_attention"),
    "index_put_self_source": ("post_grad", "reinplace_inplaceable_ops"),
    "mutated_input_recomputed": ("partitioner", "min-cut"),
    "nearest_unchanged_size": ("aot_and_decompositions", "upsample_nearest2d"),
    "negative_zero_plus_zeros": ("joint_graph", "constant_fold_uniform_value (remove_no_ops)"),
    "noop_output_aliases_input": ("joint_graph", "constant_fold_uniform_value (remove_no_ops)"),
    "scatter_result_overwritten": ("post_grad", "reinplace_inplaceable_ops"),
    "while_loop_cond_mutation": ("generated_code", "while_loop"),
}


@pytest.mark.parametrize("name", cases.names("graph"))
def test_graph_case_is_blamed_and_replays(name):
    with loaded(name, CPP) as case, acccheck.checking() as report:
        try:
            expected = run(case, case.fn)
            actual = run(case, torch.compile(case.fn, **case.COMPILE))
        except torch._dynamo.exc.TorchDynamoException:
            pytest.skip("this torch does not compile the case")
    if agree(actual, expected):
        assert not report.failures, str(report)
        pytest.skip("this torch does not have the bug")
    (failure,) = [failure for failure in report.failures if failure.level == "graph"]
    stage, culprit = BLAME[name]
    assert failure.name == stage and culprit in failure.culprit, failure.message
    assert f"{name}.py:" in failure.source
    assert graph_replay.main((report.folder / failure.script).parent, []) == 1

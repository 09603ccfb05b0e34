import math

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention.flex_attention import AuxRequest

from acccheck.reference import attention
from tests.reference import programs
from tests.reference.against_kernels import Replaced, compile_both


def dense(query, key, value, bias):
    """`programs.attend` under `programs.sliding`, from its definition."""
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    scores = (query @ key.mT / 4 + bias[:, None]).tanh() * 3
    places = torch.arange(136)
    scores = scores.masked_fill(~programs.sliding(0, 0, places[:, None], places), -math.inf)[
        :, :, 1:
    ]
    return scores.softmax(-1) @ value, scores.logsumexp(-1), scores.amax(-1)


def test_the_block_mask_is_obeyed_as_in_the_cpp_kernel():
    from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

    if not check_cpu_supported():
        pytest.skip("flex attention has no kernel for this CPU")
    compiled, runs = compile_both(programs.attend, "cpp")
    inputs = programs.attention_inputs()
    compiled(*inputs, programs.disagreeing_mask())
    compiled(*inputs, programs.sliding_mask())
    for run in runs:
        torch.testing.assert_close(run.actual[0], run.expected[0])
    assert not torch.allclose(runs[0].actual[0], runs[1].actual[0])


@pytest.mark.parametrize("scores_per_step", [2**25, 2**16])
def test_outputs_and_gradients_follow_the_definition(monkeypatch, scores_per_step):
    flex = torch.nn.attention.flex_attention
    monkeypatch.setattr(attention, "_SCORES_PER_STEP", scores_per_step)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It refuses gradients on a CPU.
    options = {"BACKEND": "AUTO", "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": True}
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *_: options)
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Replaced(graph).run))
    inputs, mask = programs.attention_inputs(requires_grad=True), programs.sliding_mask()

    out, aux = torch.compile(programs.attend, backend=backend, fullgraph=True)(
        *inputs, mask, return_aux=AuxRequest(lse=True, max_scores=True)
    )

    assert not out[:, :, 0].any() and (aux.lse[:, :, 0] == -math.inf).all()
    actual, expected = [x[:, :, 1:] for x in (out, *aux)], list(dense(*inputs))
    torch.testing.assert_close(actual, expected)
    grads = [
        torch.autograd.grad(x[0].sin().sum() + x[1].cos().sum(), inputs) for x in (actual, expected)
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)

"""Each formula gives what eager's fused op gives, in the same form."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.trace import plain_ops
from acccheck.trace.record import record
from tests.graph_check.programs import call_of

aten = torch.ops.aten


def batch_norm(is_training, affine=True):
    def function(x, w):
        means, variances = w.detach() / 4, w.detach().square() + 1
        weights = (w, w * 2) if affine else (None, None)
        result = F.batch_norm(x, means, variances, *weights, is_training, 0.3)
        return result + (means + variances)[:, None, None]

    return function


def rms_norm(x, w):
    result, scale = aten._fused_rms_norm(x, [4], w, 1e-3)
    return result * scale.detach()


FUNCTIONS = {
    "softmax": lambda x, w: x.softmax(1) + aten._safe_softmax(x, 2) + x.log_softmax(-1),
    "addmm": lambda x, w: torch.addmm(w, x[0, 0], x[1, 1], beta=-2, alpha=0.5),
    "baddbmm": lambda x, w: torch.baddbmm(w * torch.nan, x[0], x[1], beta=0),
    "convolution": lambda x, w: F.conv2d(x, x[0, :, None].expand(4, 4, 4, 4), w, padding=1),
    "vector_norm": lambda x, w: x.norm(dim=(1, 2), keepdim=True) + x.norm() + x.norm(p=1),
    "mse_loss": lambda x, w: sum(
        F.mse_loss(x, x * w, reduction=r) for r in ("none", "sum", "mean")
    ),
    "cross_entropy": lambda x, w: F.cross_entropy(x[0, 0], torch.tensor([1, -100, 3, 0])),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w, w * 2) + F.layer_norm(x, (4, 4)),
    "layer_norm of a vector": lambda x, w: F.layer_norm(x[0, 0, 0], (4,), w, w * 2),
    "rms_norm": rms_norm,
    "group_norm": lambda x, w: F.group_norm(x, 2, w, w * 2) + F.group_norm(x, 4),
    "batch_norm": batch_norm(True),
    "batch_norm, frozen": batch_norm(False),
    "batch_norm, no weights": batch_norm(True, affine=False),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_and_its_backward_agree_with_eager(name, dtype, layout):
    torch.manual_seed(0)
    x = (torch.randn(2, 4, 4, 4, dtype=dtype) + 1).contiguous(memory_format=layout)
    inputs = x.requires_grad_(), torch.randn(4, dtype=dtype, requires_grad=True)
    call = call_of(*inputs)
    call.tangents["output 0"] = torch.randn_like(FUNCTIONS[name](*inputs))
    run = call.run(lambda *given: (FUNCTIONS[name](*given),))
    found, _ = record(*run.trace.as_function(call.values), of_graph=True)
    for value, expected in zip(found, run.outcome.values.values(), strict=True):
        room = 1e-12 if dtype == torch.float64 else 0.05 * float(expected.nan_to_num().abs().max())
        torch.testing.assert_close(value, expected, rtol=0, atol=room, equal_nan=True)


@pytest.mark.parametrize("op", [aten.cudnn_batch_norm.default, aten._fused_rms_norm.default])
def test_the_formulas_of_a_gpus_own_ops_take_their_arguments_in_order(op):
    torch.manual_seed(0)
    x, grad, w = torch.randn(3, 4, 4), torch.randn(3, 4, 4), torch.randn(4)
    leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]
    if op is aten.cudnn_batch_norm.default:
        expected = F.batch_norm(leaves[0], None, None, leaves[1], w, True)
        args = x, w, w, None, None, True, 0.1, 1e-5
        result, mean, scale, _ = plain_ops.for_graphs(op, args)(*args)
        op, args = aten.cudnn_batch_norm_backward.default, (x, grad, w, None, None, mean, scale)
        args += 1e-5, None
    else:
        expected, args = F.rms_norm(leaves[0], [4], leaves[1], 1e-5), (x, [4], w, 1e-5)
        result, scale = plain_ops.for_graphs(op, args)(*args)
        op, args = aten._fused_rms_norm_backward.default, (grad, x, [4], scale, w, [True, True])
    torch.testing.assert_close(result, expected)
    gradients = plain_ops.for_graphs(op, args)(*args)[:2]
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, grad))

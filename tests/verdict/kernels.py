"""References, and stand-ins for correct kernels: the same maths, reordered or fused."""

import math

import torch

from acccheck.verdict import Judge

aten, prims = torch.ops.aten, torch.ops.prims


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def as_tuple(function):
    def reference(*inputs):
        outputs = function(*inputs)
        return tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)

    return reference


def verdict(function, inputs, *actual, **options):
    return Judge(as_tuple(function), **options)(inputs, actual)


def computed_in(dtype, function, *inputs):
    """What a kernel gives that computes in `dtype` and rounds only where it stores."""
    eager = as_tuple(function)(*inputs)
    wide = as_tuple(function)(*(t.to(dtype) if t.is_floating_point() else t for t in inputs))
    return tuple(value.to(like.dtype) for value, like in zip(wide, eager, strict=True))


def sequential_sum(x, dim=0):
    """One accumulator of x's own dtype, as in a lane of a C++ loop."""
    return torch.from_numpy(x.numpy().cumsum(dim, dtype=x.numpy().dtype)).select(dim, -1)


def layer_norm(x, weight, bias):
    variance, mean = aten.var_mean.correction(x, [-1], correction=0, keepdim=True)
    return (x - mean) * aten.rsqrt.default(variance + 1e-5) * weight + bias


def welford_layer_norm(x, weight, bias):
    mean, m2 = torch.zeros_like(x[..., 0]), torch.zeros_like(x[..., 0])
    for count, column in enumerate(x.unbind(-1), 1):
        delta = column - mean
        mean = mean + delta * (1 / count)
        m2 = m2 + delta * (column - mean)
    return (x - mean[..., None]) / (m2[..., None] / x.size(-1) + 1e-5).sqrt() * weight + bias


def gelu(x):
    return x * 0.5 * (1 + torch.tanh((x + x.pow(3.0) * 0.044715) * math.sqrt(2 / math.pi)))


def softmax(x):
    exponentials = (x - x.amax(-1, True)).exp()
    return exponentials / exponentials.sum(-1, True)


def gpu_softmax(x):
    exponentials = torch.exp2((x - x.amax(-1, True)) * math.log2(math.e))
    return exponentials * (1 / sequential_sum(exponentials, -1))[..., None]


def rope(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat((-high, low), -1) * sin


def rms_norm(x, residual, weight):
    total = x + residual
    wide = prims.convert_element_type.default(total, torch.float32)
    scaled = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return total, weight * prims.convert_element_type.default(scaled, x.dtype)


def reloading_rms_norm(x, residual, weight):
    """The first loop uses the sum as computed; the second reloads it as stored."""
    total = x.float() + residual.float()
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    stored = total.to(x.dtype)
    return stored, (weight.float() * (stored.float() * scale)).to(x.dtype)

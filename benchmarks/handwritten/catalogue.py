"""Ops of liger-kernel and fla-core, each with a plain reference and an ordinary example.

The references were written for this project from the ops' definitions. They work in the type of
their inputs. An example has powers of two for sizes and `randn` for values, as most tests do.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


class Inputs:
    """Makes an op's example. With `odd`, the sizes are uneven and the values are off centre."""

    def __init__(self, dtype: torch.dtype, odd: bool = False, seed: int = 0) -> None:
        self.dtype, self.odd = dtype, odd
        self.generator = torch.Generator().manual_seed(seed)
        self.rows, self.width = (5, 44) if odd else (4, 64)
        self.tokens, self.head = (21, 24) if odd else (16, 16)

    def plain(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator) + 0.5 * self.odd

    def leaf(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype).requires_grad_()

    def __call__(self, *shape: int) -> torch.Tensor:
        return self.leaf(self.plain(*shape))

    def matrix(self) -> torch.Tensor:
        return self(self.rows, self.width)

    def vector(self) -> torch.Tensor:
        return self(self.width)

    def labels(self) -> torch.Tensor:
        labels = torch.randint(self.width, (self.rows,), generator=self.generator)
        return labels.index_fill(0, torch.tensor(1), -100) if self.odd else labels

    def distribution(self, log: bool, grad: bool = False) -> torch.Tensor:
        values = (F.log_softmax if log else F.softmax)(self.plain(self.rows, self.width), -1)
        return self.leaf(values).requires_grad_(grad)

    def heads(self, *last: int) -> torch.Tensor:
        """Values by batch, token and head."""
        return self.plain(1, self.tokens, 2, *last)

    def qkv(self, unit_keys: bool = False) -> list[torch.Tensor]:
        q, k, v = (self.heads(self.head) for _ in range(3))
        return [self.leaf(x) for x in (q, F.normalize(k, dim=-1) if unit_keys else k, v)]

    def decay(self, *last: int) -> torch.Tensor:
        return self.leaf(F.logsigmoid(self.heads(*last) + 1))

    def share(self) -> torch.Tensor:
        return self.leaf(self.heads().sigmoid())

    def state(self) -> torch.Tensor:
        return self.plain(1, 2, self.head, self.head).requires_grad_()

    def angles(self, *shape: int, repeat: int = 1) -> list[torch.Tensor]:
        angles = self.plain(*shape).tile(repeat) * 3
        return [angles.cos().to(self.dtype), angles.sin().to(self.dtype)]


@dataclass(frozen=True)
class Op:
    name: str  # starts with the package's
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    example: Callable[[Inputs], Any]
    # What the op's own documentation or comments say that it destroys.
    overwrites: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()


@functools.cache
def find(*places: str) -> Any:
    """The object at the first of these places that exists, as modules move between versions."""
    module, _, path = places[0].partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError):
        if places[1:]:
            return find(*places[1:])
        raise


def liger(module: str, name: str) -> Any:
    return find(f"liger_kernel.ops.{module}:Liger{name}Function.apply")


def fla(module: str, name: str) -> Any:
    return find(f"fla.{module}:{name}")


def rms(x: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    return F.layer_norm(x, w.shape, w, b, 1e-6)


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def sparsemax(x: Any) -> Any:
    ordered = x.sort(-1, descending=True).values
    ranks = torch.arange(1, x.shape[-1] + 1)
    return (x - ((ordered.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)).relu()


def jensen_shannon(x: Any, target: Any) -> Any:
    mean = ((x.exp() + target.exp()) / 2).log()
    return (x.exp() * (x - mean) + target.exp() * (target - mean)).sum() / (2 * len(x))


def depth_attention(v: Any, query: Any, w: Any) -> Any:
    return ((rms(v) * w * query).sum(-1, keepdim=True).softmax(0) * v).sum(0)


def _scores(q: Any, k: Any) -> Any:
    return torch.einsum("bthk,bshk->bhts", q, k) * q.shape[-1] ** -0.5


def _mixed(weights: Any, v: Any) -> Any:
    return torch.einsum("bhts,bshv->bthv", weights, v)


def _log_decays(g: Any) -> Any:
    """The sum of `g` over the tokens after s and up to t, and -inf where s is after t."""
    causal = torch.ones(g.shape[1], g.shape[1], dtype=torch.bool).tril()
    steps = g.transpose(1, 2)[..., None].masked_fill(~causal.tril(-1), 0)
    return steps.cumsum(-2).masked_fill(~causal, -torch.inf)


def attention(q: Any, k: Any, v: Any, g: Any = None) -> Any:
    bias = _log_decays(q.new_zeros(q.shape[:3]) if g is None else g)
    return _mixed((_scores(q, k) + bias).softmax(-1), v)


def linear_attention(q: Any, k: Any, v: Any, g: Any = None) -> Any:
    return _mixed(_scores(q, k).tril() if g is None else _scores(q, k) * _log_decays(g).exp(), v)


def retention(q: Any, k: Any, v: Any) -> Any:
    decay = (1 - 2.0 ** (-5 - torch.arange(q.shape[2]))).log()
    return linear_attention(q, k, v, decay.to(q.dtype).expand(q.shape[:3]))


def recurrence(q: Any, k: Any, v: Any, g: Any, state: Any, beta: Any = None) -> Any:
    """Gated linear attention. With `beta`, the delta rule: each key's old value is replaced."""
    results, dtype = [], q.dtype
    q, k, v = (x.to(state.dtype) for x in (q * q.shape[-1] ** -0.5, k, v))
    decay = g.to(state.dtype).exp().view(*g.shape[:3], -1, 1)
    for t in range(q.shape[1]):
        key, value, state = k[:, t, ..., None], v[:, t], state * decay[:, t]
        if beta is not None:
            value = (value - (key * state).sum(-2)) * beta[:, t, :, None]
        state = state + key * value[..., None, :]
        results.append((q[:, t, ..., None] * state).sum(-2))
    return torch.stack(results, 1).to(dtype), state


def hgrn(x: Any, g: Any) -> Any:
    return (_log_decays(g).exp() * x.transpose(1, 2)[:, :, None]).sum(-1).transpose(1, 2)


def causal_conv(x: Any, w: Any, b: Any, state: Any) -> Any:
    assert state.shape[-1] == w.shape[1]
    whole = torch.cat([state, x.transpose(1, 2)], -1)
    result = F.conv1d(whole[..., 1:], w[:, None], b, groups=len(w))
    return F.silu(result).transpose(1, 2), whole[..., whole.shape[-1] + 1 - w.shape[1] :]


def _conv_kernel(x: Any, w: Any, b: Any, state: Any) -> Any:
    places = ("fla.modules.causal_conv1d", "fla.modules.conv.causal_conv1d")
    conv = find(*(f"{place}:causal_conv1d" for place in places))
    y, state = conv(x, w, b, initial_state=state, output_final_state=True, activation="silu")
    # No later token reads the state's oldest entry, and up to 0.6.0 its gradient is dropped.
    return y, state[..., 1:]


def _cross_entropy(name: str, **options: Any) -> Op:
    def kernel(x: Any, labels: Any) -> Any:
        rest = options.get("label_smoothing", 0.0), options.get("reduction", "mean")
        return liger("cross_entropy", "CrossEntropy")(x, labels, None, -100, 0.0, *rest)[0]

    return Op(
        f"liger.{name}",
        kernel,
        lambda x, labels: F.cross_entropy(x, labels, **options),
        lambda new: (new.matrix(), new.labels()),
        overwrites=("x",),
    )


def _one(new: Inputs) -> Any:
    return [new.matrix()]


def _two(new: Inputs) -> Any:
    return new.matrix(), new.matrix()


def _weighted(new: Inputs) -> Any:
    return new.matrix(), new.vector()


def _affine(new: Inputs) -> Any:
    return new.matrix(), new.vector(), new.vector()


def _projected(new: Inputs) -> Any:
    return new(new.rows, new.head), new.leaf(new.plain(new.width, new.head) / 4), new.labels()


_GRADIENT = ("grad_output",)
_LIGER = [
    Op(
        "liger.rms_norm",
        lambda x, w: liger("rms_norm", "RMSNorm")(x, w, 1e-6, 0.0, "llama", False),
        lambda x, w: rms(x) * w,
        _weighted,
    ),
    Op(
        "liger.rms_norm_gemma",
        lambda x, w: liger("rms_norm", "RMSNorm")(x, w, 1e-6, 1.0, "gemma", True),
        lambda x, w: rms(x) * (1 + w),
        _weighted,
        _GRADIENT,
    ),
    Op(
        "liger.fused_add_rms_norm",
        lambda x, r, w: liger("fused_add_rms_norm", "FusedAddRMSNorm")(x, r, w, 1e-6),
        lambda x, r, w: (rms(x + r) * w, x + r),
        lambda new: (*_two(new), new.vector()),
    ),
    Op(
        "liger.modulated_rms_norm",
        lambda x, w, scale, shift: liger("modulated_rms_norm", "ModulatedRMSNorm")(
            x, w, scale, shift, 1e-6
        ),
        lambda x, w, scale, shift: rms(x) * w * (1 + scale) + shift,
        lambda new: (*_weighted(new), *_two(new)),
        _GRADIENT,
    ),
    Op(
        "liger.layer_norm",
        lambda x, w, b: liger("layer_norm", "LayerNorm")(x, w, b, 1e-6),
        layer_norm,
        _affine,
    ),
    Op(
        "liger.group_norm",
        lambda x, w, b: liger("group_norm", "GroupNorm")(x, w, b, len(w), 2, 1e-6),
        lambda x, w, b: F.group_norm(x, 2, w, b, 1e-6),
        lambda new: (new(2, 4, new.width), new(4), new(4)),
    ),
    Op(
        "liger.poly_norm",
        lambda x, w, b: liger("poly_norm", "PolyNorm")(x, w, b, 1e-6),
        lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b,
        lambda new: (new.matrix(), new(3), new()),
        _GRADIENT,
    ),
    Op(
        "liger.swiglu",
        lambda a, b: liger("swiglu", "SiLUMul")(a, b),
        lambda a, b: F.silu(a) * b,
        _two,
        ("a", "b"),
    ),
    Op(
        "liger.geglu",
        lambda a, b: liger("geglu", "GELUMul")(a, b),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        _two,
        ("a", "b"),
    ),
    Op(
        "liger.relu_squared",
        lambda x: liger("relu_squared", "ReLUSquared")(x),
        lambda x: x.relu().square(),
        _one,
    ),
    Op("liger.softmax", lambda x: liger("softmax", "Softmax")(x), lambda x: x.softmax(-1), _one),
    Op("liger.sparsemax", lambda x: liger("sparsemax", "Sparsemax")(x, -1), sparsemax, _one),
    _cross_entropy("cross_entropy"),
    _cross_entropy("cross_entropy_unreduced", reduction="none"),
    _cross_entropy("cross_entropy_smoothed", label_smoothing=0.1, reduction="sum"),
    Op(
        "liger.fused_linear_cross_entropy",
        lambda x, w, labels: liger("fused_linear_cross_entropy", "FusedLinearCrossEntropy")(
            x, w, labels
        )[0],
        lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
        _projected,
    ),
    Op(
        "liger.kl_div",
        lambda x, target: liger("kl_div", "KLDivLoss")(x, target),
        lambda x, target: F.kl_div(x, target, reduction="batchmean"),
        lambda new: (new.distribution(log=True, grad=True), new.distribution(log=False)),
    ),
    Op(
        "liger.jsd",
        lambda x, target: liger("jsd", "JSD")(x, target),
        jensen_shannon,
        lambda new: (new.distribution(log=True, grad=True), new.distribution(log=True)),
    ),
    Op(
        "liger.tvd",
        lambda x, target: liger("tvd", "TVDLoss")(x, target),
        lambda x, target: (x - target).abs().sum() / (2 * len(x)),
        lambda new: (new.distribution(log=False, grad=True), new.distribution(log=False)),
    ),
    Op(
        "liger.rope",
        lambda q, k, cos, sin: liger("rope", "Rope")(q, k, cos, sin),
        lambda q, k, cos, sin: tuple(rotated(x, cos[:, None], sin[:, None]) for x in (q, k)),
        lambda new: (
            new(1, 4, new.rows + 4, new.head),
            new(1, 2, new.rows + 4, new.head),
            *new.angles(1, new.rows + 4, new.head // 2, repeat=2),
        ),
        ("q", "k", "grad_output"),
    ),
    Op(
        "liger.attn_res",
        lambda v, query, w: liger("attn_res", "AttnRes")(v, query, w, 1e-6),
        depth_attention,
        lambda new: (
            new(2, 1, new.rows, new.width),
            new.leaf(new.plain(new.width) / 8),
            new.vector(),
        ),
    ),
]


def _activation(name: str, reference: Callable[..., Any], arity: int = 1) -> Op:
    def unary(x: Any) -> Any:
        return fla("modules.activations", name)(x)

    def binary(x: Any, y: Any) -> Any:
        return fla("modules.activations", name)(x, y)

    return Op(f"fla.{name}", *((unary, reference, _one), (binary, reference, _two))[arity - 1])


def _attention(name: str, reference: Callable[..., Any], gated: bool = False, **options: Any) -> Op:
    def kernel(q: Any, k: Any, v: Any, g: Any = None) -> Any:
        result = fla("ops", name)(q, k, v, **options, **({"g": g} if gated else {}))
        return result[0] if isinstance(result, tuple) else result

    return Op(f"fla.{name}", kernel, reference, lambda new: new.qkv() + [new.decay()] * gated)


def _recurrent(name: str, gate: str, *, by_key: bool, delta: bool, backward: bool = True) -> Op:
    def kernel(q: Any, k: Any, v: Any, g: Any, state: Any, beta: Any = None) -> Any:
        options = {gate: g, **({"beta": beta} if delta else {})}
        op = fla(f"ops.{name.removeprefix('chunk_').removeprefix('fused_recurrent_')}", name)
        return op(q, k, v, initial_state=state, output_final_state=True, **options)

    def example(new: Inputs) -> Any:
        tensors = [*new.qkv(delta), new.decay(*[new.head] * by_key), new.state()]
        return [x.requires_grad_(backward) for x in tensors + [new.share()] * delta]

    return Op(f"fla.{name}", kernel, recurrence, example)


_FLA = [
    _activation("sigmoid", torch.sigmoid),
    _activation("logsigmoid", F.logsigmoid),
    _activation("swish", F.silu),
    _activation("swiglu", lambda x, y: F.silu(x) * y, 2),
    _activation("sigmoidglu", lambda x, y: x.sigmoid() * y, 2),
    Op(
        "fla.layer_norm",
        lambda x, w, b: fla("modules.norm.layernorm", "layer_norm")(x, w, b, eps=1e-6),
        layer_norm,
        _affine,
    ),
    Op(
        "fla.rms_norm_residual",
        lambda x, r, w: fla("modules.norm.layernorm", "rms_norm")(x, w, None, r, 1e-6, True),
        lambda x, r, w: (rms(x + r) * w, x + r),
        lambda new: (*_two(new), new.vector()),
    ),
    Op(
        "fla.rms_norm_gated",
        lambda x, g, w: fla("modules.norm.fused_norm_gate", "rms_norm_gated")(x, g, w, None),
        lambda x, g, w: rms(x) * w * F.silu(g),
        lambda new: (*_two(new), new.vector()),
    ),
    Op(
        "fla.l2norm",
        lambda x: fla("modules.norm.l2norm", "l2norm")(x),
        lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6),
        _one,
    ),
    Op(
        "fla.cross_entropy",
        lambda x, labels: fla("modules.fused_cross_entropy", "cross_entropy_loss")(x, labels)[0],
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        lambda new: (new.matrix(), new.labels()),
    ),
    Op(
        "fla.fused_linear_cross_entropy",
        lambda x, w, labels: fla(
            "modules.fused_linear_cross_entropy.ops", "fused_linear_cross_entropy_loss"
        )(x, labels, w),
        lambda x, w, labels: F.cross_entropy(x @ w.T, labels),
        _projected,
    ),
    Op(
        "fla.rotary",
        lambda x, cos, sin: fla("modules.rotary", "rotary_embedding")(x, cos, sin),
        lambda x, cos, sin: rotated(x, cos.tile(2)[:, None], sin.tile(2)[:, None]),
        lambda new: (new.leaf(new.heads(new.head)), *new.angles(new.tokens, new.head // 2)),
    ),
    Op(
        "fla.token_shift",
        lambda x: fla("modules.token_shift", "token_shift")(x),
        lambda x: F.pad(x, (0, 0, 1, -1)) - x,
        lambda new: [new(1, new.rows, new.width)],
    ),
    Op(
        "fla.causal_conv1d",
        _conv_kernel,
        causal_conv,
        lambda new: (
            new(1, new.tokens, new.width),
            new(new.width, 4),
            new.vector(),
            new(1, new.width, 4),
        ),
    ),
    _attention("parallel_attn", attention),
    _attention("parallel_forgetting_attn", attention, gated=True),
    _attention("chunk_linear_attn", linear_attention, normalize=False),
    _attention("chunk_retention", retention),
    _attention("chunk_simple_gla", linear_attention, gated=True),
    _attention("fused_recurrent_simple_gla", linear_attention, gated=True),
    Op(
        "fla.fused_recurrent_hgrn",
        lambda x, g: fla("ops.hgrn", "fused_recurrent_hgrn")(x, g)[0],
        hgrn,
        lambda new: (
            new(1, new.tokens, new.head),
            new.leaf(F.logsigmoid(new.plain(1, new.tokens, new.head))),
        ),
    ),
    _recurrent("chunk_gla", "g", by_key=True, delta=False),
    _recurrent("chunk_gated_delta_rule", "g", by_key=False, delta=True),
    _recurrent("fused_recurrent_kda", "g", by_key=True, delta=True, backward=False),
]
OPS = {op.name: op for op in (*_LIGER, *_FLA)}


@dataclass(frozen=True)
class ReleasedBug:
    """`wrong` and `fixed` are releases, as pip names them."""

    what: str
    op: str
    wrong: str
    fixed: str
    dtype: str = "float32"


_LAYER_NORM = "liger.layer_norm", "liger-kernel==0.5.3", "liger-kernel==0.5.8"
RELEASED = [
    ReleasedBug("padding in the variance", *_LAYER_NORM),
    ReleasedBug("a gradient rounded through bfloat16", *_LAYER_NORM, "float16"),
    ReleasedBug(
        "an uneven incoming gradient",
        "liger.cross_entropy_unreduced",
        "liger-kernel==0.5.8",
        "liger-kernel==0.5.9",
    ),
    ReleasedBug("a value width over 64", "fla.parallel_attn", "fla-core==0.5.0", "fla-core==0.5.1"),
    ReleasedBug(
        "the final state's gradient", "fla.causal_conv1d", "fla-core==0.5.2", "fla-core==0.6.0"
    ),
    ReleasedBug("a stray load", "fla.fused_recurrent_kda", "fla-core==0.5.2", "fla-core==0.6.0"),
]

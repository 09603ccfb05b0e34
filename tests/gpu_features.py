"""Small programs that make each of Inductor's GPU features happen, on a GPU or in the interpreter.

`FEATURES[name].run(device)` compiles and runs one, and `.eager(device)` gives the outputs to
expect. Its `marker` is in the generated wrappers only if the feature did happen. For the device
"cpu" the process must run with ACCCHECK_INTERPRET=1.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch._dynamo
import torch._inductor.config
import torch.nn.functional as F

from acccheck.base.patching import Patch, PatchSet


def call(fn, args):
    return fn(*args)


def forward_and_backward(fn, args):
    output = fn(*args)
    seed = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    return output.detach(), *torch.autograd.grad(output, args, seed)


def step_then_parameters(fn, args):
    fn(*args)
    return [p.detach() for p in args[0].param_groups[0]["params"]]


@dataclass(frozen=True)
class Feature:
    # device -> (a function that is not compiled yet, its arguments)
    build: Callable
    marker: str
    inductor: dict = field(default_factory=dict)
    dynamo: dict = field(default_factory=dict)
    # What opens Inductor's gates for CPU tensors; not applied on a GPU.
    cpu_patches: tuple = ()
    patches: tuple = ()
    # (function, arguments) -> outputs
    drive: Callable = call
    # False where compiled code draws other random numbers than eager.
    matches_eager: bool = True

    @contextlib.contextmanager
    def context(self):
        interpreting = torch._inductor.config.cpu_backend == "triton"
        patches = self.patches + (self.cpu_patches if interpreting else ())
        # Patches change the generated code but not the cache key.
        tag = torch.compiler.config.cache_key_tag + (self.marker if patches else "")
        with (
            torch._inductor.config.patch(self.inductor),
            torch._dynamo.config.patch(self.dynamo),
            torch.compiler.config.patch(cache_key_tag=tag),
            PatchSet(patches),
        ):
            yield

    def run(self, device):
        """Enters `context()` itself."""
        with self.context():
            torch.manual_seed(0)
            fn, args = self.build(device)
            return self.drive(torch.compile(fn, dynamic=False), args)

    def eager(self, device):
        with self.context():
            torch.manual_seed(0)
            return self.drive(*self.build(device))


def with_constants(function, replacements, optional=False):
    """Patches the literals in a function, such as the "cpu" that it compares a device with."""

    def replace(code):
        return code.replace(co_consts=tuple(replacements.get(c, c) for c in code.co_consts))

    return Patch(f"{function}.__code__", replace, optional)


def without_cpu_gate(function, optional=False):
    return with_constants(function, {"cpu": "none", ("mps", "cpu"): ("mps",)}, optional)


SCHEDULER = "torch._inductor.scheduler"
EVERY_NODE_ON_A_GPU = Patch(f"{SCHEDULER}:BaseSchedulerNode.is_gpu", lambda _: lambda node: True)
MIX_ORDER_ON_CPU = (
    EVERY_NODE_ON_A_GPU,
    *(
        with_constants(f"{SCHEDULER}:{gate}", {("cuda", "xpu"): ("cpu",)}, optional=True)
        for gate in ("_is_gpu_triton_backend", "MixOrderReduction.can_fuse.__func__")
    ),
)
PARTITION_WITHOUT_CUDA_GRAPHS = Patch(
    "torch._inductor.utils:_unstable_customized_partition_wrapper.wrapper",
    lambda _: lambda partition, metadata: partition,
)
COMBO_ON_CPU = tuple(
    without_cpu_gate(f"{SCHEDULER}:ForeachKernelSchedulerNode.{name}", optional=True)
    for name in (
        "_default_group_nodes_for_combo_kernels",
        "_filter_nodes_for_combo_kernel_grouping",
    )
)
FLEX_ON_CPU = (
    without_cpu_gate("torch.nn.attention.flex_attention:_apply_kernel_options"),
    Patch("torch.nn.attention.flex_attention:_validate_device", lambda _: lambda q, k, v: None),
    without_cpu_gate("torch._inductor.kernel.flex.flex_attention:flex_attention.__wrapped__"),
)
ONLINE_SOFTMAX_ON_CPU = with_constants(
    "torch._inductor.fx_passes.post_grad:prepare_softmax_extra_check", {("cuda", "xpu"): ("cpu",)}
)


def on_random(fn, *shapes, requires_grad=False):
    def build(device):
        return fn, [torch.randn(s).to(device).requires_grad_(requires_grad) for s in shapes]

    return build


def adam(device):
    parameters = [torch.randn(shape).to(device).requires_grad_() for shape in (5, (3, 7))]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape).to(device)
    optimizer = torch.optim.Adam(parameters, lr=0.1, foreach=True)
    return lambda optimizer: optimizer.step(), [optimizer]


def index_add(device):
    args = [torch.randn(5, 8), torch.randint(5, (30,)), torch.randn(30, 8)]
    return lambda x, index, y: x.index_add(0, index, y * 2), [x.to(device) for x in args]


def cond(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x * 3,)) - 1


def while_loop(x):
    count = torch.zeros((), dtype=torch.int64, device=x.device)
    loop = torch._higher_order_ops.while_loop
    return loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * 2), (count, x))[1] + 1


def fp8(x):
    quantized = (x * 16).to(torch.float8_e4m3fn)
    return quantized.view(torch.uint8), quantized.float() / 16


def unbacked(x):
    positive = x[x > 0]
    return (positive * 2).sum(), torch.ones((x < 0).sum().item(), device=x.device) + x[0]


def flex(requires_grad):
    def build(device):
        from torch.nn.attention.flex_attention import flex_attention

        def attend(q, k, v):
            return flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) / 64)

        # Fewer than 128 queries would get the decoding template.
        return on_random(attend, *[(1, 1, 128, 16)] * 3, requires_grad=requires_grad)(device)

    return build


def user_kernel(device):
    import triton
    import triton.language as tl

    @triton.jit
    def scaled_add(x, y, out, size, scale, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < size) + scale * tl.load(y + i, i < size), i < size)

    def fn(x):
        out = torch.empty_like(x)
        scaled_add[(2,)](x.sin(), x, out, x.numel(), 0.5, BLOCK=64)
        return out.cos()

    return on_random(fn, 100)(device)


@torch.library.custom_op("gpu_features::outside_the_graph", mutates_args=())
def outside_the_graph(x: torch.Tensor) -> torch.Tensor:
    return x + 1


outside_the_graph.register_fake(torch.empty_like)


FEATURES = {
    "split_reduction": Feature(
        on_random(lambda x: x.abs().sum(), 20000), marker="_fused_abs_sum_1"
    ),
    "welford": Feature(
        on_random(lambda x: F.layer_norm(x, (2048,)), (3, 2048)),
        marker="triton_helpers.welford_reduce(",
    ),
    "split_scan": Feature(
        on_random(lambda x: x.abs().cumsum(0), 9000), marker="@triton_heuristics.split_scan("
    ),
    "foreach": Feature(adam, marker="@triton_heuristics.foreach(", drive=step_then_parameters),
    "atomics": Feature(index_add, marker="tl.atomic_add("),
    "dropout": Feature(
        on_random(lambda x: F.dropout(x, 0.25), (6, 50), requires_grad=True),
        marker="inductor_seeds",
        drive=forward_and_backward,
        matches_eager=False,
    ),
    "sort": Feature(
        on_random(lambda x: tuple(x.sort(stable=True)), (3, 12)),
        marker="triton_helpers.sort_with_index(",
    ),
    "cond": Feature(on_random(cond, (4, 9)), marker="true_graph_0"),
    "while_loop": Feature(on_random(while_loop, (4, 9)), marker="while_loop_body_graph_0"),
    "fp8": Feature(on_random(fp8, (6, 50)), marker="tl.float8e4nv"),
    "unbacked": Feature(
        on_random(unbacked, 50),
        marker="u0 = ",
        dynamo={"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True},
    ),
    "matmul_template": Feature(
        on_random(lambda a, b: (a @ b).relu() + 1, (40, 24), (24, 36)),
        marker="triton_tem_fused_add_mm_relu",
        inductor={
            "max_autotune_gemm": True,
            "max_autotune_gemm_backends": "TRITON",
            "test_configs.max_mm_configs": 1,
            "benchmark_epilogue_fusion": False,
        },
    ),
    "online_softmax": Feature(
        on_random(lambda x: x.softmax(-1), (3, 2048)),
        marker="triton_helpers.online_softmax_reduce(",
        cpu_patches=(ONLINE_SOFTMAX_ON_CPU,),
    ),
    "mix_order_reduction": Feature(
        on_random(lambda x: (x.sum(1), x.sum(0)), (40, 24)),
        marker="MixOrderReductionGrid",
        inductor={
            "triton.mix_order_reduction": True,
            "triton.mix_order_reduction_non_strict_mode": True,
        },
        cpu_patches=MIX_ORDER_ON_CPU,
    ),
    "combo_kernel": Feature(
        on_random(lambda x, y, z: (x.sin(), y.exp(), z + 1), 30, 70, 1100),
        marker="combo_grid_meta",
        inductor={"combo_kernels": True, "benchmark_combo_kernel": False},
        cpu_patches=COMBO_ON_CPU,
    ),
    "cooperative_reduction": Feature(
        on_random(lambda x: x.abs().sum(1), (2, 3000)),
        marker="triton_helpers.x_grid_barrier(",
        inductor={"triton.force_cooperative_reductions": True},
    ),
    "flex_attention": Feature(flex(False), marker="def forward_inner", cpu_patches=FLEX_ON_CPU),
    "flex_attention_backward": Feature(
        flex(True), marker="def bwd_dkdv_inner", cpu_patches=FLEX_ON_CPU, drive=forward_and_backward
    ),
    "user_kernel": Feature(user_kernel, marker="@triton_heuristics.user_autotune("),
    "partition": Feature(
        on_random(lambda x: outside_the_graph(x.sin()).cos(), (4, 9)),
        marker="def partition_1(",
        inductor={
            "graph_partition": True,
            "custom_should_partition_ops": ["gpu_features::outside_the_graph"],
        },
        cpu_patches=(EVERY_NODE_ON_A_GPU,),
        patches=(PARTITION_WITHOUT_CUDA_GRAPHS,),
    ),
}

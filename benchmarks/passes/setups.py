"""What real jobs have in their graphs, added to any model of the zoo."""

import functools
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops.map import map as map_
from torch._inductor.lowering import lowerings, register_lowering
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten


@torch.library.custom_op("zoo::halve", mutates_args=())
def halve(x: Tensor) -> Tensor:
    return x * 0.5


@torch.library.custom_op("zoo::lowered_halve", mutates_args=())
def lowered_halve(x: Tensor) -> Tensor:
    return x * 0.5


@torch.library.custom_op("zoo::write_gate", mutates_args=("out",))
def write_gate(x: Tensor, out: Tensor) -> None:
    out.copy_(x.sigmoid() + 0.5)


for op in (halve, lowered_halve):
    op.register_fake(lambda x: x * 0.5)
    op.register_autograd(lambda _, gradient, op=op: op(gradient))
register_lowering(torch.ops.zoo.lowered_halve)(lambda x: lowerings[aten.mul](x, 0.5))


class Weight(nn.Parameter):
    pass


class Rate:
    beta = 0.1


def gated(y):
    gate = torch.empty_like(y)
    write_gate(y.detach(), gate)
    return y * gate


def nested(y):
    def inner(z):
        return checkpoint(torch.tanh, z, use_reentrant=False) + z

    return checkpoint(inner, y, use_reentrant=False)


def mapped(layers):
    torch._dynamo.config.capture_scalar_outputs = True  # Inductor lowers `map` to a loop
    after_each_layer(lambda y: map_(lambda row: row.tanh(), y))(layers)


@functools.cache
def mesh():
    """A group of one rank, which needs no network and still has real collectives."""
    store = dist.FileStore(tempfile.mkdtemp() + "/store", 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    return init_device_mesh("cpu", (1,))


def after_each_layer(function):
    def apply(layers):
        for layer in layers:
            layer.register_forward_hook(lambda _, __, y: function(y))

    return apply


def collective(layers):
    group = mesh().get_group()
    after_each_layer(lambda y: y + collectives.all_reduce(y.detach() * 0.25, "sum", group))(layers)


def parameter_subclass(layers):
    for layer in layers:
        layer.weight = Weight(layer.weight.data)


def dtensor(layers):
    for layer in layers:
        if isinstance(layer, nn.Linear):
            parallelize_module(layer, mesh(), ColwiseParallel())


def torchao(layers):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    for layer in layers:
        quantize_(layer, Int8WeightOnlyConfig())


def checkpointing(layers):
    for layer in layers:

        def forward(x, own=layer.forward):
            return checkpoint(
                lambda x: F.dropout(own(x.tanh()), 0.1).tanh(), x, use_reentrant=False
            )

        layer.forward = forward


def symbolic_float(layers):
    rate = Rate()
    rate.beta = 0.15
    after_each_layer(lambda y: y * (1 - rate.beta))(layers)


SETUPS = {
    "plain": lambda layers: None,
    "dropout": after_each_layer(lambda y: F.dropout(y, 0.1) + 0.01 * torch.randn_like(y)),
    "custom_op": after_each_layer(lambda y: halve(y) * 2),
    "mutating_op": after_each_layer(gated),
    "lowered_op": after_each_layer(lambda y: lowered_halve(y) * 2),
    "collective": collective,
    "parameter_subclass": parameter_subclass,
    "dtensor": dtensor,
    "torchao": torchao,
    "checkpointing": checkpointing,
    "nested": after_each_layer(nested),
    "map": mapped,
    "symbolic_float": symbolic_float,
}


def apply(name, model):
    """Changes two of the model's layers with weights. `all` gives each set-up its own."""
    kinds = ("Linear", "Conv1D", "Conv2d")
    layers = [module for module in model.modules() if type(module).__name__ in kinds][1:-1]
    if name != "all":
        SETUPS[name](layers[len(layers) // 3 :: max(1, len(layers) // 3)][:2])
        return
    for at, setup in enumerate(list(SETUPS.values())[1:]):
        setup([layers[at % len(layers)]])

"""Draws samples from PyTorch's test databases, and turns each into something to call."""

import dataclasses
import functools
import gc
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

FLOATS = ("float32", "bfloat16", "float16")
INTEGERS = ("int64", "int32", "int8", "uint8", "bool")
# The first step creates the optimizer's state, and the second one reads it.
_OPTIMIZER_STEPS = 2


class Sample(NamedTuple):
    """Names a sample, so that any process can build the same one."""

    database: str  # op, module or optim
    name: str
    dtype: str
    seed: int

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Sample":
        database, name, dtype, seed = text.split(":")
        return cls(database, name, dtype, int(seed))


@dataclasses.dataclass
class Case:
    """A sample as a call. `state` holds the tensors that it reads besides its arguments."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict
    state: list[torch.Tensor] = dataclasses.field(default_factory=list)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs, self.state))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@functools.cache
def databases() -> dict[str, dict[str, Any]]:
    from torch.testing._internal import common_methods_invocations as ops
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    # Random ops are wrapped in a call of manual_seed, which Dynamo cannot trace. Inductor's own
    # tests take the wrapper off in the same way.
    ops.wrapper_set_seed = _call
    gc.freeze()  # Every collection would otherwise walk the databases.
    return {
        "op": {op.full_name: op for op in ops.op_db},
        "module": {module.name: module for module in module_db},
        "optim": {optimizer.name: optimizer for optimizer in optim_db},
    }


def _call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def stream(seed: str) -> Iterator[Sample]:
    """Goes through every entry of the databases again and again, each time in its next dtype."""
    rng = random.Random(seed)
    entries = [
        (database, name, itertools.cycle(dtypes))
        for database, infos in databases().items()
        for name, info in infos.items()
        if (dtypes := _dtypes(database, info, rng))
    ]
    while True:
        rng.shuffle(entries)
        for database, name, dtypes in entries:
            yield Sample(database, name, next(dtypes), rng.randrange(1_000_000))


def _dtypes(database: str, info: Any, rng: random.Random) -> list[str]:
    """The float types that the entry supports and one of its integer types, in random order."""
    chosen = list(FLOATS)
    if database == "op":
        supported = {str(dtype).removeprefix("torch.") for dtype in info.supported_dtypes("cpu")}
        integers = [name for name in INTEGERS if name in supported]
        chosen = [name for name in FLOATS if name in supported]
        chosen += rng.sample(integers, min(1, len(integers)))
    return rng.sample(chosen, len(chosen))


def build(sample: Sample, *, wide: bool = False) -> Case:
    """With `wide`, the same values are held in float64."""
    rng = random.Random(sample.seed)
    random.seed(sample.seed)
    torch.manual_seed(sample.seed)
    builder = {"op": _op, "module": _module, "optim": _optimizer}[sample.database]
    info = databases()[sample.database][sample.name]
    case = builder(info, getattr(torch, sample.dtype), rng, wide)
    if wide:
        case.args, case.kwargs = tree_map_only(torch.Tensor, _widened, (case.args, case.kwargs))
    return case


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def _op(info: Any, dtype: torch.dtype, rng: random.Random, wide: bool) -> Case:
    grad = dtype.is_floating_point and dtype in info.supported_backward_dtypes("cpu")
    inputs = rng.choice(list(info.sample_inputs("cpu", dtype, grad, set_seed=False)))
    return Case(info.op, (inputs.input, *inputs.args), inputs.kwargs)


def _module(info: Any, dtype: torch.dtype, rng: random.Random, wide: bool) -> Case:
    training = rng.random() < 0.75
    choices = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=training
    )
    inputs = rng.choice([choice for choice in choices if choice.forward_input is not None])
    made, called = inputs.constructor_input, inputs.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
    if info.is_lazy:
        module(*called.args, **called.kwargs)
    if wide:
        module.double()
    return Case(module, called.args, called.kwargs, [*module.parameters(), *module.buffers()])


def _optimizer(info: Any, dtype: torch.dtype, rng: random.Random, wide: bool) -> Case:
    options = dict(rng.choice(info.optim_inputs_func(device="cpu", dtype=dtype)).kwargs)
    if "foreach" in info.supported_impls:
        options["foreach"] = rng.random() < 0.5
    held_in = torch.float64 if wide else dtype
    parameters = []
    for shape in ((5, 7), (3, 18)):
        parameter = torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(held_in))
        gradient = torch.randn(shape, dtype=dtype).to(held_in)
        parameter.grad = gradient.to_sparse() if info.only_supports_sparse_grads else gradient
        parameters.append(parameter)
    optimizer = info.optim_cls(parameters, **options)
    closure = (lambda: 1.0,) if info.step_requires_closure else ()

    def step() -> None:
        optimizer.step(*closure)

    return Case(step, (), {}, parameters)


def results(
    samples: list[Sample], wrap: Callable[[Any], Any] = lambda f: f, *, wide: bool = False
) -> dict[str, torch.Tensor]:
    """Calls the samples as one function, wrapped by `wrap`, and then its backward."""
    cases = [build(sample, wide=wide) for sample in samples]
    return call(cases, samples[0], wrap)


def call(cases: list[Case], first: Sample, wrap: Callable[[Any], Any]) -> dict[str, torch.Tensor]:
    """The outputs, the inputs after the call, and the gradients, by label."""
    function = wrap(_together)
    calls = [(case.function, case.args, case.kwargs) for case in cases]
    for _ in range(_OPTIMIZER_STEPS if first.database == "optim" else 1):
        outputs = tensors_in(function(calls))
    inputs = [tensor for case in cases for tensor in case.tensors]
    found = {f"output {at}": output for at, output in enumerate(outputs)}
    found |= {f"input {at}": tensor for at, tensor in enumerate(inputs)}
    ends = [output for output in outputs if output.requires_grad]
    roots = {at: tensor for at, tensor in enumerate(inputs) if tensor.requires_grad}
    if ends and roots:
        generator = torch.Generator().manual_seed(first.seed)
        # Eighths are exact in every float type, so a run in float64 gets the same tangents.
        tangents = [(torch.randint(-16, 17, e.shape, generator=generator) / 8).to(e) for e in ends]
        gradients = torch.autograd.grad(ends, list(roots.values()), tangents, allow_unused=True)
        found |= {
            f"gradient {at}": gradient
            for at, gradient in zip(roots, gradients, strict=True)
            if gradient is not None
        }
    return found


def _together(calls: list[tuple]) -> list[Any]:
    return [function(*args, **kwargs) for function, args, kwargs in calls]

"""A training step's wrappers and kernels, with the inputs that each of them got."""

import dataclasses
import functools
from unittest import mock

import torch

import acccheck
from acccheck.base.copies import copy_values, raw_bytes, storage_key
from acccheck.base.patching import Patch, PatchSet
from acccheck.plan.definitions import definitions
from acccheck.replay import launcher

from . import mutations

# The last step is recorded: by then the optimizer's moments are not zero.
STEPS = 2
# What new buffers hold when bits are compared, so that a dropped store does not depend on luck.
JUNK = 0x5A


@dataclasses.dataclass(eq=False)
class Wrapper:
    phase: str
    graph: object
    inputs: list
    names: dict  # the globals of its module

    def run(self):
        torch.manual_seed(0)
        inputs = copy_values(self.inputs, margin=None)
        with torch.no_grad():
            return [*self.graph(list(inputs)), *inputs]

    def run_on_junk(self, stands):
        """Unchecked, with other kernels in place. Gives the results, and the inputs as left."""
        junk = {k: _junk(v) for k, v in self.names.items() if k.startswith("empty_strided_c")}
        with mock.patch.dict(self.names, junk | stands):
            return [value.flatten().cpu() for value in self.run() if torch.is_tensor(value)]


def _junk(allocate):
    def allocated(*args):
        tensor = allocate(*args)
        raw_bytes(tensor, 0, tensor.untyped_storage().nbytes()).fill_(JUNK)
        return tensor

    return allocated


class Stand:
    """Takes a kernel's place in a wrapper's globals."""

    def __init__(self, original, launch):
        self._original, self.run = original, launch

    def __call__(self, *args):
        return self.run(*args)

    def __getattr__(self, name):
        return getattr(self._original, name)


@dataclasses.dataclass(eq=False)
class Kernel:
    wrapper: Wrapper
    name: str
    definition: object
    launches: list = dataclasses.field(default_factory=list)

    @functools.cached_property
    def edits(self):
        found = mutations.edits(self.definition.source, self.definition.backend)
        return {kind: [edit for edit in found if edit.kind == kind] for kind in mutations.KINDS}

    @functools.cached_property
    def right(self):
        """Built as a mutant is, so that the edit is the only difference."""
        return self.memory_after(self.build(self.definition.source))

    @property
    def largest(self):
        """The number of elements in its largest argument."""
        return max(a.numel() for args in self.launches for a in args if torch.is_tensor(a))

    def build(self, source):
        if self.definition.backend == "cpp":
            return launcher.cpp_kernel(self.definition.argtypes, source)
        config = launcher.launch_config(self.wrapper.names[self.name])
        return launcher.triton_kernel(self.definition.function, source, config).run

    def memory_after(self, launch):
        """All of every argument's storage, after each recorded launch."""
        memory = []
        for recorded in self.launches:
            args = copy_values(recorded, margin=None)
            launch(*args)
            tensors = {storage_key(a): a for a in args if torch.is_tensor(a) and a.numel()}
            memory += [whole_storage(tensor).cpu() for tensor in tensors.values()]
        return memory

    def recorder(self):
        original = self.wrapper.names[self.name]

        def launch(*args, **kwargs):
            self.launches.append(copy_values(args, margin=None))
            return getattr(original, "run", original)(*args, **kwargs)

        return Stand(original, launch)


def whole_storage(tensor):
    size = tensor.untyped_storage().nbytes()
    memory = raw_bytes(tensor, 0, size - size % tensor.element_size())
    return memory if tensor.dtype == torch.bool else memory.view(tensor.dtype)


def record_wrappers(model, dtype, device, large=False):
    from benchmarks.models import workload

    def attach(original):
        def attached(names, literal):
            enter = original(names, literal)

            def entered(*args):
                wrappers[-1].names = names
                return enter(*args)

            return entered

        return attached

    def call(original):
        def called(graph, inputs):
            phase = "backward" if graph.fx_kwargs.get("is_backward") else "forward"
            if phase == "forward" and any(w.phase == "backward" for w in wrappers):
                phase = "optimizer"
            wrappers.append(Wrapper(phase, graph, copy_values(inputs, margin=None), {}))
            return original(graph, inputs)

        return called

    wrappers = []
    patches = [
        Patch("acccheck.runtime:attach", attach),
        Patch("torch._inductor.output_code:CompiledFxGraph.__call__", call),
    ]
    with acccheck.checking(stages=False, kernels="!*"), PatchSet(patches):
        step = workload(model, "training", getattr(torch, dtype), device, large, lifelike=True)
        for _ in range(STEPS):
            wrappers.clear()
            step()
    for wrapper in wrappers:
        if not wrapper.names and _definitions(wrapper):
            raise RuntimeError(f"a {wrapper.phase} wrapper with kernels has no plan")
    # Copies, as `entered` stays in the wrappers.
    return [dataclasses.replace(wrapper) for wrapper in wrappers if wrapper.names]


def _definitions(wrapper):
    return definitions(wrapper.graph.source_code)


def record_kernels(wrapper):
    found = [Kernel(wrapper, name, text) for name, text in _definitions(wrapper).items()]
    stands = {kernel.name: kernel.recorder() for kernel in found}
    wrapper.run_on_junk(stands)
    return [kernel for kernel in found if kernel.launches]

"""Runs each compiled graph twice: as Inductor's kernels, and with the eager replacements."""

import dataclasses

import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner

from acccheck.reference import eager, rng


@dataclasses.dataclass
class Run:
    actual: list
    expected: list
    targets: set


class Replaced(torch.fx.Interpreter):
    def __init__(self, module, generator=None):
        super().__init__(module)
        self.generator = generator

    def get_attr(self, target, args, kwargs):
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, torch.fx.GraphModule):
            return lambda *operands: Replaced(value).run(*operands)
        return value

    def call_function(self, target, args, kwargs):
        name = eager.REPLACEMENTS.get(str(target))
        if name in eager.NEEDS_GENERATOR:
            kwargs = {**kwargs, "generator": self.generator}
        return (getattr(eager, name) if name else target)(*args, **kwargs)


def compile_both(function, backend):
    """The compiled function, and a list that gains a Run for each graph that it executes."""
    runs = []

    def inner_compile(graph, *args, **kwargs):
        compiled = compile_fx_inner(graph, *args, **kwargs)
        kernels, generator = (
            compiled.current_callable,
            rng.generator_for(backend, compiled.source_code),
        )

        def both(inputs):
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            with torch.no_grad():
                expected = Replaced(graph, generator).run(*copies)
            actual = kernels(inputs)
            kept = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in actual]
            runs.append(Run(kept, list(expected), {str(n.target) for n in graph.graph.nodes}))
            return actual

        compiled.current_callable = both
        return compiled

    def compiler(graph, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            patches = {"fx_graph_cache": False}
            return compile_fx(graph, inputs, inner_compile, config_patches=patches)

    return torch.compile(function, backend=compiler, fullgraph=True, dynamic=False), runs

"""The training loop of one combination. It is the same program with checking on and off."""

import contextlib
import functools
import gc
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.combinations.model import ROWS, WIDTH, Block, Stack, effects
from benchmarks.combinations.watching import Watch, comparisons

# The steps that a program runs before it captures one.
_WARM_UP = 2


class Job:
    """Trains for a few steps, and tells a `Watch` what happens.

    `compile(function, part, **options)` stands for `torch.compile`, where `part` is "model",
    "autograd" or "optimizer".
    """

    def __init__(self, combination, compile):
        self.chosen = chosen = SimpleNamespace(**combination)
        self.watch = Watch()
        self.device = "cuda" if chosen.device == "cuda" else "cpu"
        name, _, self.autocasts = chosen.precision.partition(" ")
        self.dtype = getattr(torch, name)
        torch.manual_seed(0)
        for effect in ("custom op", "collective", "gradient hook"):
            effects[effect] = torch.zeros((), dtype=torch.long, device=self.device)

        self.model = Stack(*(Block(chosen) for _ in range(1 if chosen.compiled == "model" else 2)))
        self.model.gain = nn.Parameter(torch.ones(WIDTH))
        self.model.to(self.device, torch.float32 if self.autocasts else self.dtype)
        self.batches = [torch.empty_like(self.model.gain.expand(ROWS, -1)) for _ in range(2)]
        options = {
            "triton.cudagraphs": chosen.mode == "reduce-overhead",
            "cpp_wrapper": chosen.mode == "cpp_wrapper",
        }
        parts = self.model if chosen.compiled == "each block" else [self.model]
        self.parts = [(part, compile(part, "model", **options)) for part in parts]

        self.autograd = contextlib.nullcontext
        if chosen.autograd == "compiled":
            compiler = functools.partial(compile, part="autograd")
            self.autograd = lambda: torch._dynamo.compiled_autograd._enable(compiler)
        # Adam's usual epsilon is zero in float16.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-3)
        if chosen.optimizer == "compiled":
            self.optimizer.step = compile(self.optimizer.step, "optimizer")
        # The scale goes back and forth across the one at which float16 overflows.
        self.scaler = torch.amp.GradScaler(
            self.device, 2.0**22, 2.0**8, 2.0**-8, 2, enabled=chosen.scaler == "overflows"
        )
        self.model.gain.register_hook(_count_hook)
        self.captured, self.outputs = None, []

    def run(self):
        gc.disable()
        # Enough for some calls of each graph to be compared, and for others not to be.
        steps = 5 if self.chosen.batches == "one" and len(self.parts) == 1 else 4
        steps *= 4 if self.chosen.length == "long" else 1
        # A backward that keeps its graph cannot reuse the memory of what the forward saved.
        settings = {"donated_buffer": self.chosen.backward == "once"}
        # Torch gives wrong gradients if a checkpoint repeats a graph with generators of its own.
        if self.chosen.outer_checkpoint != "no" and self.chosen.mode != "capture":
            settings["graphsafe_rng_functionalization"] = False
        with torch._functorch.config.patch(settings):
            for step in range(steps):
                self._step(step)
                self.watch.look(f"after step {step}")
        self.watch.counts.update({name: int(count) for name, count in effects.items()})
        return self.watch.data()

    def _step(self, step):
        torch.compiler.cudagraph_mark_step_begin()
        for batch in self.batches:
            batch.detach().normal_()
        if self.chosen.mode != "capture" or step < _WARM_UP:
            results = self._passes(step)
        else:
            results = self._replay(step)
        for name, result in results.items():
            self.watch.record_result(f"step {step}, {name}", result)
        for name, parameter in self.model.named_parameters():
            self.watch.record_result(f"step {step}, gradient of {name}", parameter.grad)
            self.watch.track(f"gradient of {name}", parameter.grad)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.watch.counts["overflows"] += self.scaler.get_scale() < scale
        if not self.captured:
            self.optimizer.zero_grad()
        self._record_state(step)

    def _record_state(self, step):
        for name, tensor in self.model.state_dict().items():
            self.watch.record(f"step {step}, {name}", tensor)
        self.watch.record(f"step {step}, RNG state", torch.get_rng_state())
        if self.device == "cuda":
            self.watch.record(f"step {step}, RNG state of cuda", torch.cuda.get_rng_state())

    def _replay(self, step):
        if not self.captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.captured = graph, self._passes(step)
        graph, results = self.captured
        graph.replay()
        return results

    def _passes(self, step):
        """The forward and backward passes of one step. Gives its outputs and losses."""
        batches, results, waiting = self.chosen.batches, {}, []
        before = comparisons()
        for at, batch in enumerate(self.batches[: 1 if batches == "one" else 2]):
            waiting.append(self._forward(batch, results, f"batch {at}"))
            if step:
                self.watch.look_after_forward(
                    f"step {step}, after forward {at}", comparisons() > before
                )
            if at == 0 and batches == "summed":
                continue
            if at == 0 or batches != "one dropped":
                self._backward(*map(sum, zip(*waiting, strict=True)))
            waiting.clear()
            self.outputs.clear()
            before = comparisons()
        return results

    def _forward(self, batch, results, name):
        autocast = torch.autocast(
            self.device,
            self.dtype,
            enabled=bool(self.autocasts),
            cache_enabled=self.chosen.mode != "capture",
        )
        with autocast, self._offloading():
            x = self.watch.track("input", batch.detach() * self.model.gain)
            if self.chosen.outer_checkpoint == "no":
                x, scores = self._compiled_parts(x)
            else:
                reentrant = self.chosen.outer_checkpoint == "reentrant"
                x, scores = checkpoint(self._compiled_parts, x, use_reentrant=reentrant)
        # Torch's CUDA graph trees overwrite an output that only autograd holds, unless the graph's
        # saved tensors are alive beside it. A second backward would then read wrong values.
        offloads_from_tree = self.chosen.mode == "reduce-overhead" and self.chosen.offload != "none"
        if offloads_from_tree and self.chosen.backward != "once":
            self.outputs.append(x)
        losses = x.float().square().mean(), scores.float().logsumexp(-1).mean()
        named = {"output": x, "scores": scores, "loss": losses[0], "second loss": losses[1]}
        results.update({f"{name}, {key}": value.detach().clone() for key, value in named.items()})
        return losses

    def _compiled_parts(self, x):
        x = self.watch.track("activation", x + x)  # which a checkpoint round this does not keep
        for part, compiled in self.parts:
            part.rewind()
            x, scores = compiled(x)
            self.watch.track("output", x)
            self.watch.track("scores", scores)
            # Reading them would run the hooks of checkpointing or offloading.
            if (self.chosen.outer_checkpoint, self.chosen.offload) == ("no", "none"):
                for saved in getattr(x.grad_fn, "saved_tensors", ()):
                    self.watch.track_saved(saved)
        return x, scores

    def _backward(self, loss, second_loss):
        losses = {"once": [loss], "two losses": [loss, second_loss], "twice": [loss, loss]}
        for loss in (own := losses[self.chosen.backward]):
            scaled = self.scaler.scale(loss)
            with self.autograd():
                scaled.backward(retain_graph=len(own) > 1)

    def _offloading(self):
        if self.chosen.offload == "none":
            return contextlib.nullcontext()
        if self.chosen.offload == "save_on_cpu":
            return torch.autograd.graph.save_on_cpu()

        def pack(tensor):
            self.watch.counts["tensors offloaded"] += 1
            copy = self.watch.track("offloaded tensor", tensor).detach().to("cpu", copy=True)
            return tensor.device, self.watch.track("offloaded copy", copy)

        def unpack(packed):
            self.watch.counts["tensors fetched"] += 1
            return self.watch.track("fetched tensor", packed[1].to(packed[0], copy=True))

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _count_hook(gradient):
    effects["gradient hook"].add_(1)

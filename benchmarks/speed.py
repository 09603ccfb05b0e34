"""What checking adds to a call, beside the replay alone and a plain clone-and-isclose checker.

    python -m benchmarks.speed [WORKLOAD ...] [--device cuda] [--seconds 20]

One process compiles the model once for each variant, and the variants take turns in short rounds.
A ratio is of total times; the range after it is the quartiles of the rounds' own ratios. On a CPU
time is that of the whole process, since whole-graph checks run on a thread of their own. On a GPU
it is wall time with the device waited for.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import random
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch._inductor.codecache
import transformers as hf

from acccheck import api, autoload, runtime
from acccheck.session import activation
from acccheck.session.state import Session

BATCHES = 16
LONGEST = 2048  # tokens in the cache, after which decoding starts again
WARM_UP_CALLS = 12  # past the first calls, which compile references and keep checksums
ROUND_SECONDS = 0.02  # of the unchecked model: long enough to refill the caches


def inference(model, shape, device):
    model.to(device).eval()
    batches = torch.randint(model.config.vocab_size, (BATCHES, *shape), device=device).unbind()

    def stepper(compile):
        compiled, ids = compile(model), itertools.cycle(batches)
        return torch.no_grad()(lambda: compiled(input_ids=next(ids), use_cache=False))

    return stepper


def gpt2(device, layers=2):
    config = hf.GPT2Config(
        vocab_size=1000, n_embd=128, n_layer=layers, n_head=4, bos_token_id=1, eos_token_id=2
    )
    return inference(hf.GPT2LMHeadModel(config), (2, 16), device)


def distilgpt2(device):
    try:
        model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    except OSError:
        print("distilgpt2 cannot be downloaded: its architecture runs with random weights")
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))
    return inference(model, (2, 128), device)


def llama(device, shape=(2, 32), heads=4, key_heads=2, **sizes):
    """Forward, backward and SGD in bfloat16, on other tokens and weights at each step."""
    small = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 344}
    sizes = {**small, "num_hidden_layers": 2, **sizes}
    config = hf.LlamaConfig(num_attention_heads=heads, num_key_value_heads=key_heads, **sizes)
    return training(hf.LlamaForCausalLM(config), shape, device)


def bert(device):
    """As `llama`, with dropout."""
    sizes = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 512}
    config = hf.BertConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    return training(hf.BertForMaskedLM(config), (2, 32), device)


def training(model, shape, device):
    model.to(device, torch.bfloat16).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
    batches = torch.randint(model.config.vocab_size, (BATCHES, *shape), device=device).unbind()

    def stepper(compile):
        compiled, batch = compile(model), itertools.cycle(batches)

        def step():
            ids = next(batch)
            compiled(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return stepper


def decode(device):
    """One token at a time in bfloat16, with a cache that is longer at every call."""
    config = hf.LlamaConfig(
        vocab_size=1000, hidden_size=256, intermediate_size=688, num_hidden_layers=2
    )
    config.num_attention_heads = config.num_key_value_heads = 4
    config.head_dim = 64
    model = hf.LlamaForCausalLM(config).to(device, torch.bfloat16).eval()
    tokens = torch.randint(config.vocab_size, (LONGEST, 1, 1), device=device).unbind()

    def stepper(compile):
        compiled, cache = compile(model), None

        @torch.no_grad()
        def step():
            nonlocal cache
            if cache is None or cache.get_seq_length() >= LONGEST:
                cache = model(torch.cat(tokens[:8], 1)).past_key_values
            compiled(input_ids=tokens[cache.get_seq_length()], past_key_values=cache)

        return step

    return stepper


def llama_1b(device):
    """A training step at a real size, for a GPU."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    return llama(device, (2, 2048), 32, 8, vocab_size=128256, **sizes)


WORKLOADS = {build.__name__: build for build in (gpt2, llama, distilgpt2, decode, bert, llama_1b)}


class ReplayAlone:
    """Runs each slice eagerly, and copies and compares nothing."""

    def __init__(self, schedule):
        self.sites, self.values = schedule.sites, collections.defaultdict(dict)

    def before(self, index, *arguments):
        for check, variable in self.sites[index].before:
            if not check.skip_reason:
                self.values[check][variable.name] = self.take(index, arguments, variable.position)

    def after(self, index, *results):
        for check, variable in self.sites[index].after:
            self.values[check][variable.name] = results[variable.position]
        if (check := self.sites[index].ending) and not check.skip_reason:
            arguments = check.complete(self.values.pop(check))
            expected = check.judge.reference(*check.inputs(**arguments))
            self.compare(check, arguments, results, expected)

    def take(self, index, arguments, position):
        return arguments[position]

    def compare(self, check, arguments, results, expected):
        pass


class CloneAndIsclose(ReplayAlone):
    """Clones what a launch writes, and compares at fixed tolerances."""

    def take(self, index, arguments, position):
        written = position in self.sites[index].written
        return arguments[position].clone() if written else arguments[position]

    def compare(self, check, arguments, results, expected):
        actual = check.outputs(**arguments | dict(zip(check.results, results, strict=True)))
        for got, wanted in zip(actual, expected, strict=True):
            torch.isclose(got, wanted, 1e-3, 1e-5, equal_nan=True).all().item()


class Variant:
    """A compiled copy of the model, with a session of its own that is in force while it runs."""

    def __init__(self, stepper, settings, hooks=None, is_eager=False):
        self.session = None if settings is None else Session(api.block_settings(**settings))
        self.hooks, self.rounds = hooks, []
        # Its own backend and wrapper module keep it from sharing another variant's graphs.
        torch._inductor.codecache.PyCodeCache.cache_clear()
        compile = functools.partial(torch.compile, backend=lambda *a: torch._inductor.compile(*a))
        self.step = stepper((lambda model: model) if is_eager else compile)

    @contextlib.contextmanager
    def in_force(self):
        with contextlib.ExitStack() as stack:
            blocks = [self.session] if self.session else []
            stack.enter_context(mock.patch.object(activation._process, "blocks", blocks))
            if self.hooks:
                begin = lambda sampler, _: self.hooks(sampler.schedule)  # noqa: E731
                stack.enter_context(mock.patch.object(runtime, "_begin", begin))
            yield

    def time(self, calls, device):
        clock = time.process_time if device == "cpu" else time.perf_counter
        wait = getattr(torch, device).synchronize
        with self.in_force():
            wait()
            start = clock()
            for _ in range(calls):
                self.step()
            wait()
            return (clock() - start) / calls

    def coverage(self):
        if self.session is None or self.hooks:
            return ""
        report = self.session.report
        kernels = [k for k in report.kernels if k.backend != "extern"]
        checked = [kernel.checked for kernel in kernels]
        return (
            f"{sum(checked)} of {sum(k.launches for k in kernels)} launches checked, each of "
            f"{len(kernels)} kernels {min(checked)} times or more; "
            f"{sum(graph.checked for graph in report.graphs)} whole-graph checks; "
            f"{len(report.failures)} failures"
        )


VARIANTS = {
    "unchecked": (None,),
    "replay": ({"stages": False}, ReplayAlone),
    "isclose": ({"stages": False}, CloneAndIsclose),
    "checked": ({},),
    "budget": ({"budget": "2%"},),
    # These three give the cost of one whole-graph comparison.
    "eager": (None, None, True),
    "kernels": ({"stages": False},),
    "every": ({"stages": "all"},),
}


def warmed_up(stepper, names, device):
    variants = {}
    for name in names:
        variants[name] = variant = Variant(stepper, *VARIANTS[name])
        variant.time(1, device)
        few = variant.time(2, device) > 0.5 and variant.time(1, device) > 0.5
        variant.time(1 if few else WARM_UP_CALLS, device)
    return variants


def take_turns(variants, seconds, device):
    calls = max(1, round(ROUND_SECONDS / variants["unchecked"].time(1, device)))
    order, spent = list(variants.values()), 0.0
    while spent < seconds or len(order[0].rounds) < 3:
        for variant in order:
            variant.rounds.append(variant.time(calls, device))
            spent += variant.rounds[-1] * calls
        random.shuffle(order)  # a variant finds the caches as the one before it left them


def show(workload, variants):
    plain = variants["unchecked"].rounds
    print(f"{workload}: {statistics.mean(plain) * 1e3:.2f} ms unchecked, {len(plain)} rounds")
    for name, variant in list(variants.items())[1:]:
        ratios = [own / base for own, base in zip(variant.rounds, plain, strict=True)]
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        ratio = sum(variant.rounds) / sum(plain)
        print(f"  {name:8} {ratio:6.3f}x ({low:.3f} to {high:.3f})  {variant.coverage()}")
    if variants.keys() >= {"eager", "kernels", "every"}:
        eager, kernels, every = (sum(variants[k].rounds) for k in ("eager", "kernels", "every"))
        print(f"  a comparison of the graph takes {(every - kernels) / eager:.1f} eager calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="of timed calls for each model")
    others = list(VARIANTS)[1:]
    parser.add_argument("--variants", nargs="+", choices=others, default=others)
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    autoload.install_now()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", ACCCHECK_DIR=folder),
    ):
        for workload in args.workloads or list(WORKLOADS)[:-2]:
            torch.compiler.reset()
            torch.manual_seed(0)
            stepper = WORKLOADS[workload](args.device)
            variants = warmed_up(stepper, ["unchecked", *args.variants], args.device)
            take_turns(variants, args.seconds, args.device)
            show(workload, variants)


if __name__ == "__main__":
    main()

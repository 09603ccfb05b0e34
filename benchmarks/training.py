"""The main job on CUDA: a bfloat16 Llama with dropout, checkpointing and a compiled AdamW.

    python -m tools.simcuda -m benchmarks.training [--mode MODE] [--trial TRIAL] [--transformers]

On a GPU, leave out the simulator. Each trial runs by default and under `reduce-overhead`:

| trial | must |
|---|---|
| right | train for ten steps, end `verified`, and give the losses and weights of an unchecked run |
| kernel | name the one kernel whose store is 3% too large, and its dump must replay |
| pass | name the post-grad pass that makes a norm 3% too large, and blame no kernel |
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time

import torch
from torch._inductor import config

import acccheck
from benchmarks.llama import Llama
from tests.harness import edited_wrappers

VOCABULARY, WIDTH, LENGTH, DROPOUT, STEPS = 256, 64, 32, 0.1, 10
TOO_LARGE = 1.03


def plain_llama(layers):
    model = Llama(layers, WIDTH, VOCABULARY, LENGTH, DROPOUT)
    return model, model


def transformers_llama(layers):
    """Its only dropout is inside the attention kernel."""
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH * 7 // 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "attention_dropout": DROPOUT}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, use_cache=False)
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, lambda tokens: model(tokens, labels=tokens).loss


def train(args, mode, steps):
    """Gives each step's loss, and the weights at the end."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, loss_of = (transformers_llama if args.transformers else plain_llama)(args.layers)
    model.to("cuda", torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loss_of, update = (torch.compile(part, mode=mode) for part in (loss_of, optimizer.step))
    losses = []
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        loss = loss_of(torch.randint(VOCABULARY // 4, (2, LENGTH), device="cuda"))
        loss.backward()
        update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [weight.detach().cpu() for weight in model.parameters()]


def right(args, mode, folder):
    expected_losses, expected_weights = train(args, mode, STEPS)
    with acccheck.checking(dir=folder) as report:
        losses, weights = train(args, mode, STEPS)
    return report, {
        "verified": report.conclusion == "verified",
        "the loss falls": losses[-1] < losses[0],
        "the same losses": losses == expected_losses,
        "the same weights": all(map(torch.equal, weights, expected_weights)),
    }


def wrong_kernel(args, mode, folder):
    def edit(source):
        """The first store of the forward's SwiGLU kernel."""
        store = r"(def (triton_\w*silu\w*)\(.*?tl\.store\([^\n]*, tmp\d+)"
        if planted or not (match := re.search(store, source, re.DOTALL)):
            return source
        planted.append(match[2])
        return source.replace(match[1], f"{match[1]} * {TOO_LARGE}")

    planted = []
    with edited_wrappers(edit), acccheck.checking(dir=folder) as report:
        train(args, mode, 2)
    dumps = [failure for failure in report.failures if failure.level == "kernel"]
    return report, {
        "only that kernel is named": {failure.name for failure in report.failures} == {*planted},
        "its dump replays": bool(dumps) and replays(report.folder, dumps[0]),
    }


def replays(folder, failure):
    command = [sys.executable, folder / failure.script, folder / failure.snapshot]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    is_fail_file = re.search(r"data_fail_\d+\.pth$", failure.snapshot)
    return bool(is_fail_file) and result.returncode == 1 and "Traceback" not in result.stderr


def enlarge_a_norm(graph):
    """Changes the last norm but one of the forward graph."""
    if any("tangent" in node.name for node in graph.find_nodes(op="placeholder")):
        return
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default)[-2:-1]:
        with graph.inserting_after(node):
            larger = graph.call_function(torch.ops.aten.mul.Tensor, (node, TOO_LARGE))
        larger.meta.update(node.meta)
        node.replace_all_uses_with(larger, lambda user, larger=larger: user is not larger)


def wrong_pass(args, mode, folder):
    planted = config.patch(post_grad_custom_post_pass=enlarge_a_norm)
    with planted, acccheck.checking(dir=folder) as report:
        train(args, mode, 2)
    return report, {
        "the stage is named": {failure.name for failure in report.failures} == {"post_grad"},
        "the pass is named": any(
            "enlarge_a_norm" in failure.message for failure in report.failures
        ),
    }


TRIALS = {"right": right, "kernel": wrong_kernel, "pass": wrong_pass}
MODES = ("default", "reduce-overhead")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=MODES, action="append")
    parser.add_argument("--trial", choices=TRIALS, action="append")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--transformers", action="store_true", help="use that library's Llama")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no cuda device: run this under `python -m tools.simcuda`")
    print(f"on {torch.cuda.get_device_name()}, torch {torch.__version__}")
    is_met = True
    for trial in args.trial or TRIALS:
        for mode in args.mode or MODES:
            started = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                report, goals = TRIALS[trial](args, mode, folder)
            is_met &= all(goals.values())
            passed = [sum(x.passed for x in records) for records in (report.kernels, report.graphs)]
            print(
                f"{trial}, {mode}: {report.conclusion}; {passed[0]} launches and {passed[1]} "
                f"whole-graph checks passed; {time.process_time() - started:.0f} s of CPU",
                *(f"    {'yes' if met else 'NO ':3} {goal}" for goal, met in goals.items()),
                sep="\n",
                flush=True,
            )
    sys.exit(not is_met)


if __name__ == "__main__":
    main()

"""Two training steps of torchtitan's debug Llama, with the regions that torchtitan compiles.

    ACCCHECK=1 python benchmarks/frameworks/torchtitan_step.py [--wrong-pass]

It needs torchtitan 0.4, in an environment of its own. Its trainer and its attention kernels need a
GPU, so we build the model as the trainer does, and give it torch's attention.
"""

import argparse
from unittest import mock

import torch
import torch._inductor.config
import torch.nn.functional as F
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.local_compile import apply_local_compile
from torchtitan.models.common.attention.attention import VarlenInnerAttention
from torchtitan.models.llama3 import build_model_config

TOKENS = 512


def wrong_pass(graph):
    """Makes the sigmoid in a backward 3% too large."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sigmoid.default):
        with graph.inserting_after(node):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node, 1.03))
        node.replace_all_uses_with(scaled, lambda user, own=scaled: user is not own)


def attention(self, query, key, value, **_):
    heads = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wrong-pass", action="store_true")
    if parser.parse_args().wrong_pass:
        torch._inductor.config.post_grad_custom_post_pass = wrong_pass
    torch.manual_seed(0)
    config = build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=TOKENS)
    apply_local_compile(config.local_compile_regions)
    model = config.build()
    with torch.no_grad():
        model.init_weights(buffer_device=torch.device("cpu"))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 8e-4)
    with mock.patch.object(VarlenInnerAttention, "forward", attention):
        for _ in range(2):
            tokens = torch.randint(config.vocab_size, (TOKENS,))
            loss = cross_entropy_loss(model(tokens, torch.arange(TOKENS)), tokens.roll(-1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item() / TOKENS)


if __name__ == "__main__":
    main()

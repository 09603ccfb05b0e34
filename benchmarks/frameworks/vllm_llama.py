"""vLLM's own Llama through its own compile backend, passes and cache, on a CPU.

    ACCCHECK=1 VLLM_CACHE_ROOT=cache python benchmarks/frameworks/vllm_llama.py [--wrong-pass]

It needs vLLM's wheel, in an environment of its own. That wheel has no CPU kernels, so its engine
cannot start here. We build the model as a worker does, and give it torch's attention. The CPU
platform would also turn off piecewise compilation and vLLM's IR ops, so we keep the GPU's settings.
"""

import argparse
import os
import tempfile
from unittest import mock

os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import torch
import torch.nn.functional as F
import transformers as hf
from vllm import distributed
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

# A pass of vLLM's looks these up. They are in its CUDA library, and this model calls none of them.
CUDA_OPS = """rotary_embedding rms_norm fused_add_rms_norm silu_and_mul silu_and_mul_quant
rms_norm_static_fp8_quant fused_add_rms_norm_static_fp8_quant rms_norm_dynamic_per_token_quant"""
for name in CUDA_OPS.split():
    torch.library.define(f"_C::{name}", "(Tensor(a!) x) -> ()")


class WrongSilu(InductorPass):
    """Divides by `0.95 + exp(-x)`."""

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            if getattr(node.args[0], "target", None) is torch.ops.aten.exp.default:
                node.args = (node.args[0], 0.95)


def attention(self, layer, query, key, value, *_, output, **__):
    heads = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    output.copy_(mixed[0].transpose(0, 1))


def configuration(wrong_pass):
    folder = os.path.join(os.environ["VLLM_CACHE_ROOT"], "model")
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    hf.LlamaConfig(
        architectures=["LlamaForCausalLM"], vocab_size=1024, **sizes, **heads
    ).save_pretrained(folder)
    passes = {"post_grad_custom_post_pass": WrongSilu()} if wrong_pass else {}
    return VllmConfig(
        model_config=ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True),
        compilation_config=CompilationConfig(
            mode=3,
            backend="inductor",
            cudagraph_mode="NONE",
            compile_sizes=[],
            ir_enable_torch_wrap=True,
            inductor_compile_config=passes,
        ),
    )


def build(config):
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
    with set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(*((1, 0.1) if parameter.dim() == 1 else (0, 0.06)))
    for module in model.modules():
        if hasattr(module, "quant_method") and hasattr(module, "weight"):
            module.cpu_linear = F.linear  # in place of the kernel that loading would choose
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--wrong-pass", action="store_true")
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = configuration(parser.parse_args().wrong_pass)
    with (
        set_current_vllm_config(config),
        mock.patch.object(CPUAttentionBackendImpl, "forward", attention),
        mock.patch.object(CPUAttentionBackendImpl, "do_kv_cache_update", create=True),
        torch.inference_mode(),
    ):
        model = build(config)
        # As in a server: a warm-up on token 0 at position 0, and then requests of other lengths.
        for length in (64, 17, 30, 5):
            tokens = torch.randint(1024, (length,)) * (length != 64)
            with set_forward_context(None, config):
                hidden = model(input_ids=tokens, positions=torch.arange(length) * (length != 64))
            print(length, "tokens:", hidden.float().std().item())


if __name__ == "__main__":
    main()

"""Shrunk bfloat16 models of the architectures that transformers and diffusers ship.

Each is built from its config, with random weights, so nothing is downloaded. Only sizes and depths
change: dropout, routing, masks and the choice of attention stay as the library has them.
"""

import functools

import diffusers
import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

DTYPE = torch.bfloat16
BATCH, LENGTH, VOCABULARY, PIXELS = 2, 8, 96, 32
MAX_PARAMETERS = 2e7

# From a size to the names under which configs have it.
SIZES = {
    0: "pad_token_id pad_index decoder_start_token_id num_kv_shared_layers",
    1: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers n_group
        n_groups num_decoder_layers num_encoder_layers topk_group bos_token_id mamba_n_groups
        n_shared_experts moe_layer_start_index attn_layer_offset expert_layer_offset""",
    2: """num_attention_heads n_head n_heads num_heads num_key_value_heads num_experts_per_tok moe_k
        encoder_attention_heads decoder_attention_heads eos_token_id moe_topk linear_num_key_heads
        linear_num_value_heads attn_layer_period expert_layer_period num_encoder_attention_heads
        num_decoder_attention_heads num_kv_heads index_n_heads""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts sliding_window
        mamba_n_heads mamba_chunk_size chunk_size attention_window window_size index_topk""",
    8: "rotary_dim state_size mamba_d_state qk_rope_head_dim qk_nope_head_dim patch_size",
    16: """head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank mamba_d_head linear_key_head_dim
        linear_value_head_dim embedding_size kv_channels index_head_dim
        hidden_size_per_layer_input""",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim image_size lru_width",
    48: """intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim encoder_ffn_dim
        decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size""",
    64: "max_position_embeddings n_positions mamba_d_ssm",
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size
        vocab_size_per_layer_input""",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# Some configs leave these at None, though their models need them.
NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok")
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
# Lists with an entry for each layer. A hybrid model keeps one layer of each kind.
LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type")


def shrunk(config):
    """The keywords that make a small config of this one's class."""
    given = config.to_dict()
    small = {k: SMALL[k] for k, v in given.items() if k in SMALL and isinstance(v, int)}
    small |= {name: SMALL[name] for name in NEEDED if name in given}
    if "qk_rope_head_dim" in small and "head_dim" in small:  # latent attention rotates only a part
        small["head_dim"] = small["qk_rope_head_dim"]
    lists = {name: given[name] for name in LAYER_KINDS if given.get(name)}
    layers = list(dict.fromkeys(zip(*lists.values(), strict=False)))[:2]
    small |= {name: [layer[at] for layer in layers] for at, name in enumerate(lists)}
    if layers or "attn_layer_period" in given:
        small |= {name: len(layers) or 2 for name in DEPTHS if name in small}
    if isinstance(given.get("depths"), (list, tuple)):
        small["depths"] = [1] * len(given["depths"])
    if "use_cache" in given:
        small["use_cache"] = False
    for name in config.sub_configs:
        if inner := getattr(config, name, None):
            small[name] = {"model_type": inner.model_type, **shrunk(inner)}
    return small


def text_batch():
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def image_batch():
    return {"pixel_values": noise(3, PIXELS, PIXELS), "labels": torch.randint(2, (BATCH,))}


def noise(*size):
    return torch.randn(BATCH, *size, dtype=DTYPE)


def from_transformers(name, task, batch):
    kind = hf.CONFIG_MAPPING[name]
    config = kind(**shrunk(kind()))
    with torch.device("meta"):
        if (count := task.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise MemoryError(f"it still has {count} parameters")
    return task.from_config(config, dtype=DTYPE), batch, lambda output: output.loss


def from_diffusers(name):
    config, batch = DIFFUSERS[name]
    model = getattr(diffusers, name)(**config).to(DTYPE)
    return model, batch, lambda output: output[0].float().square().mean()


def timesteps():
    return torch.randint(1000, (BATCH,))


def conditioned(*size, **others):
    """The inputs of a diffusion transformer, given the size of one latent."""
    return lambda: {
        "hidden_states": noise(*size),
        "encoder_hidden_states": noise(6, 16),
        "timestep": timesteps(),
        **{name: make() for name, make in others.items()},
    }


UNET = {"sample_size": 8, "layers_per_block": 1, "block_out_channels": (16,), "norm_num_groups": 4}
DIT = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
DIFFUSERS = {
    "UNet2DModel": (
        UNET
        | {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "dropout": 0.1},
        lambda: {"sample": noise(3, 8, 8), "timestep": timesteps()},
    ),
    "AutoencoderKL": (UNET, lambda: {"sample": noise(3, 8, 8), "sample_posterior": True}),
    "DiTTransformer2DModel": (
        DIT | {"sample_size": 4, "num_embeds_ada_norm": 8},
        lambda: {
            "hidden_states": noise(4, 4, 4),
            "timestep": timesteps(),
            "class_labels": torch.randint(8, (BATCH,)),
        },
    ),
    "SD3Transformer2DModel": (
        DIT
        | {
            "sample_size": 4,
            "joint_attention_dim": 16,
            "caption_projection_dim": 32,
            "pooled_projection_dim": 8,
            "out_channels": 4,
        },
        conditioned(4, 4, 4, pooled_projections=lambda: noise(8)),
    ),
    "FluxTransformer2DModel": (
        DIT
        | {
            "num_single_layers": 1,
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
            "axes_dims_rope": (4, 4, 8),
        },
        conditioned(
            8,
            4,
            pooled_projections=lambda: noise(8),
            img_ids=lambda: torch.randint(4, (8, 3)),
            txt_ids=lambda: torch.zeros(6, 3),
        ),
    ),
    "WanTransformer3DModel": (
        DIT
        | {"out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 8},
        conditioned(4, 2, 4, 4),
    ),
}

# An architecture with several heads is trained with the first of these that it has.
TASKS = (
    (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForSeq2SeqLM, text_batch),
    (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, hf.AutoModelForMaskedLM, text_batch),
    (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM, text_batch),
    (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        hf.AutoModelForImageClassification,
        image_batch,
    ),
)
# From a name to a function that gives the model, a maker of batches, and the loss of an output.
BUILDERS = {
    name: functools.partial(from_transformers, name, task, batch)
    for names, task, batch in reversed(TASKS)
    for name in names
} | {name: functools.partial(from_diffusers, name) for name in DIFFUSERS}

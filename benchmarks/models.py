"""Small models of real architectures, with random weights, and one step of work for each."""

import contextlib
from unittest import mock

import torch
import transformers as hf

from .lifelike import LEARNING_RATE, make_lifelike

TEXT = {"vocab_size": 211, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = {**TEXT, **ENCODER, "num_key_value_heads": 2, "use_cache": False}


@contextlib.contextmanager
def depth(layers):
    """Inside, the models have this many layers."""
    count = {"num_hidden_layers": layers}
    with mock.patch.dict(ENCODER, count), mock.patch.dict(DECODER, count):
        yield


def layer_count():
    return ENCODER["num_hidden_layers"]


def tokens(length=12):
    return torch.randint(3, TEXT["vocab_size"], (2, length))


def language(config, kind=hf.AutoModelForCausalLM, **options):
    ids, mask = tokens(), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return kind.from_config(config, **options), inputs


def vision(config, size=32):
    inputs = {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.tensor([0, 1, 1, 0])}
    return hf.AutoModelForImageClassification.from_config(config), inputs


def gpt2(layers=None, width=64):
    layers = layers or layer_count()
    config = hf.GPT2Config(**TEXT, n_embd=width, n_layer=layers, n_head=4, use_cache=False)
    return language(config, attn_implementation="eager")


def llama():
    return language(hf.LlamaConfig(**DECODER))


def gemma2():
    config = hf.Gemma2Config(**DECODER, head_dim=16, sliding_window=6)
    return language(config, attn_implementation="eager")


def mixtral():
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    return language(config, experts_implementation="batched_mm")


def bert():
    return language(hf.BertConfig(**TEXT, **ENCODER), hf.AutoModelForMaskedLM)


def t5():
    sizes = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": layer_count(), "num_heads": 4}
    config = hf.T5Config(**TEXT, **sizes, decoder_start_token_id=0, use_cache=False)
    return language(config, hf.AutoModelForSeq2SeqLM)


def whisper():
    halves = {"layers": layer_count(), "attention_heads": 4, "ffn_dim": 96}
    config = hf.WhisperConfig(
        **TEXT,
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in halves.items()},
        d_model=64,
        num_mel_bins=16,
        max_source_positions=20,
        max_target_positions=16,
        decoder_start_token_id=1,
        use_cache=False,
    )
    inputs = {"input_features": torch.randn(2, 16, 40), "labels": tokens(8)}
    return hf.WhisperForConditionalGeneration(config), inputs


def vit():
    return vision(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8))


def resnet():
    return vision(hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[layer_count()]))


def convnext():
    return vision(hf.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, layer_count()]))


MODELS = {
    build.__name__: build
    for build in (gpt2, llama, gemma2, mixtral, bert, t5, whisper, vit, resnet, convnext)
}


def larger_batch(inputs, times):
    """The batch so many times over, with other tokens or pixels each time."""
    inputs = {key: torch.cat([value] * times) for key, value in inputs.items()}
    if "input_ids" in inputs:
        ids = inputs["input_ids"].random_(3, TEXT["vocab_size"])
        inputs["labels"] = ids.masked_fill(inputs["attention_mask"] == 0, -100)
    return {k: torch.randn_like(v) if v.is_floating_point() else v for k, v in inputs.items()}


def workload(name, mode, dtype, device, large=False, lifelike=False):
    """A function that runs the compiled model once: inference, or a whole training step.

    A `large` one has a batch that gives its activations more than 2**20 elements. A `lifelike` one
    has the values of a trained model.
    """
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    if large:
        inputs = larger_batch(inputs, 768 if "input_ids" in inputs else 288)
    if lifelike:
        make_lifelike(model, inputs)
    model.to(device, dtype).train(mode == "training")
    inputs = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in inputs.items()}
    compiled = torch.compile(model)
    if mode == "inference":
        return torch.no_grad()(lambda: compiled(**inputs).logits)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE if lifelike else 1e-3, foreach=True
    )
    update = torch.compile(lambda: optimizer.step())

    def step():
        optimizer.zero_grad()
        loss = compiled(**inputs).loss
        loss.backward()
        update()
        return loss

    return step

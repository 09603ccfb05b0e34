"""Hugging Face's Trainer and `generate`, compiled in the way that its own options ask for.

    ACCCHECK=1 python benchmarks/frameworks/huggingface.py train|generate [--wrong-pass]

It needs `transformers` and `accelerate`, and downloads DistilGPT-2.
"""

import argparse
import tempfile

import torch
import torch._inductor.config
import transformers as hf

NAME = "distilbert/distilgpt2"
TEXT = "A compiler must give the same numbers as the program that it was given, up to rounding."


def wrong_pass(graph):
    """Scales the cubic term of one GELU by 1.1."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        if node.args[1] == 0.044715:
            node.args = (node.args[0], 0.049)
            return


def train(model, tokens):
    """With the model's default dropout, under bfloat16 autocast."""
    data = [{"input_ids": tokens[0].roll(n), "labels": tokens[0].roll(n)} for n in range(6)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            num_train_epochs=1,
            torch_compile=True,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
        )
        print(hf.Trainer(model, arguments, train_dataset=data).train().training_loss)


def generate(model, tokens):
    compiling = hf.CompileConfig()
    compiling._compile_all_devices = True  # by itself, it compiles only on a GPU
    made = model.generate(
        tokens, max_new_tokens=20, cache_implementation="static", compile_config=compiling
    )
    print(made[0, tokens.size(1) :].tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("train", "generate"))
    parser.add_argument("--wrong-pass", action="store_true")
    args = parser.parse_args()
    if args.wrong_pass:
        torch._inductor.config.post_grad_custom_post_pass = wrong_pass
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = hf.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(NAME).to(device)
    train(model, tokens) if args.job == "train" else generate(model, tokens.to(device))


if __name__ == "__main__":
    main()

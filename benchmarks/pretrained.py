"""Real weights, checked as a user would: ACCCHECK=1 python -m benchmarks.pretrained [cuda]

It downloads distilbert/distilgpt2 and microsoft/resnet-50, and imports nothing of acccheck.
"""

import sys

import torch
import transformers as hf


def main(device="cpu"):
    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    text = hf.AutoTokenizer.from_pretrained(name)("The kernel was", return_tensors="pt").to(device)
    language = hf.AutoModelForCausalLM.from_pretrained(name).to(device)
    vision = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)
    with torch.no_grad():
        print("token", torch.compile(language)(**text).logits[0, -1].argmax().item())
        image = torch.randn(1, 3, 224, 224, device=device)
        print("class", torch.compile(vision)(image).logits.argmax().item())


if __name__ == "__main__":
    main(*sys.argv[1:])

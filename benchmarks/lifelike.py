"""Gives a small model with random weights the kinds of value that a trained one has.

Fresh weights and uniform tokens make every element of a tensor about as large as the next, and a
verdict that goes by a tensor's mean or norm then looks far sharper than it is.
"""

import torch

# That of fine-tuning. Most updates are then below one unit of a bfloat16 weight.
LEARNING_RATE = 2e-5
# Trained transformers have a few activations that are a thousand times the median.
MASSIVE = 1000
_FIRST_WORD, _CHANNEL = 3, 5


@torch.no_grad()
def make_lifelike(model, inputs):
    """Changes both in place. The text models' inputs have padding, and so masks, already."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # biases start as zeros, and the weights of norms as ones
            parameter.add_(torch.randn_like(parameter), alpha=0.02 if "bias" in name else 0.2)
    if "input_ids" not in inputs:
        signal = next(value for value in inputs.values() if value.is_floating_point())
        signal[:, 0, ..., ::16] *= 30  # highlights
        signal[-1, ..., signal.size(-1) // 2 :] = 0  # padding
        return
    table, ids = model.get_input_embeddings().weight, inputs["input_ids"]
    ranks = torch.arange(1, len(table) - _FIRST_WORD)
    drawn = torch.multinomial(1 / ranks, ids.numel(), replacement=True)  # Zipf's law
    ids.copy_(drawn.view_as(ids) + _FIRST_WORD + 1)
    # As in a trained model, they sit in one channel of each sequence's first token. A head that
    # shares the table would give that token all the probability, so it gets a table of its own.
    if (head := model.get_output_embeddings()) is not None and head.weight is table:
        head.weight = torch.nn.Parameter(table.clone())
    ids[:, 0], table[_FIRST_WORD, _CHANNEL] = _FIRST_WORD, MASSIVE * table.abs().median()
    inputs["labels"] = ids.masked_fill(inputs["attention_mask"] == 0, -100)

"""Where `torch.compile` calls acccheck. This layer wires the others together."""

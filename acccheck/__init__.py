"""The accuracy checker for torch.compile."""

__version__ = "0.1.0"

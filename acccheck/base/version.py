"""The version of acccheck, which reports and dumps record."""

__version__ = "0.3.0"

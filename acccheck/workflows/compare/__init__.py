"""`acccheck compare`: the intermediate tensors of two stages, or of two dumps."""

"""The fast path, which accepts a launch that passes as the earlier ones did."""

"""Inside a failed kernel: which op is guilty, and what the wrong elements have in common."""

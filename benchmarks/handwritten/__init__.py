"""How well `assert_matches` checks hand-written kernels, beside two rules that people use."""

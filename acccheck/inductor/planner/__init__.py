"""From Inductor's lowering and code generation to a plan of what to check at each launch."""

"""Recording the ATen ops that a function performs, and what is known about each op."""

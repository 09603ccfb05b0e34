"""The jobs that a user starts by name. No workflow imports another."""

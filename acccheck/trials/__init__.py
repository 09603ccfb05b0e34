"""Makes other inputs for a kernel or a graph: values, sizes and layouts. All of it is seeded."""

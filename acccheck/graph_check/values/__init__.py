"""The values of one call of a graph, at each stage of the compiler and in its kernels."""

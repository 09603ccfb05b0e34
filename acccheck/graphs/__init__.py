"""An FX graph, and one call of it that can be run again at any stage of the compiler."""

"""The verdict on all that a caller can see of a graph's call: values, forms and aliasing."""

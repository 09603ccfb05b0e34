"""What the eager replay of a slice calls, besides torch's own ops."""

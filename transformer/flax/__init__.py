"""Flax modules around the pure functions. Import `linen` or `nnx` from here by name."""

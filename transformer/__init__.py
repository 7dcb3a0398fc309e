"""The Transformer as pure JAX functions."""

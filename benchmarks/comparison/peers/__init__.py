"""Each peer, scripted as its own documentation advises. None imports JAX or our package."""

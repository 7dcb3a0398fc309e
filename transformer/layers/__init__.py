"""Layers with parameters. Each is a `spec(config, ...)` and an `apply(params, config, x, ...)`."""

"""Search and sampling, as compiled loops over a model that they know only by its step."""

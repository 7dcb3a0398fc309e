"""Functions with no parameters: attention, masks, positions, the cache and losses."""

"""What a model attends to, as arrays, as a page that works offline, and as a figure."""

from transformer.viz.attention import Attention
from transformer.viz.maps import AttentionMap

__all__ = ["Attention", "AttentionMap"]

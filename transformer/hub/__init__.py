"""Models from Hugging Face or a folder, and exports."""

from transformer.hub.architectures import ARCHITECTURES
from transformer.hub.exporting import export
from transformer.hub.importing import load

__all__ = ["ARCHITECTURES", "export", "load"]

"""The architectures that load from Hugging Face, by their `model_type`."""

from transformer.hub.architectures.base import Architecture
from transformer.hub.architectures.bert import BERT
from transformer.hub.architectures.gpt2 import GPT2
from transformer.hub.architectures.llama import LLAMA
from transformer.hub.architectures.t5 import T5
from transformer.hub.architectures.vit import VIT

ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "t5": T5,
    "bert": BERT,
    "vit": VIT,
}

"""GPT-2."""

from transformer.config import ModelConfig
from transformer.hub.architectures.base import TRANSPOSED, Architecture, Field, blocks
from transformer.hub.weights import Layout


def _layout(config: ModelConfig, path: str) -> Layout:
    """Its blocks keep projections as we do."""
    return TRANSPOSED if path == "output/weight" else Layout()


GPT2 = Architecture(
    title="GPT-2",
    classes={"GPT2LMHeadModel": "none", "GPT2Model": "none"},
    fixed={"family": "decoder", "positions": "learned", "scale_embeddings": False},
    fields={
        "vocab_size": Field("vocab_size", 50257),
        "n_positions": Field("max_length", 1024),
        "n_embd": Field("width", 768),
        "n_layer": Field("decoder_layers", 12),
        "n_head": Field("heads", 12),
        "n_inner": Field("mlp_width", None),
        "activation_function": Field("activation", "gelu_new"),
        "layer_norm_epsilon": Field("norm_epsilon", 1e-5),
        "scale_attn_weights": Field("scale_scores", True),
        "tie_word_embeddings": Field("tie_embeddings", True),
        "resid_pdrop": Field("dropout", 0.1),
        "attn_pdrop": Field("attention_dropout", 0.1),
    },
    supported={"scale_attn_by_inverse_layer_idx": (False,), "add_cross_attention": (False,)},
    write=lambda config: {"embd_pdrop": config.dropout},
    base="transformer.",
    names={
        "embedding": "{base}wte",
        "decoder/positions": "{base}wpe",
        **blocks(
            "decoder",
            "{base}h.{n}",
            {
                "attention_norm": "ln_1",
                "attention/query": "attn.c_attn",
                "attention/key": "attn.c_attn",
                "attention/value": "attn.c_attn",
                "attention/output": "attn.c_proj",
                "mlp_norm": "ln_2",
                "mlp/up": "mlp.c_fc",
                "mlp/down": "mlp.c_proj",
            },
        ),
        "decoder/output_norm": "{base}ln_f",
        "output": "lm_head",
    },
    layout=_layout,
    unused=r"\.attn\.(masked_)?bias$",
    tokens={"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
)

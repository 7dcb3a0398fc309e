"""T5 1.0, and 1.1 with its gated MLP and its own output layer, as in Flan-T5."""

from transformer.config import ModelConfig
from transformer.hub.architectures.base import (
    Architecture,
    Field,
    Settings,
    blocks,
    our_activation,
    their_activation,
)


def _read(settings: Settings) -> Settings:
    kind = settings.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    key = "dense_act_fn" if "dense_act_fn" in settings else "feed_forward_proj"
    return {
        "activation": our_activation(key, settings.get("dense_act_fn", activation)),
        "gated_mlp": settings.get("is_gated_act", kind.startswith("gated-")),
        "decoder_layers": settings.get("num_decoder_layers") or settings["num_layers"],
        "scale_outputs": settings.get("scale_decoder_outputs", settings["tie_word_embeddings"]),
    }


def _write(config: ModelConfig) -> Settings:
    activation = their_activation(config.activation)
    gated = "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"
    return {
        "feed_forward_proj": gated if config.gated_mlp else activation,
        "dense_act_fn": activation,
        "num_decoder_layers": config.decoder_layers,
        "scale_decoder_outputs": config.scale_outputs,
        "is_encoder_decoder": True,
    }


def _stack(role: str, attentions: dict[str, str]) -> dict[str, str]:
    names = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        names[f"{ours}_norm"] = f"{index}.layer_norm"
        for part in ("query", "key", "value", "output"):
            names[f"{ours}/{part}"] = f"{index}.{theirs}.{part[0]}"
    mlp = len(attentions)
    names |= {
        "mlp_norm": f"{mlp}.layer_norm",
        "mlp/gate": f"{mlp}.DenseReluDense.wi_0",
        "mlp/up": f"{mlp}.DenseReluDense.wi{{gated}}",
        "mlp/down": f"{mlp}.DenseReluDense.wo",
    }
    return blocks(role, f"{role}.block.{{n}}.layer", names) | {
        f"{role}/positions": f"{role}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{role}/output_norm": f"{role}.final_layer_norm",
    }


T5 = Architecture(
    title="T5",
    classes={"T5ForConditionalGeneration": "none", "T5WithLMHeadModel": "none"},
    fixed={
        "family": "encoder_decoder",
        "positions": "relative",
        "norm": "rms",
        "bias": False,
        "scale_embeddings": False,
        "scale_scores": False,
    },
    fields={
        "vocab_size": Field("vocab_size", 32128),
        "n_positions": Field("max_length", 512),
        "d_model": Field("width", 512),
        "d_kv": Field("head_size", 64),
        "d_ff": Field("mlp_width", 2048),
        "num_layers": Field("encoder_layers", 6),
        "num_heads": Field("heads", 8),
        "relative_attention_num_buckets": Field("relative_buckets", 32),
        "relative_attention_max_distance": Field("relative_max_distance", 128),
        "layer_norm_epsilon": Field("norm_epsilon", 1e-6),
        "tie_word_embeddings": Field("tie_embeddings", True),
        "dropout_rate": Field("dropout", 0.1),
    },
    read=_read,
    write=_write,
    names={
        "embedding": "shared",
        **_stack("encoder", {"attention": "SelfAttention"}),
        **_stack("decoder", {"attention": "SelfAttention", "cross": "EncDecAttention"}),
        "output": "lm_head",
    },
    placeholders=lambda config: {"gated": "_1" if config.gated_mlp else ""},
    unused=r"\.EncDecAttention\.relative_attention_bias\.weight$",
    embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    tokens={"pad_token": "<pad>", "eos_token": "</s>"},
)

"""Llama 1 to 3, and the models that share its class, such as SmolLM2."""

from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.hub.architectures.base import (
    Architecture,
    Field,
    Settings,
    blocks,
    refuse,
    require,
)

_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_max_position_embeddings": "original_length",
        "low_freq_factor": "low_frequency_factor",
        "high_freq_factor": "high_frequency_factor",
    },
}


def _read(settings: Settings) -> Settings:
    if settings.get("mlp_bias", False) != settings["attention_bias"]:
        raise UserError("attention_bias and mlp_bias differ. Choose a model with both or neither.")
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    require(rope, {"partial_rotary_factor": (1,)})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _SCALINGS:
        raise refuse(f"{key}.rope_type", kind, _SCALINGS)
    if missing := _SCALINGS[kind].keys() - rope.keys():
        raise UserError(f"{key} lacks {', '.join(sorted(missing))}.")
    return {
        "rotary_base": rope.get("rope_theta", settings.get("rope_theta", 10_000.0)),
        "rotary_scaling": {ours: rope[name] for name, ours in _SCALINGS[kind].items()} or None,
    }


def _write(config: ModelConfig) -> Settings:
    if config.width % config.heads:
        raise UserError("model.heads does not divide model.width")
    rope = None
    if scaling := config.rotary_scaling:
        kind = "linear" if scaling.original_length is None else "llama3"
        rope = {name: getattr(scaling, ours) for name, ours in _SCALINGS[kind].items()}
        rope["rope_type"] = kind
    return {"mlp_bias": config.bias, "rope_theta": config.rotary_base, "rope_scaling": rope}


LLAMA = Architecture(
    title="Llama",
    classes={"LlamaForCausalLM": "none", "LlamaModel": "none"},
    fixed={
        "family": "decoder",
        "positions": "rotary",
        "norm": "rms",
        "gated_mlp": True,
        "scale_embeddings": False,
        "dropout": 0.0,
    },
    fields={
        "vocab_size": Field("vocab_size", 32000),
        "max_position_embeddings": Field("max_length", 2048),
        "hidden_size": Field("width", 4096),
        "intermediate_size": Field("mlp_width", 11008),
        "num_hidden_layers": Field("decoder_layers", 32),
        "num_attention_heads": Field("heads", 32),
        "num_key_value_heads": Field("key_value_heads", None),
        "head_dim": Field("head_size", None),
        "hidden_act": Field("activation", "silu"),
        "rms_norm_eps": Field("norm_epsilon", 1e-6),
        "attention_bias": Field("bias", False),
        "tie_word_embeddings": Field("tie_embeddings", False),
        "attention_dropout": Field("attention_dropout", 0.0),
    },
    supported={"partial_rotary_factor": (1,)},
    read=_read,
    write=_write,
    base="model.",
    names={
        "embedding": "{base}embed_tokens",
        **blocks(
            "decoder",
            "{base}layers.{n}",
            {
                "attention_norm": "input_layernorm",
                "attention/query": "self_attn.q_proj",
                "attention/key": "self_attn.k_proj",
                "attention/value": "self_attn.v_proj",
                "attention/output": "self_attn.o_proj",
                "mlp_norm": "post_attention_layernorm",
                "mlp/gate": "mlp.gate_proj",
                "mlp/up": "mlp.up_proj",
                "mlp/down": "mlp.down_proj",
            },
        ),
        "decoder/output_norm": "{base}norm",
        "output": "lm_head",
    },
    unused=r"\.rotary_emb\.inv_freq$",
    tokens={"bos_token": "<s>", "eos_token": "</s>"},
)

"""The Vision Transformer, bare or with a classifier."""

from transformer.config import ModelConfig
from transformer.hub.architectures.base import (
    Architecture,
    Field,
    Settings,
    blocks,
    require,
    usual_layout,
)
from transformer.hub.architectures.bert import ENCODER_FIELDS
from transformer.hub.weights import Layout


def _read(settings: Settings) -> Settings:
    require(settings, {"pooler_output_size": (settings["hidden_size"],)})
    sides = {key: settings[key] for key in ("image_size", "patch_size")}
    for key, side in sides.items():
        if isinstance(side, list):
            require(settings, {key: ([side[0], side[0]],)})
            sides[key] = side[0]
    return sides | {"max_length": (sides["image_size"] // sides["patch_size"]) ** 2 + 1}


def _layout(config: ModelConfig, path: str) -> Layout:
    if path == "patches/weight":
        kernel = (config.patch_size, config.patch_size, config.channels, config.width)
        return Layout(
            stored=lambda weight: weight.reshape(kernel).transpose(3, 2, 0, 1),
            ours=lambda weight: weight.transpose(2, 3, 1, 0).reshape(-1, config.width),
        )
    if path in ("class_token/weight", "encoder/positions/weight"):
        return Layout(stored=lambda table: table[None], ours=lambda table: table[0])
    return usual_layout(config, path)


VIT = Architecture(
    title="ViT",
    classes={"ViTModel": "none", "ViTForImageClassification": "classifier"},
    fixed={
        "family": "vision",
        "positions": "learned",
        "pooling": "first",
        "scale_embeddings": False,
    },
    with_classifier={"pooler": False},
    fields={
        **ENCODER_FIELDS,
        "image_size": Field("image_size", 224),
        "patch_size": Field("patch_size", 16),
        "num_channels": Field("channels", 3),
        "hidden_dropout_prob": Field("dropout", 0.0),
        "attention_probs_dropout_prob": Field("attention_dropout", 0.0),
    },
    supported={"qkv_bias": (True,), "pooler_act": ("tanh",)},
    read=_read,
    base="vit.",
    names={
        "patches": "{base}embeddings.patch_embeddings.projection",
        "class_token/weight": "{base}embeddings.cls_token",
        "encoder/positions/weight": "{base}embeddings.position_embeddings",
        **blocks(
            "encoder",
            "{base}encoder.layer.{n}",
            {
                "attention_norm": "layernorm_before",
                "attention/query": "attention.attention.query",
                "attention/key": "attention.attention.key",
                "attention/value": "attention.attention.value",
                "attention/output": "attention.output.dense",
                "mlp_norm": "layernorm_after",
                "mlp/up": "intermediate.dense",
                "mlp/down": "output.dense",
            },
        ),
        "encoder/output_norm": "{base}layernorm",
        "pooler": "{base}pooler.dense",
        "classifier": "classifier",
    },
    layout=_layout,
)

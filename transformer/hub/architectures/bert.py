"""BERT: bare, with its masked-word predictor, or with a classifier."""

from transformer.hub.architectures.base import Architecture, Field, blocks

ENCODER_FIELDS = {
    "hidden_size": Field("width", 768),
    "intermediate_size": Field("mlp_width", 3072),
    "num_hidden_layers": Field("encoder_layers", 12),
    "num_attention_heads": Field("heads", 12),
    "hidden_act": Field("activation", "gelu"),
    "layer_norm_eps": Field("norm_epsilon", 1e-12),
}

BERT = Architecture(
    title="BERT",
    classes={
        "BertModel": "none",
        "BertForMaskedLM": "masked_words",
        "BertForPreTraining": "masked_words",
        "BertForSequenceClassification": "classifier",
    },
    fixed={
        "family": "encoder",
        "positions": "learned",
        "norm_position": "after",
        "embedding_norm": True,
        "scale_embeddings": False,
    },
    with_classifier={"pooling": "first", "pooler": True},
    fields={
        **ENCODER_FIELDS,
        "vocab_size": Field("vocab_size", 30522),
        "max_position_embeddings": Field("max_length", 512),
        "type_vocab_size": Field("token_types", 2),
        "tie_word_embeddings": Field("tie_embeddings", True),
        "hidden_dropout_prob": Field("dropout", 0.1),
        "attention_probs_dropout_prob": Field("attention_dropout", 0.1),
    },
    supported={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    # Their model always looks a token type up, so one without the table does not fit.
    read=lambda settings: {"token_types": settings["type_vocab_size"] or 1},
    base="bert.",
    names={
        "embedding": "{base}embeddings.word_embeddings",
        "token_types": "{base}embeddings.token_type_embeddings",
        "encoder/positions": "{base}embeddings.position_embeddings",
        "encoder/input_norm": "{base}embeddings.LayerNorm",
        **blocks(
            "encoder",
            "{base}encoder.layer.{n}",
            {
                "attention/query": "attention.self.query",
                "attention/key": "attention.self.key",
                "attention/value": "attention.self.value",
                "attention/output": "attention.output.dense",
                "attention_norm": "attention.output.LayerNorm",
                "mlp/up": "intermediate.dense",
                "mlp/down": "output.dense",
                "mlp_norm": "output.LayerNorm",
            },
        ),
        "pooler": "{base}pooler.dense",
        "classifier": "classifier",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "output": "cls.predictions.decoder",
        "output/bias": "cls.predictions.bias",
    },
    unused=r"embeddings\.(position|token_type)_ids$|^cls\.seq_relationship\.(weight|bias)$",
    old_endings={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    untied_names={"cls.predictions.bias": "cls.predictions.decoder.bias"},
    tokens={
        "pad_token": "[PAD]",
        "cls_token": "[CLS]",
        "sep_token": "[SEP]",
        "mask_token": "[MASK]",
    },
)

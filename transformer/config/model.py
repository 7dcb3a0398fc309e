"""The architecture of a model, and how it is executed."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
from msgspec import Meta

from transformer.errors import UserError

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Precision = Literal["auto", "float32", "bfloat16", "int8"]
NARROW = ("bfloat16", "int8")

NameOrObject = Any
"""A name in one of the package's tables, or the user's own hashable object."""

EXECUTION_KEYS = ("precision", "kernel", "remat")
"""Fields that change how a model is computed, and not what it is."""


@dataclass(frozen=True)
class RotaryScaling:
    """Stretches rotary positions over a longer context than the model first trained on."""

    factor: Positive = 1.0
    """How many times longer the context is."""
    original_length: Count | None = None
    """With this, only waves too long for the original context are stretched, as in Llama 3."""
    low_frequency_factor: Positive = 1.0
    """Waves with fewer turns than this over the original context are stretched fully."""
    high_frequency_factor: Positive = 4.0
    """Waves with more turns than this over the original context are left alone."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture. The defaults are the 2017 base model with norms placed first.

    It is a static pytree, so it passes through `jit`, `vmap` and `pmap` as an ordinary argument.
    """

    family: NameOrObject = "encoder_decoder"
    """`encoder_decoder`, `decoder`, `encoder`, `vision` or `recurrent`."""
    vocab_size: Natural = 0
    """Rows of the embedding table. Training takes it from the tokenizer."""
    width: Count = 512
    """Size of each token's vector."""
    heads: Count = 8
    """Attention heads."""
    key_value_heads: Count | None = None
    """Fewer than `heads` gives grouped-query attention."""
    head_size: Count | None = None
    """Size of one head; `width / heads` if left out."""
    mlp_width: Count | None = None
    """Hidden size of the MLP; four times `width` if left out."""
    encoder_layers: Natural = 6
    """Blocks in the encoder, if the family has one."""
    decoder_layers: Natural = 6
    """Blocks in the decoder, if the family has one."""
    max_length: Count = 512
    """The longest sequence that the model takes, and the size of a learned position table."""

    positions: NameOrObject = "sinusoidal"
    """`sinusoidal`, `learned`, `rotary`, `relative` (T5's bias), `none`, or your own."""
    rotary_base: Positive = 10_000.0
    """Base of the rotary wavelengths."""
    rotary_scaling: RotaryScaling | None = None
    """Stretching of rotary positions."""
    relative_buckets: Count = 32
    """Buckets of the relative position bias."""
    relative_max_distance: Count = 128
    """Distances beyond this share the last bucket."""

    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_position: Literal["before", "after"] = "before"
    """Before each sublayer, with one more norm to end the stack; or after the residual sum."""
    norm_epsilon: Positive = 1e-5
    """Added to the variance."""
    embedding_norm: bool = False
    """Normalise the embeddings, as BERT does."""
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    """The MLP's nonlinearity. `gelu` is the exact one."""
    gated_mlp: bool = False
    """Multiply by a second projection. With `silu` this is SwiGLU."""
    bias: bool = True
    """Give the blocks' projections a bias."""
    tie_embeddings: bool = True
    """Use the embedding table as the output layer."""
    scale_embeddings: bool = True
    """Multiply embeddings by the square root of `width`."""
    scale_scores: bool = True
    """Divide attention scores by the square root of the head size."""
    scale_outputs: bool = False
    """Divide by the square root of `width` before the output layer, as T5 1.0 does."""
    dropout: Rate = 0.1
    """Dropout on the embeddings and on each sublayer's output."""
    attention_dropout: Rate = 0.0
    """Dropout on attention weights. It rules out the fused kernels."""

    encoder_attention: NameOrObject = None
    """Your own attention function or layer for the encoder."""
    decoder_attention: NameOrObject = None
    """The same for the decoder's self-attention."""
    cross_attention: NameOrObject = None
    """The same for cross-attention."""

    head: Literal["none", "masked_words", "classifier"] = "none"
    """What sits on top of an `encoder` or `vision` model."""
    classes: Natural = 0
    """Outputs of the classifier. Training takes it from the labels."""
    token_types: Natural = 0
    """Rows of the table that tells the two texts of a pair apart."""
    pooling: Literal["first", "mean", "max"] = "mean"
    """How an encoder's outputs become one vector."""
    pooler: bool = False
    """Pass the pooled vector through a projection and tanh before the classifier, as BERT does."""
    unit_vectors: bool = False
    """Scale sentence vectors to length one."""

    image_size: Count = 224
    """Side of a `vision` model's square input, in pixels."""
    patch_size: Count = 16
    """Side of one patch."""
    channels: Literal[1, 3] = 3
    """Grey or colour."""

    cell: Literal["rnn", "lstm", "gru"] = "lstm"
    """A `recurrent` model's cell."""
    recurrent_attention: Literal["none", "additive", "dot"] = "none"
    """How a `recurrent` decoder looks at the source."""

    precision: Precision = "auto"
    """Type of the products. `auto` is float32 in the pure functions and for inference on CPU, and
    otherwise bfloat16 where the hardware has it. Training keeps weights and optimiser state in
    float32. `int8` is for inference alone."""
    kernel: str = "auto"
    """Force an attention kernel: `xla`, `blockwise`, `cudnn` or `splash`."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        if self.head_size is None and self.width % self.heads:
            fitting = [n for n in range(1, 65) if self.width % n == 0]
            raise UserError(
                f"model.heads={self.heads} does not divide model.width={self.width}. "
                f"These would: {', '.join(map(str, fitting))}."
            )
        if self.heads % self.groups:
            raise UserError(
                f"model.key_value_heads={self.groups} does not divide model.heads={self.heads}."
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise UserError(f"Rotary positions need an even head size, not {self.head_width}.")
        if self.family == "vision" and self.image_size % self.patch_size:
            raise UserError(
                f"model.patch_size={self.patch_size} does not divide "
                f"model.image_size={self.image_size}."
            )

    @property
    def head_width(self) -> int:
        """`head_size`, with its default filled in."""
        return self.head_size or self.width // self.heads

    @property
    def groups(self) -> int:
        """`key_value_heads`, with its default filled in."""
        return self.key_value_heads or self.heads

    @property
    def hidden_width(self) -> int:
        """`mlp_width`, with its default filled in."""
        return self.mlp_width or 4 * self.width

"""Everything that describes a training run."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from transformer import limits
from transformer.config.model import Count, ModelConfig, NameOrObject, Natural, Positive, Rate

Files = str | tuple[str, ...]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class DataConfig:
    """Where the examples come from, and how they become rows."""

    train: Files | None = None
    """A file, a pattern, a folder of images, or `[source,target]`. It replaces `dataset`."""
    valid: Files | None = None
    """Validation data. If left out, part of the training data is held out."""
    test: Files | None = None
    """Test data, scored once when training ends."""
    dataset: NameOrObject = None
    """A named set, such as `multi30k`, or `tfds:NAME` for TensorFlow Datasets."""
    tfds_dir: str | None = None
    """Where TensorFlow Datasets keeps prepared sets, if not in its usual place."""
    source: str | None = None
    """The source column of a table, or the source language of a named set."""
    target: str | None = None
    """The target column or language."""
    text: str | None = None
    """The text column."""
    text_pair: str | None = None
    """The second text column, to classify pairs."""
    label: str | None = None
    """The label column."""
    encoding: str = "utf-8"
    """Encoding of the text files."""
    prefix: str = ""
    """Goes in front of each source sentence, exactly as typed."""
    row_length: Annotated[int, Meta(ge=2, le=limits.ROW_LENGTH)] | None = None
    """Tokens in a packed row, and so the longest example. If left out, it suits the corpus."""
    truncate: bool = False
    """Cut examples that are longer than a row, and count them, instead of leaving them out."""
    separate_documents: bool = True
    """Keep a language model from looking into the other documents of a row. Without it, the mask
    is plainly causal, which fused kernels run fastest."""
    valid_fraction: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The share to hold out when there is no validation data. If left out, it suits the corpus."""
    augment: bool = True
    """Turn, zoom and shift each training picture a little, afresh each time."""
    flip: bool | None = None
    """Mirror half of the augmented pictures. If left out, only a set in colour is mirrored."""


@dataclass(frozen=True)
class TokenizerConfig:
    """The vocabulary."""

    kind: Literal["bpe", "unigram", "character"] = "bpe"
    """What to train."""
    vocab_size: Count | None = None
    """The most pieces to learn. If left out, it suits the corpus."""
    path: str | None = None
    """Your own SentencePiece model or `tokenizer.json`, instead of training one."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The update rule and its schedule."""

    name: Literal["muon", "adamw"] = "muon"
    """Muon updates the blocks' matrices and leaves the rest to AdamW."""
    learning_rate: Positive = 3e-3
    """AdamW's peak rate."""
    muon_learning_rate: Positive = 1e-2
    """Muon's peak rate."""
    schedule: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """What follows the warm-up. `inverse_sqrt` is the 2017 paper's."""
    warmup_steps: Natural = 100
    """Steps of linear warm-up, and never more than a fifth of the run."""
    decay_fraction: Fraction = 0.7
    """The last part of the run, over which `linear` falls to zero."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay on matrices and embeddings."""
    beta1: Rate = 0.9
    """AdamW's momentum."""
    beta2: Rate = 0.98
    """AdamW's decay of the second moment."""
    epsilon: Positive = 1e-8
    """AdamW's epsilon."""
    clip_norm: Positive | None = 1.0
    """Largest global norm of the gradient."""


@dataclass(frozen=True)
class TrainConfig:
    """The training loop."""

    epochs: Positive = 10.0
    """Passes over the training data. It may be a fraction."""
    steps: Count | None = None
    """Number of updates. It overrides `epochs`."""
    batch_size: Count = 32
    """Rows in one update, over all devices and microbatches."""
    microbatches: Count = 1
    """Accumulate the gradient over this many parts of the batch."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seeds the weights, the order of the batches and dropout."""
    label_smoothing: Rate = 0.0
    """Probability spread evenly over all classes."""
    consistency: NonNegative = 0.0
    """Weight of R-Drop: each row is run twice with different dropout, and the two predictions of
    each token are drawn together. It helps on a small corpus, and doubles the cost of a step."""
    average_fraction: Rate = 0.0
    """Validate and keep a moving average of the weights that spans this share of the run."""
    log_every: Count = 50
    """Steps between lines of `metrics.jsonl`."""
    validate_every: Count | None = None
    """Steps between validations. If left out, ten times in the run."""
    checkpoint_every: Count = 2000
    """Steps between checkpoints. Each validation saves one too."""
    best_by: Literal["loss", "bleu", "chrf", "accuracy"] = "loss"
    """The validation score that picks the best checkpoint."""
    patience: Count | None = None
    """Stop after this many validations in a row without a better score."""
    profile: bool = False
    """Write a profiler trace of a few steps into the run folder."""


@dataclass(frozen=True)
class ParallelConfig:
    """How the work is spread over devices. What `fsdp` and `tensor` leave is data parallel."""

    strategy: Literal["mesh", "pmap"] = "mesh"
    """`jit` over a device mesh, or `jax.pmap`."""
    fsdp: Count = 1
    """Split weights and optimiser state over this many devices."""
    tensor: Count = 1
    """Split heads, MLPs and the vocabulary over this many devices."""
    detect_hosts: bool = False
    """Have JAX find the other hosts of a TPU pod, or of an Open MPI or Kubernetes job."""


@dataclass(frozen=True)
class DecodeConfig:
    """Beam search, and the scoring of its results."""

    beam: Annotated[int, Meta(ge=1, le=limits.BEAM_WIDTH)] = 5
    """Beam width. 1 is greedy."""
    length_penalty: Annotated[float, Meta(ge=0, le=10)] = 1.0
    """A finished candidate's log-probability is divided by its length to this power."""
    early_stopping: bool = False
    """End a sentence's search once `beam` candidates have ended, though a better one may follow."""
    bleu_tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = "auto"
    """How sacreBLEU splits words. `auto` suits the references' script; `none` is for text that
    is tokenised already."""


@dataclass(frozen=True)
class RunConfig:
    """A whole run."""

    task: NameOrObject = "translation"
    """What is learnt."""
    init_from: str | None = None
    """A model whose weights, architecture and tokenizer the run starts from."""
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)

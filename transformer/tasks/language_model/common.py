"""What the tasks of a decoder share, whether it learns documents or conversations."""

import math
from collections.abc import Callable

from transformer.bundle import Bundle, Usage
from transformer.data.corpus import Corpus
from transformer.errors import UserError
from transformer.tasks.base import Prepared, Scores, Split
from transformer.tasks.language_model import recipe

TABLE_MULTIPLE, PADDED_FROM = 64, 1024
"""Matrix units are far slower on an odd size, such as 50,257, so a large table is rounded up."""


def prepared(
    corpus: Corpus,
    parent: Bundle | None,
    train: Split,
    valid: Split,
    samples: Callable[[Bundle], str],
) -> Prepared:
    """A decoder's run on these rows."""
    vocab_size = corpus.tokenizer.vocab_size
    longest: int | None = corpus.row_length
    if parent:
        vocab_size = parent.config.vocab_size
        # Tuning on short rows does not take away the context that a model had.
        longest = parent.usage.longest and max(parent.usage.longest, corpus.row_length)
    elif vocab_size > PADDED_FROM:
        vocab_size += -vocab_size % TABLE_MULTIPLE
    return Prepared(
        train=train,
        valid=valid,
        tokenizer=corpus.tokenizer,
        usage=Usage(longest=longest),
        fingerprint=corpus.fingerprint,
        summary=corpus.summary,
        facts={"model": {"vocab_size": vocab_size}, "data": {"row_length": corpus.row_length}},
        defaults=recipe.suited(train.rows, corpus.row_length, tuning=parent is not None),
        samples=samples,
    )


def loss_scores(nats: float, tokens: float) -> Scores:
    """The number of tokens that were scored, their mean loss, and its exponential."""
    if not tokens:
        raise UserError("No token of this data can be scored.")
    loss = nats / tokens
    perplexity = math.inf if loss > 700 else math.exp(loss)
    return {"tokens": round(tokens), "loss": loss, "perplexity": perplexity}

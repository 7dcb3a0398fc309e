"""BERT's pretraining: hide some tokens, and predict them from both sides."""

import math

import numpy as np

from transformer.bundle import Bundle, Usage
from transformer.config import RunConfig
from transformer.data.corpus import prepare as prepare_corpus
from transformer.data.order import draws
from transformer.data.packing import Rows
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.tasks.base import (
    Evaluation,
    Prepared,
    Scores,
    Split,
    Task,
    evaluation_examples,
    mean_loss,
)
from transformer.tasks.encoders import labels, recipe
from transformer.tasks.encoders.inputs import mask_id
from transformer.tasks.encoders.rows import scoring_rows

FIELDS = ("text",)
CHOSEN_SHARE = 0.15
MASKED_SHARE, SWAPPED_SHARE = 0.8, 0.1
"""Of the chosen tokens. The rest stay as they are."""


def as_split(rows: Rows, tokenizer: Tokenizer) -> Split:
    """A row's seed chooses its tokens to predict, and only those places get logits."""
    mask, controls = mask_id(tokenizer), sorted(tokenizer.special_ids)
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size, dtype=np.int32), controls)
    most = math.ceil(CHOSEN_SHARE * rows.length)

    def take(indices: np.ndarray, seeds: np.ndarray) -> Batch:
        [(tokens, segment_ids)] = rows.take(indices)
        lots, fates, swaps = np.split(draws(seeds, rows.length + 2 * most), [-2 * most, -most], 1)
        is_word = (segment_ids != 0) & ~np.isin(tokens, controls)
        words = is_word.sum(1, keepdims=True)
        places = np.argsort(np.where(is_word, lots, 1), axis=1, kind="stable")[:, :most]
        chosen = np.arange(most) < np.maximum(np.round(CHOSEN_SHARE * words), words > 0)
        answers = np.take_along_axis(tokens, places, 1)
        shown = np.select(
            [~chosen, fates < MASKED_SHARE, fates < MASKED_SHARE + SWAPPED_SHARE],
            [answers, mask, ordinary[(swaps * len(ordinary)).astype(int)]],
            answers,
        )
        np.put_along_axis(tokens, places, shown, 1)
        return {
            "tokens": tokens,
            "segment_ids": segment_ids,
            "places": places.astype(np.int32),
            "labels": answers,
            "weights": chosen.astype(np.float32),
        }

    return Split(len(rows), rows.length, take)


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Packs the texts: the lines of a plain file, or the rows of a table."""
    tokenizer = parent.vocabulary if parent else config.tokenizer
    corpus = prepare_corpus(
        config.data, tokenizer, FIELDS, start=True, longest=config.model.max_length
    )
    train, valid = (as_split(rows, corpus.tokenizer) for rows in (corpus.train, corpus.valid))
    return Prepared(
        train=train,
        valid=valid,
        tokenizer=corpus.tokenizer,
        usage=Usage(),
        fingerprint=corpus.fingerprint,
        summary=corpus.summary,
        facts={
            "model": {"vocab_size": (parent.config if parent else corpus.tokenizer).vocab_size},
            "data": {"row_length": corpus.row_length},
        },
        defaults=recipe.for_masked_words(train.rows, train.length, parent),
        score=lambda bundle: labels.accuracy(bundle, valid),
    )


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """Loss and accuracy on the chosen tokens, which are the same each time."""
    name, examples = evaluation_examples(options.data, FIELDS)
    texts = [text for (text,) in examples if text]
    if not texts:
        raise UserError(f"{name} holds only blank lines.")
    rows = scoring_rows(bundle, options.data, name, [texts])
    split = as_split(rows, bundle.vocabulary)
    scores = {"data": name, "examples": rows.examples, "loss": mean_loss(bundle, split)}
    return scores | labels.accuracy(bundle, split)


TASK = Task(
    ("encoder",),
    FIELDS,
    prepare,
    evaluate,
    head="masked_words",
    scores=("accuracy",),
    has_outputs=False,
)

"""Language modelling: documents in, a decoder that continues text out."""

import dataclasses
import math
import textwrap

import numpy as np

from transformer.bundle import Bundle
from transformer.config import RunConfig
from transformer.data.corpus import prepare as prepare_corpus
from transformer.data.encoding import encode_documents
from transformer.data.packing import Rows
from transformer.errors import UserError
from transformer.models.losses import Batch
from transformer.tasks import generation
from transformer.tasks.base import (
    Evaluation,
    Prepared,
    Scores,
    Split,
    Task,
    evaluation_examples,
    total_loss,
)
from transformer.tasks.language_model import common

FIELDS = ("text",)
USUAL_ROW_LENGTH = 1024
"""Rows fill the model's context up to this length. `data.row_length` asks for longer ones."""
SAMPLE_TOKENS, SAMPLE_PROMPT_CHARACTERS = 120, 24


def as_split(windows: Rows, separate_documents: bool = True) -> Split:
    """Each token predicts the next of its own document. No loss falls on a document's start."""

    def take(indices: np.ndarray, _: np.ndarray) -> Batch:
        [(tokens, segments)] = windows.take(indices)
        follows = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] != 0)
        batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
        batch["weights"] = follows.astype(np.float32)
        return batch | ({"segment_ids": segments[:, :-1]} if separate_documents else {})

    return Split(len(windows), windows.length - 1, take)


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Lays the documents end to end, and cuts them into windows."""
    longest = config.model.max_length
    data = dataclasses.replace(
        config.data, row_length=config.data.row_length or min(longest, USUAL_ROW_LENGTH)
    )
    tokenizer = parent.vocabulary if parent else config.tokenizer
    corpus = prepare_corpus(data, tokenizer, FIELDS, longest=longest, documents=True)

    def samples(bundle: Bundle) -> str:
        opening = next(corpus.splits.valid.chunks("text"))[0].lstrip()[:SAMPLE_PROMPT_CHARACTERS]
        prompt = opening.rpartition(" ")[0] or opening
        pieces = generation.stream(bundle, prompt, max_new_tokens=SAMPLE_TOKENS, seed=0)
        return textwrap.indent(prompt + "".join(pieces), "  ")

    train, valid = (as_split(x, data.separate_documents) for x in (corpus.train, corpus.valid))
    return common.prepared(corpus, parent, train, valid, samples)


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """Scores every token once, and each document's end, in windows that do not overlap."""
    data = options.data
    name, examples = evaluation_examples(data, FIELDS, documents=True)
    documents = [text for (text,) in examples if text.strip()]
    if not documents:
        raise UserError(f"{name} holds no text.")
    usual = bundle.usage.longest or USUAL_ROW_LENGTH
    length = min(data.row_length or usual, bundle.config.max_length)
    windows = encode_documents(bundle.vocabulary, documents, length)
    nats, tokens = total_loss(bundle, as_split(windows, data.separate_documents))
    size = sum(len(document.encode()) for document in documents)
    return (
        {"data": name, "documents": len(documents), "context": length}
        | common.loss_scores(nats, tokens)
        | {"bits_per_byte": nats / math.log(2) / size}
    )


TASK = Task(("decoder",), FIELDS, prepare, evaluate, has_outputs=False)

"""Classification of texts, or of pairs of texts, several to a row."""

import dataclasses

import numpy as np

from transformer.bundle import Bundle, Usage
from transformer.config import DataConfig, RunConfig
from transformer.config.loading import merge
from transformer.config.run import Files
from transformer.data.corpus import prepare as prepare_corpus
from transformer.data.files import has_field
from transformer.data.packing import Rows
from transformer.models.losses import Batch
from transformer.tasks.base import Evaluation, Prepared, Scores, Split, Task, evaluation_examples
from transformer.tasks.encoders import labels, recipe
from transformer.tasks.encoders.rows import scoring_rows, take_inputs

FIELDS = ("text", "label")


def as_split(rows: Rows, classes: np.ndarray, token_types: int) -> Split:
    """Each example has its label from `classes`, and the place where it starts in its row."""

    def take(indices: np.ndarray, _: np.ndarray) -> Batch:
        inputs, examples = take_inputs(rows, indices, token_types), rows.example_indices(indices)
        segments = inputs["segment_ids"]
        row, column = np.nonzero(np.diff(segments, axis=1, prepend=0) > 0)
        places = np.zeros(examples.shape, np.int32)
        places[row, segments[row, column] - 1] = column
        weights = (examples >= 0).astype(np.float32)
        return inputs | {"places": places, "labels": classes[examples], "weights": weights}

    return Split(len(rows), rows.length, take)


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Packs the texts, and numbers their labels."""
    pairs = _has_pairs(config.data, config.data.train)
    corpus = prepare_corpus(
        config.data,
        parent.vocabulary if parent else config.tokenizer,
        _text_fields(pairs),
        start=True,
        longest=config.model.max_length,
        labels=("label",),
        joined=True,
    )
    given = [part.column("label") for part in (corpus.splits.train, corpus.splits.valid)]
    names = labels.choose(given[0], given[1], parent)
    classes = [labels.numbered(column, names) for column in given]
    types = parent.config.token_types if parent else config.model.token_types or 2 * pairs
    train, valid = (
        as_split(corpus.train, classes[0], types),
        as_split(corpus.valid, classes[1], types),
    )
    defaults = recipe.for_classes(train.rows, train.length, parent)
    return Prepared(
        train=train,
        valid=valid,
        tokenizer=corpus.tokenizer,
        usage=Usage(labels=names, pairs=pairs),
        fingerprint=labels.fingerprint(
            [corpus.fingerprint, names],
            classes[0][corpus.train.owners],
            classes[1][corpus.valid.owners],
        ),
        summary=f"{corpus.summary}\n{labels.summary(names, given[0])}",
        facts={
            "model": {
                "vocab_size": (parent.config if parent else corpus.tokenizer).vocab_size,
                "classes": len(names),
            },
            "data": {"row_length": corpus.row_length},
        },
        defaults=merge(defaults, {"model": {"token_types": types}}),
        tuning=recipe.tuning(parent, names),
        score=lambda bundle: labels.accuracy(bundle, valid),
    )


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """Loss, accuracy, macro F1 and the commonest confusions."""
    data, pairs = options.data, bundle.usage.pairs
    pairs = _has_pairs(data, data.test) if pairs is None else pairs
    name, examples = evaluation_examples(data, (*_text_fields(pairs), "label"))
    *columns, truths = zip(*examples, strict=True)
    rows = scoring_rows(bundle, data, name, columns)
    split = as_split(rows, np.zeros(len(truths), np.int32), bundle.config.token_types)
    owners = rows.example_indices(np.arange(len(rows)))
    logits = labels.split_logits(bundle, split)[owners >= 0][np.argsort(rows.owners)]
    scored = np.sort(rows.owners).tolist()

    def keep(guesses: list[str]) -> None:
        found = dict(zip(scored, guesses, strict=True))
        options.keep([found.get(index, "") for index in range(len(truths))])

    aligned = dataclasses.replace(options, keep=keep)
    return labels.report(bundle, name, [truths[index] for index in scored], logits, aligned)


def _has_pairs(data: DataConfig, files: Files | None) -> bool:
    return bool(data.text_pair or (files and has_field(files, "text_pair", FIELDS, data)))


def _text_fields(pairs: bool) -> tuple[str, ...]:
    return ("text", "text_pair") if pairs else ("text",)


TASK = Task(("encoder",), FIELDS, prepare, evaluate, head="classifier", scores=("accuracy",))

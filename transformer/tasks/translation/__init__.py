"""Translation: parallel text in, a sequence-to-sequence model out."""

from collections.abc import Sequence

import numpy as np

from transformer.bundle import Bundle, Usage
from transformer.config import DecodeConfig, RunConfig
from transformer.data.corpus import prepare as prepare_corpus
from transformer.data.encoding import encode_side
from transformer.data.packing import pack
from transformer.errors import UserError
from transformer.report import log
from transformer.tasks.base import (
    Evaluation,
    Prepared,
    Scores,
    Task,
    evaluation_examples,
    mean_loss,
)
from transformer.tasks.buckets import round_up
from transformer.tasks.translation import recipe, scores
from transformer.tasks.translation.batches import as_split
from transformer.tasks.translation.search import translate

FIELDS = ("source", "target")
SAMPLES = 3


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Packs the pairs, with one vocabulary for both languages."""
    tokenizer = parent.vocabulary if parent else config.tokenizer
    corpus = prepare_corpus(config.data, tokenizer, FIELDS, longest=config.model.max_length)
    start_id = corpus.tokenizer.start_id
    known = (parent.usage.longest or config.model.max_length) if parent else 0
    # The loss compares two draws of dropout, and was tuned on new Transformers alone.
    model = config.model
    consistent = parent is None and model.family == "encoder_decoder" and model.dropout > 0

    def score(bundle: Bundle) -> Scores:
        if config.train.best_by == "loss":
            return {}
        sources, references = zip(*corpus.valid_examples(), strict=True)
        outputs = _best(bundle, sources, config.decode)
        found = scores.score(outputs, references, config.decode.bleu_tokenizer)
        return {name: found[name] for name in TASK.scores}

    def samples(bundle: Bundle) -> str:
        sources, references = zip(*corpus.valid_examples()[:SAMPLES], strict=True)
        rows = zip(sources, _best(bundle, sources, config.decode), references, strict=True)
        return "\n\n".join(
            "  source:    {}\n  output:    {}\n  reference: {}".format(*r) for r in rows
        )

    return Prepared(
        train=as_split(corpus.train, start_id),
        valid=as_split(corpus.valid, start_id),
        tokenizer=corpus.tokenizer,
        usage=Usage(
            prefix=config.data.prefix, longest=max(corpus.row_length, known), decode=config.decode
        ),
        fingerprint=corpus.fingerprint,
        summary=corpus.summary,
        facts={
            "model": {"vocab_size": (parent.config if parent else corpus.tokenizer).vocab_size},
            "data": {"row_length": corpus.row_length},
        },
        defaults=recipe.suited(corpus.train.tokens[1], corpus.row_length, consistent),
        score=score,
        samples=samples,
    )


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """The loss of the references, and BLEU and chrF of the translations."""
    name, pairs = evaluation_examples(options.data, FIELDS)
    sources, references = zip(*pairs, strict=True)
    prefix, tokenizer = options.data.prefix, options.decode.bleu_tokenizer
    truncate = options.data.truncate
    outputs = _best(bundle, sources, options.decode, prefix, truncate)
    options.keep(outputs)
    result = {
        "data": name,
        "examples": len(pairs),
        "loss": _loss(bundle, sources, references, prefix, truncate),
    }
    result |= scores.score(outputs, references, tokenizer)
    result["exact_match"] = float(
        np.mean([a == b for a, b in zip(outputs, references, strict=True)])
    )
    if options.against is not None:
        if not TASK.fits(options.against.config):
            raise UserError("The model to compare against does not translate.")
        theirs = _prefix_of_rival(options.against.usage, bundle.usage, prefix)
        others = _best(options.against, sources, options.decode, theirs, truncate)
        result |= scores.compare(outputs, others, references, tokenizer)
    return result


def _prefix_of_rival(rival: Usage, own: Usage, given: str) -> str:
    """A model that was trained with no prefix gets one only if the user asks for it."""
    was_trained_here, was_asked_for = rival.longest is not None, given != own.prefix
    return rival.prefix or (given if was_asked_for or not was_trained_here else "")


def _best(
    bundle: Bundle,
    sources: Sequence[str],
    decode: DecodeConfig,
    prefix: str | None = None,
    truncate: bool = False,
) -> list[str]:
    found = translate(bundle, sources, decode, prefix=prefix, truncate=truncate)
    return [best[0].text for best in found]


def _loss(
    bundle: Bundle, sources: Sequence[str], targets: Sequence[str], prefix: str, truncate: bool
) -> float | None:
    tokenizer, limit = bundle.vocabulary, bundle.config.max_length
    sides = [encode_side(tokenizer, sources, prefix=prefix), encode_side(tokenizer, targets)]
    lengths = np.maximum(sides[0].lengths, sides[1].lengths)
    has_both = np.array([all(pair) for pair in zip(sources, targets, strict=True)])
    keep = np.flatnonzero(((lengths <= limit) | truncate) & has_both)
    if len(keep) < len(lengths):
        log.warning(
            f"Pairs left out of the loss for a blank side or over {limit} tokens: "
            f"{len(lengths) - len(keep):,}. BLEU and chrF cover them all."
        )
    if not len(keep):
        return None
    rows = pack(sides, min(limit, round_up(int(lengths[keep].max()), 64)), keep, truncate)
    return mean_loss(bundle, as_split(rows, tokenizer.start_id))


TASK = Task(
    ("encoder_decoder", "recurrent"),
    FIELDS,
    prepare,
    evaluate,
    scores=("bleu", "chrf"),
    compares=True,
)

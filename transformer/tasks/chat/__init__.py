"""Chat: conversations in, a decoder that replies and then stops out."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator

from transformer.bundle import Bundle
from transformer.config import DataConfig, RunConfig
from transformer.data.corpus import prepare as prepare_corpus
from transformer.data.corpus import suitable_row_length
from transformer.data.encoding import fit_tokenizer
from transformer.data.holdout import read_splits
from transformer.data.packing import Ragged, pack
from transformer.data.sources import open_split
from transformer.data.texts import Texts
from transformer.data.tokenizers import Tokenizer
from transformer.errors import UserError
from transformer.report import log
from transformer.tasks.base import (
    Evaluation,
    Prepared,
    Scores,
    Task,
    evaluation_examples,
    scored_examples,
    total_loss,
)
from transformer.tasks.buckets import round_up
from transformer.tasks.chat import examples
from transformer.tasks.chat.conversation import Conversation
from transformer.tasks.chat.templates import PLAIN_TEMPLATE
from transformer.tasks.language_model import common

FIELDS = ("messages",)
ROW_LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096)
SAMPLES, SAMPLE_TOKENS = 2, 60


def prepare(config: RunConfig, parent: Bundle | None) -> Prepared:
    """Packs the conversations, as the model's template writes them."""
    data, train = config.data, read_splits(config.data, FIELDS).train
    longest = _longest(config.model.max_length, data.row_length)
    tokenizer = parent.vocabulary if parent else _new_tokenizer(config, train)
    if tokenizer.chat_template is None:
        log.info("The model has no chat template, so it learns a plain one.")
        tokenizer = tokenizer.with_chat_template(PLAIN_TEMPLATE)
    encode = functools.partial(examples.tokenise, tokenizer, longest=longest)
    if data.row_length is None:
        suitable = suitable_row_length(encode(train)[0].lengths, ROW_LENGTHS)
        data = dataclasses.replace(data, row_length=min(suitable, longest))
    corpus = prepare_corpus(data, tokenizer, FIELDS, longest=longest, encode=encode)

    def samples(bundle: Bundle) -> str:
        shown = []
        for text in itertools.islice(examples.stored(corpus.splits.valid), SAMPLES):
            turns = json.loads(text)
            asked = next((n for n, turn in enumerate(turns) if turn["role"] == "user"), 0)
            question = turns[asked]["content"]
            options = {"temperature": 0, "max_new_tokens": SAMPLE_TOKENS}
            try:
                reply = Conversation(bundle, None, turns[:asked], **options).send(question)
            except UserError:  # It is too long, as the summary of the data has said.
                continue
            shown.append(f"  user:      {question}\n  assistant: {reply}")
        return "\n\n".join(shown)

    splits = examples.as_split(corpus.train), examples.as_split(corpus.valid)
    return common.prepared(corpus, parent, *splits, samples)


def evaluate(bundle: Bundle, options: Evaluation) -> Scores:
    """The loss and perplexity of the assistant's turns."""
    name, found = evaluation_examples(options.data, FIELDS)
    longest = _longest(bundle.config.max_length, options.data.row_length)
    labelled = examples.labelled(
        bundle.vocabulary,
        (text for (text,) in found),
        lambda number: f"{name}, conversation {number + 1:,}",
        longest,
    )
    sides = [Ragged.from_lists(side) for side in zip(*labelled, strict=True)]
    lengths = sides[0].lengths
    keep = scored_examples(lengths, longest, options.data.truncate, name)
    length = min(longest, round_up(int(lengths[keep].max()), ROW_LENGTHS[0]))
    split = examples.as_split(pack(sides, length, keep, options.data.truncate))
    scores = common.loss_scores(*total_loss(bundle, split))
    return {"data": name, "conversations": len(keep)} | scores


def _can_score(bundle: Bundle, data: DataConfig) -> bool:
    """Whether the model has a template, and the test files have a column of messages."""
    try:
        return (
            bool(bundle.vocabulary.chat_template) and open_split(data, "test", FIELDS) is not None
        )
    except UserError:
        return False


def _longest(max_length: int, row_length: int | None) -> int:
    """A huge context is used only as far as `data.row_length` asks for it."""
    return min(max_length, max(ROW_LENGTHS[-1], row_length or 0))


def _new_tokenizer(config: RunConfig, train: Texts) -> Tokenizer:
    """One that is trained on what is said, and not on the JSON around it."""

    def said() -> Iterator[str]:
        conversations = examples.parse(examples.stored(train), train.where)
        return (
            f"{turn['role'].capitalize()}:\n{turn['content']}\n\n"
            for turns in conversations
            for turn in turns
        )

    return fit_tokenizer(config.tokenizer, train, FIELDS, read=said)


TASK = Task(("decoder",), FIELDS, prepare, evaluate, has_outputs=False, recognises=_can_score)

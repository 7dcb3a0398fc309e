"""A conversation with a model, which reads each token of it only once."""

import bisect
from collections.abc import Generator, Sequence
from typing import Any

from transformer.bundle import Bundle
from transformer.errors import UserError
from transformer.report import log
from transformer.tasks import generation
from transformer.tasks.chat.templates import Message, Template, checked, shared_length
from transformer.tasks.generation.drafts import Completion, Draft, Options
from transformer.tasks.generation.writer import Writer, context

REPLY_TOKENS = 1024


class Conversation:
    """`send` and `stream` each take one message from the user, and add it and its reply."""

    def __init__(
        self,
        bundle: Bundle,
        system: str | None = None,
        messages: Sequence[Message] = (),
        **given: Any,
    ) -> None:
        opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages = checked(opening) + checked(messages)
        """Every turn so far, as a role and a content."""
        self.dropped = 0
        """How many of the oldest turns the model no longer sees. It keeps the system's."""
        self._options = Options.of(given, max_new_tokens=REPLY_TOKENS)
        self._tokenizer, self._context = bundle.vocabulary, context(bundle)
        self._template = Template(self._tokenizer)
        self._writer = Writer(bundle, coarse=True)
        self._cached: list[int] = []
        self._work: Generator[None, None, None] | None = None

    def send(self, text: str) -> Completion:
        """The assistant's reply."""
        draft, work = self._begin(text, streaming=False)
        for _ in work:
            pass
        return draft.result()

    def stream(self, text: str) -> generation.Stream:
        """The reply in pieces. One that is not read to its end counts as far as it got."""
        return generation.Stream(*self._begin(text, streaming=True))

    def reset(self) -> None:
        """Forgets every turn but the system's."""
        self._close()
        self.messages, self.dropped = _split(self.messages)[0], 0

    def _close(self) -> None:
        if self._work is not None:
            self._work.close()

    def _begin(self, text: str, streaming: bool) -> tuple[Draft, Generator[None, None, None]]:
        self._close()
        messages = checked([*self.messages, {"role": "user", "content": text}])
        [seed] = generation.seeds(self._options, 1)
        draft = Draft(self._tokenizer, self._fit(messages), self._options, seed, continues=False)
        reply = {"role": "assistant", "content": ""}
        self.messages = [*messages, reply]
        self._work = self._answer(draft, reply, streaming)
        return draft, self._work

    def _answer(self, draft: Draft, reply: Message, streaming: bool) -> Generator[None, None, None]:
        if not draft.wanted:
            return
        # The template may write an old turn otherwise than the model did, so compare the ids.
        known = 0 if self._writer.is_empty else shared_length(self._cached, draft.window[:-1])
        self._cached = []
        self._writer.read([draft], known)
        for _ in self._writer.write([draft], self._options, streaming):
            self._cached, reply["content"] = draft.window[:-1], "".join(draft.pieces)
            yield
        draft.finish("context full")
        reply["content"] = "".join(draft.pieces)
        yield

    def _fit(self, messages: list[Message]) -> list[int]:
        """The ids that ask for a reply, without as many old turns as leave no room for one."""
        system, turns = _split(messages)

        def ids(first: int) -> list[int]:
            return self._template.encode(system + turns[first:], reply=True)

        starts = [n for n, turn in enumerate(turns) if turn["role"] == "user" and n > self.dropped]
        first = min(self.dropped, len(turns) - 1)
        prompt = ids(first)
        reserved = max(1, min(self._options.max_new_tokens, self._context // 4))
        if len(prompt) + reserved > self._context and starts:
            # What is left must be read again, so make room for several turns at once.
            place = bisect.bisect(starts, False, key=lambda n: len(ids(n)) <= self._context // 2)
            first = starts[min(place, len(starts) - 1)]
            prompt = ids(first)
        if len(prompt) >= self._context:
            raise UserError(
                f"This message makes a prompt of {len(prompt):,} tokens, and the model takes "
                f"{self._context:,} with its reply. Shorten it."
            )
        if first > self.dropped:
            log.warning(
                f"Dropped the {first - self.dropped:,} oldest turns, to fit the model's context of "
                f"{self._context:,} tokens."
            )
        self.dropped = first
        return prompt


def _split(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system's opening turns, and the rest."""
    count = next((n for n, turn in enumerate(messages) if turn["role"] != "system"), len(messages))
    return messages[:count], messages[count:]

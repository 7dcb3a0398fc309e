"""One prompt's continuation while it is written, and the options that shape it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from transformer import limits
from transformer.config import loading
from transformer.data.tokenizers import TextStream, Tokenizer
from transformer.decoding.sampling import NO_TOKEN
from transformer.errors import UserError

Reason = Literal["end token", "stop string", "token limit", "context full"]

_CONTEXT_TOKENS = 64


@dataclass(frozen=True)
class Options:
    """How text is generated. `transformer.decoding.sampling.Sampling` explains the middle four."""

    max_new_tokens: Annotated[int, Meta(ge=0, le=limits.NEW_TOKENS)] = 256
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.8
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    stop: str | tuple[str, ...] = ()
    """The text ends before the first of these."""
    seed: Annotated[int, Meta(ge=0)] | None = None
    slide: bool = True
    """When the context is full, read its latest part again and go on, instead of stopping."""

    @classmethod
    def of(cls, given: dict[str, Any], **defaults: Any) -> "Options":
        """Checks a caller's options. One that is None takes its default."""
        chosen = {key: value for key, value in given.items() if value is not None}
        options = loading.build(defaults | chosen, cls)
        if "" in options.stops:
            raise UserError("A stop string cannot be empty.")
        return options

    @property
    def stops(self) -> tuple[str, ...]:
        """`stop`, whether it is one string or several."""
        return (self.stop,) if isinstance(self.stop, str) else self.stop


class Completion(str):
    """Generated text, which also tells how it came to an end."""

    reason: Reason
    tokens: list[int]
    """The ids that the model chose, with the end token if it chose one."""
    slid: bool
    """Whether the text outgrew the context, so that the model lost sight of its beginning."""


class Draft:
    """Turns chosen ids into text, and decides when to stop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        window: Sequence[int],
        options: Options,
        seed: int,
        continues: bool,
    ) -> None:
        """If the text `continues` the window, and is no answer to it, it keeps its first space."""
        self.window = list(window)
        """The tokens that the model sees."""
        self.slid = False
        self.new: list[int] = []
        self.pieces: list[str] = []
        """Text that is final: whole characters, that no stop string can still claim."""
        self.reason: Reason | None = None if options.max_new_tokens else "token limit"
        self._options, self._seed, self._stop_ids = options, seed, tokenizer.stop_ids
        self._stream = TextStream(tokenizer, window[-_CONTEXT_TOKENS:] if continues else ())
        self._held = ""

    @property
    def wanted(self) -> int:
        """How many more tokens it may take."""
        return 0 if self.reason else self._options.max_new_tokens - len(self.new)

    def key(self, source: Sequence[int] = ()) -> np.ndarray:
        """The two words of a random key that follows from the seed and this text alone."""
        identity = repr((self._seed, len(self.new), self.window, list(source)))
        return np.frombuffer(hashlib.sha256(identity.encode()).digest()[:8], "<u4")

    def add(self, tokens: Sequence[int]) -> None:
        """Takes the model's next tokens, up to the one that stops the text."""
        for token in tokens:
            if self.reason:
                return
            if token == NO_TOKEN:
                raise UserError("The model's scores are not finite, so it cannot generate.")
            self.window.append(token)
            self.new.append(token)
            if token in self._stop_ids:
                return self.finish("end token")
            self._write(self._stream.push(token))
            if not self.wanted:
                self.finish("token limit")

    def finish(self, reason: Reason) -> None:
        """Lets go of the text that was held back, unless the text has stopped already."""
        if not self.reason:
            self._write(self._stream.flush())
        if not self.reason:
            self.pieces.append(self._held)
            self.reason = reason

    def result(self) -> Completion:
        """The finished text."""
        assert self.reason is not None
        completion = Completion("".join(self.pieces))
        completion.reason, completion.tokens, completion.slid = self.reason, self.new, self.slid
        return completion

    def _write(self, text: str) -> None:
        held, stops = self._held + text, self._options.stops
        if found := [place for stop in stops if (place := held.find(stop)) >= 0]:
            final, self.reason = min(found), "stop string"
        else:
            begun = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in stops))
            final = next(begun, len(held))
        self.pieces.append(held[:final])
        self._held = held[final:]

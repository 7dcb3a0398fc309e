"""Runs a model for a batch of drafts, in few enough shapes that compilation stays cheap."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from transformer import models, sharding
from transformer.bundle import Bundle
from transformer.config import ModelConfig
from transformer.data.packing import Side, pad
from transformer.decoding.sampling import Sampling, Sequences, sample
from transformer.layers import stack
from transformer.models import decoder
from transformer.ops.cache import Cache
from transformer.params import Params, count
from transformer.tasks.buckets import round_up
from transformer.tasks.generation.drafts import Draft, Options

HEADROOM = 128
"""A cache is made with room for this many new tokens, and doubles when it is full."""
STEPS_BETWEEN_STOP_CHECKS = 8
WEIGHTS_BETWEEN_PIECES = 600_000_000
"""A CPU reads so many in under a tenth of a second."""


def reads_a_source(bundle: Bundle) -> bool:
    """Whether the model answers a prompt, as an encoder-decoder does, or continues it."""
    return hasattr(models.family(bundle.config), "start")


def context(bundle: Bundle) -> int:
    """The most tokens that a model sees at once: all that it takes, or that it trained on."""
    return min(bundle.usage.longest or bundle.config.max_length, bundle.config.max_length)


class Writer:
    """The decoding state of some rows. `coarse` pads more, so as to compile less often."""

    def __init__(self, bundle: Bundle, rows: int = 1, coarse: bool = False) -> None:
        self._bundle, self._rows, self._context = bundle, rows, context(bundle)
        self._shortest = 64 if coarse or sharding.platform() != "cpu" else 16
        self._state: Any = None
        self._slots = 0

    @property
    def is_empty(self) -> bool:
        """Whether it has no state: nothing was read yet, or a call was interrupted."""
        return self._state is None

    def read(self, drafts: Sequence[Draft], known: int = 0) -> None:
        """Has a decoder read each window but its last token, of which it holds `known` already."""
        slots = self._slots_for(drafts)
        if known:
            self._resize(slots)
        else:
            self._state, self._slots = None, slots
            self._state = self._bundle.run(_empty, np.zeros(self._rows), slots=slots)
        unread = [draft.window[known:-1] if draft.wanted else [] for draft in drafts]
        if known or any(unread):
            batch = self._padded(unread), np.full(self._rows, known, np.int32)
            self._state = self._bundle.run(_prefill, batch, self._hand_over())

    def encode(self, drafts: Sequence[Draft], sources: Sequence[Sequence[int]]) -> None:
        """Has an encoder-decoder read a source for each draft."""
        self._slots = self._slots_for(drafts)
        self._state = self._bundle.run(_start, self._padded(sources), slots=self._slots)

    def write(
        self,
        drafts: Sequence[Draft],
        options: Options,
        streaming: bool,
        sources: Sequence[Sequence[int]] | None = None,
    ) -> Iterator[None]:
        """Extends each draft until it stops or fills the context. Yields whenever they grew."""
        tokenizer = self._bundle.vocabulary
        settings = {"stop_ids": tokenizer.stop_ids, "vocab": tokenizer.vocab_size}
        sampling = Sampling(
            np.float32(options.temperature),
            np.int32(options.top_k),
            np.float32(options.top_p),
            np.float32(options.repetition_penalty),
        )
        pace = self._pace(options, streaming)
        keys = np.zeros((self._rows, 2), np.uint32)
        keys[: len(drafts)] = [d.key(sources[n] if sources else ()) for n, d in enumerate(drafts)]

        while growing := [d for d in drafts if d.wanted and len(d.window) < self._context]:
            longest = max(len(draft.window) for draft in growing)
            if longest >= self._slots:
                self._resize(self._slots_for(growing))
            windows = [draft.window if draft in growing else [] for draft in drafts]
            side = pad(windows + [[]] * (self._rows - len(drafts)), self._slots)
            lengths = side.segment_ids.sum(1, dtype=np.int32)
            limits = lengths.copy()
            limits[: len(drafts)] += [d.wanted * (d in growing) for d in drafts]
            batch = Sequences(side.tokens, lengths, lengths == 0), limits, keys
            # All rows pause before any outgrows the cache, so that all can go on in a larger one.
            steps = np.int32(min(pace, self._slots - longest))
            written, self._state = self._bundle.run(
                _sample, batch, self._hand_over(), sampling, steps, **settings
            )
            tokens, ends, _ = sharding.fetch(written)
            for row, draft in enumerate(drafts):
                draft.add(tokens[row, lengths[row] : ends[row]].tolist())
            yield

    def _pace(self, options: Options, streaming: bool) -> int:
        """The most tokens in one call. A stream takes several where the wait is not felt."""
        if not streaming:
            return STEPS_BETWEEN_STOP_CHECKS if options.stops else self._context
        if sharding.platform() != "cpu":
            return 4
        return max(1, min(WEIGHTS_BETWEEN_PIECES // count(self._bundle.params), 4))

    def _slots_for(self, drafts: Sequence[Draft]) -> int:
        needed = max(len(d.window) + min(d.wanted, HEADROOM) for d in drafts if d.wanted)
        return min(round_up(needed, 8 * self._shortest), self._context)

    def _padded(self, sequences: Sequence[Sequence[int]]) -> Side:
        length = round_up(max(map(len, sequences)), self._shortest)
        filler: list[Sequence[int]] = [[]] * (self._rows - len(sequences))
        return pad([*sequences, *filler], min(length, self._bundle.config.max_length))

    def _resize(self, slots: int) -> None:
        if slots != self._slots:
            self._state = self._bundle.run(_resized, (), self._hand_over(), slots=slots)
            self._slots = slots

    def _hand_over(self) -> Any:
        """The state, for a call that consumes it. If that is interrupted, none is left behind."""
        state, self._state = self._state, None
        return state


def _laid_out(state: Any, slots: int | None = None) -> Any:
    """Each cache in a state, at this size, and split the same way after every call."""

    def split(x: jax.Array) -> jax.Array:
        return sharding.constrain(x, "batch", "heads" if x.ndim == 4 else None)

    def lay_out(part: Any) -> Any:
        if not isinstance(part, Cache):
            return part
        return jax.tree.map(split, part if slots is None else part.resized(slots))

    return jax.tree.map(lay_out, state, is_leaf=lambda part: isinstance(part, Cache))


@functools.partial(jax.jit, static_argnames="slots")
def _resized(_: Params, config: ModelConfig, batch: Any, state: Any, slots: int) -> Any:
    return _laid_out(state, slots)


@functools.partial(jax.jit, static_argnames="slots")
def _empty(_: Params, config: ModelConfig, rows: jax.Array, slots: int) -> Cache:
    return _laid_out(stack.empty_cache(config, len(rows), slots))


@functools.partial(jax.jit, donate_argnames="cache")
def _prefill(params: Params, config: ModelConfig, batch: Any, cache: Cache) -> Cache:
    side, known = batch
    # Slots past `filled` are hidden until they are written, so this forgets what follows.
    cache = cache.replace(filled=known)
    return _laid_out(decoder.decode(params, config, *side, cache=cache).cache)


@functools.partial(jax.jit, static_argnames="slots")
def _start(params: Params, config: ModelConfig, source: Any, slots: int) -> Any:
    state = models.family(config).start(params, config, *source, config.max_length, 1)
    return _laid_out(state, slots)


@functools.partial(jax.jit, static_argnames=("stop_ids", "vocab"), donate_argnames="state")
def _sample(
    params: Params,
    config: ModelConfig,
    batch: Any,
    state: Any,
    sampling: Sampling,
    steps: jax.Array,
    stop_ids: tuple[int, ...],
    vocab: int,
) -> tuple[Sequences, Any]:
    def step(state: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
        logits, state = models.family(config).step(params, config, state, tokens)
        return logits[..., :vocab], state  # A table may have more rows than there are tokens.

    sequences, limits, words = batch
    keys = jax.random.wrap_key_data(words, impl="threefry2x32")
    sequences, state = sample(
        step, state, sequences, limits, keys, sampling, stop_ids=stop_ids, steps=steps
    )
    return sequences, _laid_out(state)

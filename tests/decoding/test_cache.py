import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer
from tests import tiny
from tests.own_attention import LearnedBias, everywhere, sliding_window
from tests.tiny import strict_ranks  # noqa: F401
from transformer.layers import embedding, stack
from transformer.models import decoder, encoder_decoder

VARIANTS = {
    "sinusoidal": {"norm_position": "after"},
    "learned": {"positions": "learned", "tie_embeddings": False},
    "rotary grouped": {"positions": "rotary", "key_value_heads": 2, "norm": "rms"},
    "relative": {"positions": "relative", "relative_buckets": 8, "key_value_heads": 1},
    "sliding window": {"positions": "none"} | everywhere(sliding_window),
    "learned bias": {"positions": "rotary"} | everywhere(LearnedBias()),
}
SEEDS = st.integers(0, 2**16)
START = jax.jit(encoder_decoder.start, static_argnums=(4, 5))
STEP, REORDER = jax.jit(encoder_decoder.step), jax.jit(encoder_decoder.reorder)


@jax.jit
def feed(params, config, cache, tokens, real):
    hidden, cache, _ = transformer.decode(params, config, tokens, real, cache=cache)
    return embedding.logits(params, config, hidden), cache


@pytest.mark.parametrize("variant", VARIANTS)
@given(seed=SEEDS)
def test_unequal_prompts_fed_in_uneven_pieces_equal_one_pass(variant, seed):
    config = tiny.config(family="decoder", decoder_layers=2, **VARIANTS[variant])
    params, tokens = tiny.params(config, seed), tiny.tokens(seed, 3, 12)
    expected = np.asarray(tiny.logits(params, config, {"tokens": tokens}))
    cache, done = stack.empty_cache(config, 3, 12), np.zeros((3, 1), int)
    # Padding falls anywhere in a piece: on the left, on the right, or all over.
    for real in np.random.default_rng(seed).integers(2, size=(3, 3, 4)):
        at = np.arange(3)[:, None], np.maximum(done + real.cumsum(1) - 1, 0)
        logits, cache = feed(params, config, cache, tokens[at], real)
        tiny.assert_close(np.asarray(logits)[real == 1], expected[at][real == 1], 1e-4)
        done += real.sum(1, keepdims=True)


@pytest.mark.parametrize("variant", VARIANTS)
@given(seed=SEEDS)
def test_reordered_beams_equal_full_passes_over_their_histories(variant, seed):
    config, random = tiny.config(**VARIANTS[variant]), np.random.default_rng(seed)
    params, rows, beams, steps = tiny.params(config, seed), 2, 3, 5
    sources = tiny.tokens(seed, rows, 6), tiny.segments(random.integers(1, 7, (rows, 1)), 6)
    batch = {"source_tokens": sources[0], "source_segments": sources[1]}
    batch = jax.tree.map(lambda x: x.repeat(beams, axis=0), batch)
    state = START(params, config, *sources, steps, beams)
    history = np.zeros((rows, beams, steps), np.int32)
    for time in range(steps):
        history[:, :, time] = random.integers(tiny.VOCAB, size=(rows, beams))
        logits, state = STEP(params, config, state, history[:, :, time])
        whole = tiny.logits(params, config, batch | {"target_tokens": history.reshape(-1, steps)})
        tiny.assert_close(logits, np.asarray(whole)[:, time].reshape(rows, beams, -1), 1e-4)
        parents = random.integers(beams, size=(rows, beams))
        state, history = REORDER(state, parents), history[np.arange(rows)[:, None], parents]


def test_beams_that_share_a_past_run_on_in_the_slots_of_those_that_died():
    config, steps = tiny.config(positions="rotary"), 7
    params, source, tokens = tiny.params(config), tiny.tokens(0, 1, 4), tiny.tokens(1, steps, 1, 3)
    roomy, tight = (START(params, config, source, None, length, 3) for length in (steps, 3))
    for time in range(steps):
        assert encoder_decoder.length_needed(tight).tolist() == [-(-(time + 3) // 3)]
        expected, roomy = STEP(params, config, roomy, tokens[time])
        logits, tight = STEP(params, config, tight, tokens[time])
        tiny.assert_close(logits, expected)
        roomy, tight = (REORDER(state, np.zeros((1, 3), int)) for state in (roomy, tight))
    assert encoder_decoder.length_needed(tight).tolist() == [4]
    assert np.isnan(STEP(params, config, tight, tokens[0])[0]).all(2).tolist() == [[0, 0, 1]]


def test_an_exact_fit_works_and_a_full_cache_is_never_overwritten():
    config = tiny.config(family="decoder")
    params, tokens, step = tiny.params(config), tiny.tokens(0, 1, 16), jax.jit(decoder.step)
    _, cache = step(params, config, stack.empty_cache(config, 1, 16), tokens[:, :12])
    logits, cache = step(params, config, cache, tokens[:, 12:])
    tiny.assert_close(logits, np.asarray(tiny.logits(params, config, {"tokens": tokens}))[:, 12:])
    with pytest.raises(transformer.UserError, match="Cache slot 16 is out of range"):
        decoder.step(params, config, cache, tokens[:, :1])
    logits, after = step(params, config, cache, tokens[:, :4])
    tiny.assert_close(after.layers, cache.layers, 0)
    assert np.isnan(logits).all()

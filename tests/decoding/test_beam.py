import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import beam_search, greedy_search
from transformer.decoding import beam
from transformer.models import encoder_decoder

END, START, LENGTH = 0, 1, 5
IDS = {"length": LENGTH, "start_id": START, "end_id": END}
SEEDS = st.integers(0, 2**16)


def toy_step(table, state, last):
    """Logits from `table[time, token before last, last token]`, so the state matters."""
    time, before = state
    return table[time, before, last], (time + 1, last)


@functools.partial(
    jax.jit, static_argnames=("beams", "n_best", "early_stopping", "banned_ids", "blank_ids")
)
def search(table, limits, *, beams, **options):
    def reorder(state, parents):
        return state[0], jnp.take_along_axis(state[1], parents, axis=1)

    state = 0, jnp.full((len(limits), beams), START, jnp.int32)
    step = functools.partial(toy_step, table)
    return beam_search(step, reorder, state, limits, beams=beams, **IDS, **options)


def outputs(found, row=0):
    tokens, lengths, scores = (np.asarray(x)[row] for x in found)
    return [tuple(x[:n]) for x, n, s in zip(tokens, lengths, scores, strict=True) if s > -np.inf]


def brute_force(table, limit, penalty):
    """Every output that fits, with its score, best first."""
    table = table - np.log(np.exp(table).sum(-1, keepdims=True))
    scores = {}
    for size in range(1, limit):
        for words in itertools.product(range(1, table.shape[-1]), repeat=size):
            path = (START, START, *words, END)
            total = sum(table[time, *path[time : time + 3]] for time in range(size + 1))
            scores[words] = total / (size + 1) ** penalty
    return sorted(scores.items(), key=lambda item: -item[1])


@given(SEEDS, st.sampled_from([0.0, 0.6, 1.0, 2.0]))
def test_a_wide_beam_equals_brute_force_within_each_sentence_s_limit(seed, penalty):
    table, limits = 2 * tiny.normal(seed, LENGTH, 3, 3, 3), np.array([5, 2, 0, 4, 1])
    found = search(table, limits, beams=24, n_best=3, length_penalty=penalty)
    for row, limit in enumerate(limits):
        best = brute_force(table, limit, penalty)[:3]
        assert outputs(found, row) == [words for words, _ in best]
        scores = np.asarray(found.scores)[row, : len(best)]
        np.testing.assert_allclose(scores, [score for _, score in best], 1e-4, 1e-5)


@given(SEEDS)
def test_greedy_search_takes_the_likeliest_token_until_the_end(seed):
    table, path = tiny.normal(seed, LENGTH, 3, 3, 3), [START, START]
    table[0, :, :, END] = -9
    while len(path) <= LENGTH and (token := table[len(path) - 2, *path[-2:]].argmax()) != END:
        path.append(token)
    assert outputs(greedy(table)) == [tuple(path[2:])]


@jax.jit
def greedy(table):
    state = 0, jnp.full((1, 1), START, jnp.int32)
    return greedy_search(functools.partial(toy_step, table), state, np.array([LENGTH]), **IDS)


def by_time(*probabilities):
    return np.broadcast_to(np.log(np.float32(probabilities))[:, None, None], (LENGTH, 3, 3, 3))


@pytest.mark.parametrize("beams", [1, 2])
def test_the_output_is_not_empty_even_where_ending_at_once_wins(beams):
    table = by_time(*[(0.97, 0.01, 0.02)] * LENGTH)
    assert outputs(search(table, np.array([LENGTH]), beams=beams)) == [(2,)]


@pytest.mark.parametrize(("penalty", "best"), [(0.0, (2,)), (1.0, (2, 2, 2, 2))])
def test_a_long_candidate_that_wins_only_after_the_penalty_is_found(penalty, best):
    word, end = (0.01, 0.01, 0.98), (0.98, 0.01, 0.01)
    table = by_time(word, (0.6, 0.01, 0.39), word, word, end)
    assert outputs(search(table, np.array([LENGTH]), beams=2, length_penalty=penalty)) == [best]


@pytest.mark.parametrize(("early", "best"), [(True, (2,)), (False, (2, 2, 2, 2))])
def test_early_stopping_ends_the_search_once_a_beam_of_outputs_has_ended(early, best):
    word, end = (0.01, 0.01, 0.98), (0.98, 0.01, 0.01)
    table = by_time(word, (0.6, 0.01, 0.39), (0.1, 0.01, 0.89), word, end)
    assert outputs(search(table, np.array([LENGTH]), beams=2, early_stopping=early)) == [best]


def test_banned_tokens_never_appear_but_the_end_token_always_may():
    table, limits = by_time(*[(0.01, 0.09, 0.9)] * LENGTH), np.array([4])
    assert outputs(search(table, limits, beams=1, banned_ids=(END, 2))) == [(1, 1, 1)]


def test_an_output_that_opens_with_a_blank_goes_on_with_a_word():
    table = by_time((0.01, 0.09, 0.9), *[(0.6, 0.1, 0.3)] * (LENGTH - 1))
    assert outputs(search(table, np.array([4]), beams=1, blank_ids=(2,))) == [(2, 1)]


@pytest.mark.parametrize("vocab", [5, 64, 1000])
def test_the_search_by_blocks_equals_a_full_sort(vocab):
    logits, offsets = tiny.normal(0, 4, 3, vocab), tiny.normal(1, 4, 3)
    banned, blank = (2, vocab - 2), (3, vocab // 2 + 2)
    rules = beam.Rules(START, END, beams=3, banned_ids=banned, blank_ids=blank)
    logits[..., [END, *banned, *blank]] += 3
    state = beam.begin(None, np.full(4, LENGTH), LENGTH, rules)._replace(
        log_probabilities=offsets, time=np.arange(4), last=np.tile([1, 3, 1], (4, 1))
    )
    found = jax.jit(beam._best_extensions, static_argnums=(2, 3))(logits, state, rules, 6)
    totals = np.array(jax.nn.log_softmax(logits)) + offsets[..., None]
    totals[..., banned] = totals[0, :, END] = totals[1, 1, [END, *blank]] = -np.inf
    order = np.argsort(-totals.reshape(4, -1))[:, :6]
    best = np.take_along_axis(totals.reshape(4, -1), order, 1)
    tiny.assert_close(found[:3], (best, *np.divmod(order, vocab)))
    np.testing.assert_allclose(found[3], totals[..., END], atol=1e-5)


@jax.jit
def translate(params, tokens, segments, limits):
    config = tiny.config(tie_embeddings=False)
    state = encoder_decoder.start(params, config, tokens, segments, LENGTH, 3)
    step = functools.partial(encoder_decoder.step, params, config)
    return beam_search(step, encoder_decoder.reorder, state, limits, beams=3, n_best=2, **IDS)


@given(SEEDS)
def test_a_sentence_gives_the_same_alone_beside_a_long_one_and_in_reverse(seed):
    params = tiny.params(tiny.config(tie_embeddings=False), seed)
    tokens, segments, limits = tiny.tokens(seed, 2, 9), tiny.segments([(2,), (9,)], 9), np.r_[3, 5]
    together = jax.device_get(translate(params, tokens, segments, limits))
    reverse = translate(params, tokens[::-1], segments[::-1], limits[::-1])
    alone = translate(params, tokens[:1, :2], segments[:1, :2], limits[:1])
    tiny.assert_close(reverse, jax.tree.map(lambda x: x[::-1], together))
    tiny.assert_close(alone, jax.tree.map(lambda x: x[:1], together))


def test_a_cheap_loop_after_a_finished_sentence_does_not_win():
    word, end, loop = (0.05, 0.35, 0.6), (0.98, 0.001, 0.019), (0.001, 0.001, 0.998)
    table = np.log(np.float32([word, end, *[loop] * 97, end]))
    assert table[np.arange(100), [2] * 99 + [END]].mean() > (table[0, 2] + table[1, END]) / 2

    def step(time, _):
        return jnp.broadcast_to(jnp.asarray(table)[time], (1, 4, 3)), time + 1

    ids = IDS | {"length": 100}
    found = beam_search(step, lambda time, _: time, 0, np.array([100]), beams=4, **ids)
    assert outputs(found) == [(2,)]

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import Sampling, Sequences, sample
from transformer.decoding import sampling

VOCAB, ROOM, END = 6, 12, 0
DRAWS = 4000
PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.0, 0.15])
keep_top = jax.jit(sampling._keep_top)
choose = jax.jit(sampling.choose)


def settings(temperature=1.0, top_k=0, top_p=1.0, penalty=1.0):
    return Sampling(float(temperature), top_k, float(top_p), float(penalty))


@jax.jit
def run(table, time, sequences, limits, seeds, options, steps):
    """Logits come from `table[time, last token]`, so the state matters."""

    def step(time, last):
        return table[time, last], time + 1

    keys = jax.vmap(jax.random.key)(seeds)
    return sample(step, time, sequences, limits, keys, options, stop_ids=[END], steps=steps)


def begin(*prompts):
    tokens = np.array([[*prompt, *[0] * (ROOM - len(prompt))] for prompt in prompts], np.int32)
    return Sequences(tokens, np.array(list(map(len, prompts)), np.int32), np.zeros(2, bool))


def write(table, prompts, limits=(ROOM, ROOM), seeds=(0, 1), **options):
    first = begin(*prompts)
    return rows(run(table, 0, first, np.array(limits), np.array(seeds), settings(**options), 99)[0])


def rows(sequences):
    return [row[:n].tolist() for row, n in zip(*map(np.asarray, sequences[:2]), strict=True)]


def endless(seed):
    table = tiny.normal(seed, ROOM, VOCAB, VOCAB)
    table[:, :, END] = -np.inf
    return table


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0, 0.15]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.6}, [0, 0.4, 0, 0.3, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(options, weights):
    logits = jnp.log(np.tile(PROBABILITIES, (DRAWS, 1)))
    chosen = choose(logits, jax.random.split(jax.random.key(0), DRAWS), settings(**options))
    shares = np.bincount(chosen, minlength=VOCAB) / DRAWS
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.025)
    assert ((shares > 0) == (np.array(weights) > 0)).all()


@given(st.integers(0, 2**16), st.integers(1, 300))
def test_the_cut_without_a_sort_is_the_cut_of_a_sort(seed, count):
    logits = np.round(tiny.normal(seed, 3, 300) * 5, 1)  # With ties.
    logits -= logits.max(1, keepdims=True)
    kept = np.isfinite(keep_top(logits, np.ones_like(logits), count))
    assert (kept == (logits >= np.sort(logits)[:, -count, None])).all()


def test_each_row_stops_at_its_own_limit_or_its_room_and_keeps_its_prompt():
    first, second = write(endless(0), [[1, 2, 3], [4]], limits=(5, 99))
    assert (first[:3], len(first)) == ([1, 2, 3], 5)
    assert (second[:1], len(second)) == ([4], ROOM)


def test_a_stop_id_ends_only_its_own_row():
    table = np.zeros((ROOM, VOCAB, VOCAB), np.float32)
    table[:, 1, 2] = table[:, 2, END] = table[:, 3, 3] = 1
    assert write(table, [[1], [3]], temperature=0) == [[1, 2, END], [3] * ROOM]


def test_a_row_does_not_depend_on_its_neighbour():
    alone = write(endless(1), [[1, 2], [3]], limits=(ROOM, 0), seeds=(7, 8))[0]
    assert write(endless(1), [[5, 4, 3], [1, 2]], seeds=(9, 7))[1] == alone
    assert write(endless(1), [[1, 2], [1, 2]], seeds=(7, 8))[1] != alone


def test_a_few_steps_at_a_time_equal_one_run():
    time, sequences, limits = 0, begin([1, 2], [3]), np.array([9, ROOM])
    for _ in range(4):
        sequences, time = run(endless(2), time, sequences, limits, np.arange(2), settings(), 3)
    assert rows(sequences) == write(endless(2), [[1, 2], [3]], limits)


def test_the_repetition_penalty_lowers_prompt_and_new_tokens_of_either_sign():
    table = np.tile(np.float32([-9, 2, 1.5, -1, -1.5, -9]), (ROOM, VOCAB, 1))
    assert write(table, [[1], [5]], (4, 4), temperature=0, penalty=2) == [
        [1, 2, 1, 1],
        [5, 1, 2, 1],
    ]
    table[:, :, 1:3] = -9
    assert write(table, [[3], [5]], (3, 3), temperature=0, penalty=2) == [[3, 4, 3], [5, 3, 4]]


def test_logits_that_are_not_finite_give_no_token():
    table = endless(3)
    table[:, 1, 2] = np.nan
    assert write(table, [[1], [2]], (ROOM, 0))[0] == [1, sampling.NO_TOKEN]


def test_choices_are_those_of_argmax_and_categorical_with_ties_and_hidden_tokens():
    logits = np.random.default_rng(0).integers(0, 4, (64, 300)).astype(np.float32)
    logits[:, ::3] = -np.inf
    keys = jax.random.split(jax.random.key(0), len(logits))
    np.testing.assert_array_equal(choose(logits, keys, Sampling(0.0)), logits.argmax(1))
    drawn = jax.vmap(jax.random.categorical)(keys, logits - 3)
    np.testing.assert_array_equal(choose(logits, keys, Sampling(1.0)), drawn)

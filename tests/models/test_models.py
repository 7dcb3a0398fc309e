import functools

import jax
import numpy as np
import pytest

import transformer
from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import ModelConfig, UserError

GRADIENT = jax.jit(jax.value_and_grad(transformer.loss, has_aux=True))


@pytest.mark.parametrize(("width", "heads", "paper"), [(512, 8, 65e6), (1024, 16, 213e6)])
def test_the_paper_s_models_have_its_sizes(width, heads, paper):
    config = ModelConfig(vocab_size=37_000, width=width, heads=heads, norm_position="after")
    assert transformer.count(transformer.spec(config)) == pytest.approx(paper, rel=0.04)


def test_initial_weights_have_their_spec_s_spread_and_no_two_are_alike():
    config = tiny.config(width=64, mlp_width=64)
    params = jax.device_get(transformer.init(config, jax.random.key(0)))
    pairs = zip(*map(jax.tree.leaves, (transformer.spec(config), params)), strict=True)
    matrices = [(spec, x) for spec, x in pairs if x.ndim == 2]
    for spec, x in matrices:
        assert x.std() == pytest.approx(spec.initializer.deviation, rel=0.1)
    assert len({x[0, 0] for _, x in matrices}) == len(matrices)


@pytest.mark.parametrize(
    "changes",
    [{"positions": name} for name in ("sinusoidal", "learned", "rotary", "relative")]
    + [{"kernel": "blockwise", "key_value_heads": 2, "positions": "relative"}],
    ids=str,
)
def test_a_packed_pair_is_isolated_and_equals_itself_alone(changes):
    config = tiny.config(**changes)
    batch = tiny.batch([(3, 4), (3, 4), (4,)], [(2, 3), (2, 3), (3,)])
    for name, start, size in [("source_tokens", 3, 4), ("target_tokens", 2, 3)]:
        rows = batch[name]
        rows[1, start:] = rows[0, start:]
        rows[2, :size] = rows[0, start : start + size]
    logits = np.asarray(tiny.logits(tiny.params(config), config, batch))
    assert np.abs(logits[0, :2] - logits[1, :2]).max() > 0.1
    tiny.assert_close(logits[1, 2:5], logits[0, 2:5], 1e-6)
    tiny.assert_close(logits[2, :3], logits[0, 2:5])


def test_a_row_of_padding_changes_nothing_and_a_batch_of_it_gives_zeros():
    config = tiny.config()
    params, batch = tiny.params(config), tiny.batch([(3, 2), ()], [(2, 4), ()])
    assert np.isfinite(tiny.logits(params, config, batch)).all()
    twice = GRADIENT(params, config, jax.tree.map(lambda x: x[[0, 0]], batch))
    tiny.assert_close(
        GRADIENT(params, config, batch), jax.tree.map(lambda x: np.asarray(x) / 2, twice)
    )
    nothing = GRADIENT(params, config, tiny.batch([(3,), ()], [(), ()]))
    assert not any(np.asarray(x).any() for x in jax.tree.leaves(nothing))


def test_labels_count_by_their_segment_even_with_the_padding_s_id():
    config, batch = tiny.config(), tiny.batch()
    params = tiny.params(config)
    batch["labels"][:] = 0
    logits = np.asarray(tiny.logits(params, config, batch))[batch["target_segments"] != 0]
    expected = (np.log(np.exp(logits).sum(-1)) - logits[:, 0]).sum()
    tiny.assert_close(GRADIENT(params, config, batch)[0], (expected, 9))


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_the_unit_vector_of_an_empty_row_has_a_finite_gradient(pooling):
    config = tiny.config(family="encoder", pooling=pooling, unit_vectors=True)
    inputs = tiny.tokens(0, 2, 4), tiny.segments([(3,), ()], 4)
    gradient = jax.grad(lambda params: transformer.apply(params, config, *inputs).pooled.sum())
    assert all(
        np.isfinite(x).all() for x in jax.tree.leaves(jax.jit(gradient)(tiny.params(config)))
    )


@pytest.mark.parametrize("token", [-1, tiny.VOCAB])
def test_a_bad_token_id_is_an_error_and_is_never_clamped(token):
    config, batch = tiny.config(), tiny.batch()
    params = tiny.params(config)
    batch["source_tokens"][1, 0] = token
    with pytest.raises(UserError, match=f"Token id {token} is out of range"):
        transformer.apply(params, config, **tiny.inputs(batch))
    assert np.isnan(np.asarray(tiny.logits(params, config, batch))[1, :3]).all()


def test_a_sequence_past_the_learned_positions_is_an_error():
    config = tiny.config(family="decoder", positions="learned")
    trace = functools.partial(jax.eval_shape, transformer.apply, tiny.params(config), config)
    assert trace(tiny.tokens(0, 1, 16)).logits.shape == (1, 16, tiny.VOCAB)
    with pytest.raises(UserError, match="17 tokens exceed the 16 learned positions"):
        trace(tiny.tokens(0, 1, 17))


def test_maps_are_the_softmax_of_the_visible_scores_and_change_no_logit():
    config, batch = tiny.config(positions="relative", key_value_heads=2), tiny.batch()
    params = tiny.params(config)
    run = jax.jit(lambda p: transformer.apply(p, config, **tiny.inputs(batch), return_maps=True))
    output = jax.device_get(run(params))
    tiny.assert_close(output.logits, tiny.logits(params, config, batch))
    assert output.maps["cross"].weights.shape == (1, 2, 4, 6, 7)
    for name in ("encoder", "decoder", "cross"):
        maps = output.maps[name]
        powers = np.exp(maps.scores) * maps.visible[:, :, None]
        tiny.assert_close(maps.weights, powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30))

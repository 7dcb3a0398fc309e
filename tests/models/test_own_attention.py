"""A user's attention in training. Cached decoding with it is in `decoding/test_cache.py`."""

import jax
import numpy as np
import optax
import pytest

import transformer
from tests import tiny
from tests.own_attention import WINDOW, LearnedBias, everywhere, sliding_window
from tests.tiny import strict_ranks  # noqa: F401


def test_a_window_in_each_place_hides_far_keys_there():
    config = tiny.config(**everywhere(sliding_window))
    inputs = tiny.inputs(tiny.batch([(7,)], [(6,)]))
    run = jax.jit(lambda params: transformer.apply(params, config, **inputs, return_maps=True))
    for name, maps in jax.device_get(run(tiny.params(config)).maps).items():
        query, key = np.indices(maps.weights.shape[-2:])
        near = (abs(query - key) <= WINDOW) & ((key <= query) | (name != "decoder"))
        assert ((maps.weights > 0) == near).all(), name


@pytest.mark.parametrize("place", everywhere(None))
def test_a_layer_has_parameters_only_where_it_was_put(place):
    specs = jax.tree.leaves_with_path(transformer.spec(tiny.config(**{place: LearnedBias()})))
    (path,) = [[part.key for part in path] for path, _ in specs if path[-1].key == "table"]
    assert (path[0], path[3]) == {
        "encoder_attention": ("encoder", "attention"),
        "decoder_attention": ("decoder", "attention"),
        "cross_attention": ("decoder", "cross"),
    }[place]


@pytest.mark.parametrize("own", [sliding_window, LearnedBias()])
def test_it_trains_and_a_forced_kernel_does_not_touch_it(own):
    # No CPU can run cuDNN, so any attention that fell to the package would be an error.
    config = tiny.config(kernel="cudnn", attention_dropout=0.1, remat=True, **everywhere(own))
    params = tiny.params(config)
    state, losses = transformer.train_state(params, config, optax.sgd(0.2)), []
    for _ in range(30):
        state, metrics = transformer.train_step(state, tiny.batch())
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0] / 4
    for path, moved in jax.tree.leaves_with_path(jax.tree.map(np.subtract, state.params, params)):
        assert path[-1].key != "table" or np.abs(moved).max() > 1e-3


def test_a_name_must_be_registered_first(monkeypatch):
    config = tiny.config(cross_attention="mine")
    with pytest.raises(transformer.UserError, match=r"ATTENTIONS\['mine'\]"):
        transformer.spec(config)
    monkeypatch.setitem(transformer.ATTENTIONS, "mine", LearnedBias())
    assert transformer.spec(config) == transformer.spec(tiny.config(cross_attention=LearnedBias()))

"""Activations in bfloat16, and weights in that or int8. Each result is close to the exact one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer
from tests import own_attention, runs, tiny
from tests.tasks.encoders import untrained
from transformer import Model, sharding
from transformer.layers import stack
from transformer.models import decoder
from transformer.ops.precision import activation_type

PICTURE = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
VISION = {"family": "vision", "image_size": 4, "patch_size": 2}
WRITERS = {"head": "none", "classes": 0, "token_types": 0}


def words(model):
    [found] = model.predict("the [MASK]", top=3)
    return [word.probability for word in found]


def score(model):
    return model.translate("a", beam=2, n_best=1)[0].score


USES = {
    "vectors": ({}, lambda model: model.embed(["the cat", "a"])),
    "pictures": (VISION, lambda model: model.predict(PICTURE)[0].probability),
    "words": ({"head": "masked_words"}, words),
    "maps": ({}, lambda model: model.attention("cat")["encoder"].weights),
    "search": (WRITERS | {"family": "encoder_decoder"}, score),
    "recurrence": (WRITERS | {"family": "recurrent", "recurrent_attention": "dot"}, score),
    "sampling": (
        WRITERS | {"family": "decoder"},
        lambda model: np.float32(model.generate("the", temperature=0, max_new_tokens=2).tokens),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_results_are_ordinary_floats_near_those_of_float32(name, monkeypatch):
    changes, use = USES[name]
    # A dropout rate of its own, because the mocked platform is no part of JAX's cache key.
    config = untrained.model(dropout=0.123, **changes).config
    params, tokenizer = (
        tiny.params(config),
        None if "image_size" in changes else untrained.tokenizer(),
    )
    monkeypatch.setattr(sharding, "platform", lambda: "gpu")
    with runs.on_devices(1):
        model = Model(params, config, tokenizer)
        exact = Model(params, dataclasses.replace(config, precision="float32"), tokenizer)
        found, expected = np.asarray(use(model)), use(exact)
        assert activation_type(model.running[1].precision) == jnp.bfloat16
    assert found.dtype in (np.float32, np.float64)
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("name", USES)
def test_int8_weights_serve_every_use_and_stay_near_float32(name):
    changes, use = USES[name]
    exact = untrained.model(**changes)
    tokenizer = None if "image_size" in changes else untrained.tokenizer()
    config = dataclasses.replace(exact.config, precision="int8")
    with runs.on_devices(1):
        model = Model(exact.params, config, tokenizer)
        found, expected = use(model), use(Model(exact.params, exact.config, tokenizer))
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert jnp.dtype("int8") in {leaf.dtype for leaf in jax.tree.leaves(model.running[0])}


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_narrow_weights_give_one_result_on_any_mesh_and_export_whole(precision, tmp_path):
    exact = untrained.model("none")
    config, texts = dataclasses.replace(exact.config, precision=precision), ["the cat", "a"]
    with runs.on_devices(1):
        expected = Model(exact.params, config, exact.tokenizer).embed(texts)
    mesh = sharding.make_mesh(fsdp=2, tensor=2)
    placed = jax.device_put(exact.params, sharding.shardings(mesh, transformer.spec(config)))
    model = Model(placed, config, exact.tokenizer)
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-4)
    model.save(tmp_path / "export")
    loaded = transformer.load(tmp_path / "export", precision=precision)
    tiny.assert_close(loaded.params, exact.params, 0)
    assert {type(leaf) for leaf in jax.tree.leaves(loaded.params)} == {np.ndarray}
    np.testing.assert_allclose(loaded.embed(texts), expected, atol=1e-4)


def test_int8_cannot_be_trained_and_leaves_a_users_own_weights_alone():
    config = tiny.config(precision="int8", encoder_attention=own_attention.LearnedBias())
    params = tiny.params(config)
    layer = transformer.narrow_weights(params, config)["encoder"]["layers"]["0"]["attention"]
    assert layer["query"]["weight"].values.dtype == jnp.int8
    tiny.assert_close(layer["own"], params["encoder"]["layers"]["0"]["attention"]["own"], 0)
    with pytest.raises(transformer.UserError, match="int8 is for inference"):
        transformer.train_state(params, config, optax.sgd(1))


@pytest.mark.parametrize("tied", [True, False])
def test_sampling_tells_apart_large_logits_that_bfloat16_would_tie(tied, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda: "gpu")
    config = tiny.config(
        family="decoder", decoder_layers=0, precision="bfloat16", tie_embeddings=tied
    )
    params, table = tiny.params(config), np.zeros((tiny.VOCAB, config.width), np.float32)
    table[:, 0], table[7, 1] = -100, 0.125
    params["decoder"]["output_norm"] = {"scale": np.zeros(16), "bias": np.ones(16)}
    params |= {"embedding": {"weight": table}, "output": {} if tied else {"weight": table.T}}
    params = jax.tree.map(jnp.asarray, params)
    logits, _ = decoder.step(params, config, stack.empty_cache(config, 1, 2), np.array([[3]]))
    assert logits[0, 0].tolist() == [-100] * 7 + [-99.875] + [-100] * 12

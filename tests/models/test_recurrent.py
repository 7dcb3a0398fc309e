"""What is particular to the recurrent family. tests/test_families.py has what all share."""

import jax
import numpy as np
import pytest

import transformer
from tests import tiny
from tests.tiny import assert_close, strict_ranks  # noqa: F401
from transformer.config.loading import read_settings
from transformer.layers import recurrence
from transformer.models import recurrent
from transformer.training import plan

KINDS = [("rnn", "dot"), ("lstm", "additive"), ("gru", "none")]


def model(cell, attention, **changes):
    sizes = {"encoder_layers": 2, "decoder_layers": 2} | changes
    config = tiny.config(family="recurrent", cell=cell, recurrent_attention=attention, **sizes)
    return tiny.params(config), config


@pytest.mark.parametrize("name", recurrence.CELLS)
def test_a_layer_equals_the_flax_cell_with_its_own_products(name):
    config, cell = tiny.config(cell=name), recurrence.CELLS[name]
    params, x = tiny.draw(recurrence.spec(config, 5)), tiny.normal(1, 2, 4, 5)
    theirs = {}
    for n, gate in enumerate(cell.gates):
        columns = slice(16 * n, 16 * n + 16)
        i, h = (jax.tree.map(lambda x, c=columns: x[..., c], params[s]) for s in ("input", "state"))
        theirs[f"i{gate}"], theirs[f"h{gate}"] = {"kernel": i["weight"]}, {"kernel": h["weight"]}
        if (name, gate) == ("gru", "n"):
            theirs["in"]["bias"], theirs["hn"]["bias"] = i["bias"], h["bias"]
        else:
            theirs[("h" if name == "lstm" else "i") + gate]["bias"] = i["bias"] + h.get("bias", 0)
    carry, expected = recurrence.carry_of(config, jax.numpy.zeros((2, 16))), []
    for token in x.swapaxes(0, 1):
        carry, output = jax.jit(cell.module(16).apply)({"params": theirs}, carry, token)
        expected.append(output)
    actual = jax.jit(recurrence.apply)(params, config, x, np.zeros((2, 4), bool))
    assert_close(actual, np.stack(expected, axis=1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_example_equals_itself_alone_whatever_is_on_either_side(kind):
    params, config = model(*kind)
    batch = tiny.batch([(2, 3, 2)], [(2, 2, 1)], (8, 6))
    packed = tiny.logits(params, config, batch)[:, 2:4]
    alone = {"source_tokens": batch["source_tokens"][:, 2:5]}
    alone["target_tokens"] = batch["target_tokens"][:, 2:4]
    assert_close(packed, tiny.logits(params, config, alone))

    for side in "source", "target":
        tokens, own = batch[f"{side}_tokens"], batch[f"{side}_segments"] == 2
        others = batch | {f"{side}_tokens": np.where(own, tokens, (tokens + 1) % tiny.VOCAB)}
        np.testing.assert_array_equal(tiny.logits(params, config, others)[:, 2:4], packed)
    for place in 2, 3, 4:
        changed = batch["source_tokens"].copy()
        changed[0, place] = (changed[0, place] + 1) % tiny.VOCAB
        moved = tiny.logits(params, config, batch | {"source_tokens": changed})[:, 2:4]
        assert np.abs(moved - packed).max() > 1e-4


@pytest.mark.parametrize("attention", ["additive", "dot"])
def test_attention_weights_are_the_softmax_of_their_formula_within_an_example(attention):
    params, config = model("gru", attention, encoder_layers=1, decoder_layers=1)
    batch = tiny.batch()
    run = jax.jit(lambda p: transformer.apply(p, config, **tiny.inputs(batch), return_maps=True))
    maps = jax.tree.map(np.asarray, run(params).maps)["cross"]
    sources, targets = batch["source_segments"][:, None], batch["target_segments"][:, :, None]
    visible = (sources == targets) & (sources != 0)
    powers = np.exp(maps.scores[0, :, 0]) * visible
    assert_close(maps.weights[0, :, 0], powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30))

    cross = params["decoder"]["cross"]
    as_dot = model("gru", "dot", encoder_layers=1, decoder_layers=1)[1]
    parts = jax.jit(lambda p: transformer.apply(p, as_dot, **tiny.inputs(batch), return_maps=True))
    queries = np.asarray(parts(params).maps["cross"].queries)[0]
    keys = (maps.values[0] @ cross["key"]["weight"]).swapaxes(1, 2)
    if attention == "additive":
        assert maps.queries is None and maps.keys is None
        assert_close(maps.scores[0, :, 0], np.tanh(queries + keys) @ cross["score"])
    else:
        assert_close(maps.scores[0, :, 0], (queries * keys).sum(-1) / 4)


def test_without_attention_the_decoder_keeps_nothing_as_long_as_the_source():
    params, config = model("lstm", "none")

    def sizes(length):
        source = tiny.tokens(0, 2, length)
        state = jax.eval_shape(lambda p: recurrent.start(p, config, source, None, 9, 3), params)
        return [x.shape for x in jax.tree.leaves(state)]

    assert sizes(3) == sizes(11) == [(2, 1, 16)] + [(2, 3, 16)] * 4


def test_an_empty_row_has_finite_gradients_and_recomputing_changes_none():
    params, config = model("lstm", "additive", encoder_layers=1, decoder_layers=1)
    batch = tiny.batch([(3, 2), ()], [(2, 4), ()])
    gradient = jax.jit(jax.grad(lambda *arguments: transformer.loss(*arguments)[0]))
    recomputing = model("lstm", "additive", encoder_layers=1, decoder_layers=1, remat=True)[1]
    assert_close(gradient(params, recomputing, batch), gradient(params, config, batch))


def test_the_shipped_models_are_of_one_size():
    facts = {"model": {"vocab_size": 8000}}
    configs = [plan.resolve(read_settings(f"multi30k_{c}", ()), facts=facts) for c, _ in KINDS]
    assert [config.model.cell for config in configs] == ["rnn", "lstm", "gru"]
    sizes = [transformer.count(transformer.spec(config.model)) for config in configs]
    assert max(sizes) < 1.03 * min(sizes)


@pytest.mark.parametrize("changes", [{"encoder_layers": 0}, {"cross_attention": "mine"}])
def test_a_model_that_cannot_be_built_is_refused(changes):
    with pytest.raises(transformer.UserError, match="A recurrent model"):
        model("gru", "dot", **changes)

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import transformer
from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import sharding, train_state, train_step
from transformer.ops.dropout import dropout

CONFIG = tiny.config()
PARAMS = tiny.params(CONFIG)
# Neighbouring rows hold from 0 to 31 labels, so a mean of means is far from the mean.
BATCH = tiny.batch(
    [(2,), (4, 5), (), (9,), (1,), (3, 3, 3), (5,), (2, 6)],
    [(1,), (20, 11), (), (31,), (1,), (9, 2, 7), (), (3, 25)],
    (9, 32),
)
# An optimiser that changes nothing, and keeps the gradient as its state.
RECORDER = optax.chain(optax.trace(0), optax.set_to_zero())


def start(params=PARAMS, config=CONFIG, **options):
    return train_state(params, config, RECORDER, label_smoothing=0.1, **options)


def result(state, metrics):
    return state.optimizer_state[0].trace, metrics


def replicate(tree, devices):
    return jax.tree.map(lambda x: np.stack([x] * devices), tree)


def pmapped(devices):
    step = functools.partial(train_step, axis_name="devices")
    return jax.pmap(step, "devices", devices=jax.devices()[:devices])


@pytest.fixture(scope="module")
def one_device():
    def mean(params):
        total, weight = transformer.loss(params, CONFIG, BATCH, smoothing=0.1)
        return total / weight

    loss, gradients = jax.device_get(jax.jit(jax.value_and_grad(mean))(PARAMS))
    norm = sum(np.square(x).sum() for x in jax.tree.leaves(gradients)) ** 0.5
    return gradients, {"loss": loss, "tokens": 110, "gradient_norm": norm}


@pytest.mark.parametrize(
    ("devices", "fsdp", "tensor", "microbatches", "remat"),
    [
        (1, 1, 1, 8, False),
        (4, 1, 1, 1, False),
        (4, 4, 1, 2, False),
        (4, 1, 4, 1, False),
        (8, 1, 1, 1, False),
        (8, 8, 1, 1, False),
        (8, 2, 2, 2, True),
    ],
)
def test_every_layout_gives_the_one_device_gradient(
    one_device, devices, fsdp, tensor, microbatches, remat
):
    mesh = sharding.make_mesh(fsdp, tensor, jax.devices()[:devices])
    params = jax.device_put(PARAMS, sharding.shardings(mesh, transformer.spec(CONFIG)))
    with jax.set_mesh(mesh):
        config = dataclasses.replace(CONFIG, remat=remat)
        state = jax.jit(functools.partial(start, microbatches=microbatches))(params, config)
        stepped = train_step(state, sharding.place(BATCH, mesh, "batch"))
    tiny.assert_close(result(*stepped), one_device)
    weight = params["decoder"]["layers"]["0"]["mlp"]["up"]["weight"]
    assert weight.addressable_shards[0].data.size == weight.size / (fsdp * tensor)


@pytest.mark.parametrize(("devices", "microbatches"), [(4, 2), (8, 1)])
def test_pmap_gives_the_one_device_gradient(one_device, devices, microbatches):
    batch = jax.tree.map(lambda x: x.reshape(devices, -1, x.shape[1]), BATCH)
    stepped = pmapped(devices)(replicate(start(microbatches=microbatches), devices), batch)
    tiny.assert_close(result(*stepped), replicate(one_device, devices))


def test_muon_and_dropout_give_the_one_device_update_on_a_mesh():
    config = tiny.config(family="decoder", dropout=0.2)
    # A large epsilon, or Adam would magnify the rounding of a gradient that is zero in theory.
    optimizer = transformer.make_optimizer(transformer.OptimizerConfig(epsilon=1e-3), config, 1)
    batch = {"tokens": BATCH["target_tokens"], "labels": BATCH["labels"]}
    state = jax.device_get(train_state(tiny.params(config), config, optimizer))
    expected = train_step(state, batch)[0].params
    with jax.set_mesh(sharding.make_mesh(2, 2, jax.devices()[:4])):
        tiny.assert_close(train_step(state, batch)[0].params, expected)


def test_a_batch_without_labels_gives_zeros():
    empty = BATCH | {"target_segments": 0 * BATCH["target_segments"]}
    assert not any(np.any(x) for x in jax.tree.leaves(result(*train_step(start(), empty))))


def test_the_state_that_was_passed_stays_usable():
    state = start(jax.device_put(PARAMS))
    first, second = (train_step(state, BATCH) for _ in range(2))
    tiny.assert_close(first, second, 0)
    assert (int(state.step), int(first[0].step)) == (0, 1)


def mask_loss(params, config, batch, key, smoothing):
    """Its gradient shows each row's dropout mask, in the row of `params` that the batch names."""
    return dropout(params["rows"][batch["row"]], 0.5, key).sum(), jnp.float32(1)


@pytest.mark.parametrize("layout", ["mesh", "pmap"])
def test_dropout_differs_over_devices_microbatches_and_steps_and_repeats_on_resume(layout):
    state = start({"rows": np.ones((8, 64), np.float32)}, loss=mask_loss, microbatches=2)
    batch = {"row": np.arange(8)}

    def step(state, batch):
        with jax.set_mesh(sharding.make_mesh(devices=jax.devices()[:4])):
            return train_step(state, batch)

    if layout == "pmap":
        step, state, batch = pmapped(4), replicate(state, 4), {"row": np.arange(8).reshape(4, 2)}
    first, _ = step(state, batch)
    second, resumed = (step(x, batch)[0] for x in (first, jax.device_get(first)))
    masks = [np.reshape(result(x, None)[0]["rows"], (-1, 64))[:8] != 0 for x in (first, second)]
    assert len(np.unique(np.concatenate(masks), axis=0)) == 16
    tiny.assert_close(resumed, second, 0)


def test_bfloat16_keeps_float32_state_and_nearly_the_float32_loss(one_device):
    config = dataclasses.replace(CONFIG, precision="bfloat16")
    optimizer = transformer.make_optimizer(transformer.OptimizerConfig(), config, 10)
    state = train_state(PARAMS, config, optimizer, label_smoothing=0.1, average_steps=5)
    state, metrics = train_step(state, BATCH)
    kept = jax.tree.leaves((state.params, state.optimizer_state, state.average, metrics))
    assert {x.dtype.name for x in kept} == {"float32", "int32"}
    assert all(np.isfinite(x).all() for x in kept)
    tiny.assert_close(metrics, one_device[1], 0.01)
    assert metrics["loss"] != one_device[1]["loss"]


def test_the_average_trails_the_weights_by_its_window():
    def falling(params, *_):
        return params["x"].sum(), jnp.float32(1)

    params = {"x": np.zeros(1, np.float32)}
    state = train_state(params, CONFIG, optax.sgd(1.0), loss=falling, average_steps=4)
    for _ in range(100):
        state, _ = train_step(state, {})
    tiny.assert_close((state.params["x"], state.average["x"]), (np.r_[-100], np.r_[-97]))


@pytest.mark.parametrize("name", ["source_tokens", "target_tokens", "labels"])
@pytest.mark.parametrize("token", [-1, tiny.VOCAB])
def test_a_bad_token_id_is_refused_before_the_step(name, token):
    with pytest.raises(transformer.UserError, match=f"Token id {token} is out of range"):
        train_step(start(), BATCH | {name: np.full_like(BATCH[name], token)})

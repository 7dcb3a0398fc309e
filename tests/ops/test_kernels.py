import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.ops.kernel_cases import CASES, Case, check
from tests.tiny import strict_ranks  # noqa: F401
from transformer import UserError, attention, sharding
from transformer.ops import kernels
from transformer.ops.kernels import splash


@pytest.fixture
def stand_ins(monkeypatch):
    """Splash in interpret mode; and all that surrounds cuDNN, with JAX's XLA code in its place."""
    fused = jax.nn.dot_product_attention

    def unfused(*inputs, implementation, **options):
        with jax.numpy_rank_promotion("allow"):
            return fused(*inputs, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", unfused)
    runs = {"splash": functools.partial(splash.run, interpret=True), "cudnn": kernels.cudnn.run}
    for name, run in runs.items():
        monkeypatch.setitem(kernels.KERNELS, name, SimpleNamespace(obstacle=lambda _: "", run=run))


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", ["xla", "blockwise", "splash", "cudnn"])
def test_kernel_equals_reference(kernel, case):
    check(functools.partial(attention, kernel=kernel), CASES[case])


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("kernel", ["blockwise", "splash", "cudnn"])
def test_kernel_equals_reference_on_a_mesh(kernel):
    with jax.set_mesh(sharding.make_mesh(tensor=2, devices=jax.devices()[:4])):
        case = CASES["packed cross grouped with a missing source"]
        check(functools.partial(attention, kernel=kernel), case)


def test_blockwise_causal_mask_aligns_at_the_last_key():
    check(functools.partial(attention, kernel="blockwise"), Case(270, 300, causal=True))


def test_blockwise_takes_a_bias_and_a_matrix():
    x, bias = tiny.normal(0, 1, 300, 2, 4), tiny.normal(1, 2, 300, 300)

    def run(kernel):
        def total(bias):
            return attention(x, x, x, bias[0] > 0, bias=bias, kernel=kernel).var()

        return jax.jit(jax.value_and_grad(lambda bias: 1000 * total(bias)))(bias)

    tiny.assert_close(run("blockwise"), run("xla"))


def trace(length=128, dtype=jnp.bfloat16, size=64, **options):
    x = jax.ShapeDtypeStruct((2, length, 2, size), dtype)
    jax.eval_shape(lambda x: attention(x, x, x, **options), x)


@pytest.mark.parametrize(
    ("platform", "options", "message"),
    [
        ("cpu", {"kernel": "cudnn"}, "needs a GPU"),
        ("gpu", {"kernel": "splash"}, "needs a TPU"),
        ("gpu", {"kernel": "cudnn", "dtype": jnp.float32}, "16-bit"),
        ("gpu", {"kernel": "cudnn", "size": 20}, "head size"),
        ("gpu", {"kernel": "cudnn", "bias": np.zeros((128, 128))}, "no bias"),
        ("gpu", {"kernel": "cudnn", "dropout_rate": 0.1, "key": jax.random.key(0)}, "no dropout"),
        ("tpu", {"kernel": "splash", "mask": np.ones((128, 128), bool)}, "as a matrix"),
        ("cpu", {"kernel": "blockwise", "return_weights": True}, "no weights"),
        ("cpu", {"kernel": "cudn"}, "Did you mean cudnn"),
    ],
)
def test_forcing_a_kernel_that_cannot_apply_is_an_error(monkeypatch, platform, options, message):
    monkeypatch.setattr(sharding, "platform", lambda: platform)
    with pytest.raises(UserError, match=message):
        trace(**options)


def test_the_choice_is_logged_once_with_its_reason(monkeypatch, capsys):
    monkeypatch.setattr(sharding, "platform", lambda: "gpu")
    kernels.report._log_once.cache_clear()
    for length in (2048, 2048, 4096):
        trace(length, jnp.float32)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Attention kernel: blockwise (not cudnn, as it needs 16-bit inputs")

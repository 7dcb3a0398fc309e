import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import UserError, cross_entropy
from transformer.ops import losses


def optax_loss(logits, labels, weights, smoothing):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return (optax.softmax_cross_entropy(logits, targets) * weights).sum(), weights.sum()


@pytest.mark.parametrize(("length", "budget", "smoothing"), [(6, 2**21, 0.0), (11, 200, 0.1)])
def test_plain_and_chunked_losses_equal_optax_s(monkeypatch, length, budget, smoothing):
    monkeypatch.setitem(losses.CHUNK_LOGITS, "cpu", budget)
    rest = tiny.tokens(0, 3, length), np.maximum(tiny.normal(1, 3, length), 0), smoothing

    def differentiate(loss):
        # The factor shows that the incoming cotangent is used.
        def scaled(table, hidden):
            total, weight = loss(table, hidden)
            return 0.3 * total, weight

        both = jax.jit(jax.value_and_grad(scaled, (0, 1), has_aux=True))
        inputs = tiny.normal(2, 8, tiny.VOCAB), tiny.normal(3, 3, length, 8)
        return jax.jit(scaled)(*inputs), both(*inputs)

    def project(table, hidden):
        return jnp.einsum("blw,wv->blv", hidden, table)

    expected = differentiate(lambda *x: optax_loss(project(*x), *rest))
    tiny.assert_close(differentiate(lambda *x: cross_entropy(project(*x), *rest)), expected)
    chunked = differentiate(lambda *x: losses.chunked_cross_entropy(project, *x, *rest))
    tiny.assert_close(chunked, expected)


def test_the_loss_of_bfloat16_logits_is_float32():
    logits, labels = (9 * tiny.normal(0, 300, 20)).astype(jnp.bfloat16), tiny.tokens(1, 300)
    run = jax.jit(cross_entropy)
    tiny.assert_close(run(logits, labels), run(logits.astype(np.float32), labels), 1e-6)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_bad_label_is_refused_unless_it_has_no_weight(label):
    logits, labels = np.zeros((2, 4), np.float32), np.array([0, label])
    with pytest.raises(UserError, match=f"Label {label} is out of range"):
        cross_entropy(logits, labels)
    compiled = jax.jit(cross_entropy)
    assert np.isnan(compiled(logits, labels, np.array([1, 1]))[0])
    tiny.assert_close(compiled(logits, labels, np.array([1, 0])), (np.log(4), 1))


def test_consistency_adds_the_two_way_divergence_of_each_pair_of_rows():
    random = np.random.default_rng(0)
    hidden, table = (
        jnp.asarray(random.normal(size=(4, 6, 5))),
        jnp.asarray(random.normal(size=(5, 9))),
    )
    labels, weights = (random.integers(0, n, (2, 6)).repeat(2, axis=0) for n in (9, 2))

    def chunked(table):
        return losses.chunked_cross_entropy(
            lambda w, x: x @ w, table, hidden, labels, weights, 0.1, 1.5
        )[0]

    def written_out(table):
        logs = jax.nn.log_softmax(hidden @ table)
        partners = logs[np.array([1, 0, 3, 2])]
        divergences = (jnp.exp(logs) * (logs - partners)).sum(-1)
        return cross_entropy(logs, labels, weights, 0.1)[0] + 1.5 * (divergences * weights).sum()

    found, expected = (jax.jit(jax.value_and_grad(f))(table) for f in (chunked, written_out))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected
    )

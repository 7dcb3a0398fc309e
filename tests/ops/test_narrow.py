import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import UserError, sharding
from transformer.ops import narrow
from transformer.ops.lookup import take_rows
from transformer.ops.precision import matmul


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 3, 1), (2, 33, 7), (40, 1500, 130)])
def test_bytes_are_multiplied_exactly_even_at_their_extremes(rows, inputs, outputs):
    random = np.random.default_rng(0)
    x = random.choice(np.array([0, 1, 128, 255, 255], np.uint8), (rows, inputs))
    weight = random.choice(np.array([-127, 3, 127, 127], np.int8), (outputs, inputs))
    exact = x.astype(np.int64) @ weight.astype(np.int64).T
    np.testing.assert_array_equal(narrow._mixed_dot.bind(x, weight), exact)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.015), ("bfloat16", 0.005)])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_narrow_product_is_near_the_exact_one(precision, bound, rows, platform, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda: platform)
    x, weight = tiny.normal(0, rows, 96) + 1, tiny.normal(1, 96, 40)
    weight[:, 3] = 0
    rounded = narrow.narrow(weight, precision)
    found = np.asarray(matmul(jnp.asarray(x), rounded, precision, wide=True))
    assert rounded.values.dtype == precision
    assert 0 < error(found, x @ weight) < bound
    assert not found[:, 3].any()


def test_a_row_gets_one_result_alone_among_others_and_under_vmap():
    x = jnp.asarray(tiny.normal(0, 4, 32) * np.float32([[1], [1e4], [0], [1e-4]]))
    weight = narrow.narrow(tiny.normal(1, 32, 8), "int8")
    alone = jnp.concatenate([narrow.product(row[None], weight) for row in x])
    np.testing.assert_allclose(narrow.product(x, weight), alone, 1e-5)
    mapped = jax.vmap(narrow.product, (0, None))(x.reshape(2, 2, 32), weight)
    np.testing.assert_allclose(mapped.reshape(4, 8), alone, 1e-5)
    assert not alone[2].any()


def test_a_huge_feature_that_all_words_share_does_not_drown_the_logits():
    x, table = tiny.normal(0, 5, 64), tiny.normal(1, 300, 64)
    x[:, 0], table[:, 0], table[:, 1] = 300, 3 + table[:, 0] / 300, 0.5
    exact = jax.nn.log_softmax(x @ table.T)

    def miss(vocabulary):
        logits = narrow.product(jnp.asarray(x), narrow.narrow(table, "int8", True, vocabulary))
        return error(jax.nn.log_softmax(logits), exact)

    assert miss(vocabulary=True) < 0.01 < miss(vocabulary=False) / 5


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_narrow_table_gives_its_rows_and_never_clamps_an_index(precision):
    table, ids = tiny.normal(0, 10, 16) + 2, np.array([[9, 0, 4]])
    rounded = narrow.narrow(table, precision, True, True)
    np.testing.assert_allclose(take_rows(rounded, ids, "Id"), table[ids], atol=0.02)
    with pytest.raises(UserError, match="Id 10 is out of range"):
        take_rows(rounded, ids + 1, "Id")
    compiled = jax.jit(take_rows, static_argnums=2)(rounded, np.array([10, -1, 3]), "Id")
    assert np.isnan(compiled).all(1).tolist() == [True, True, False]

"""Tiny models and batches for the tests of the pure functions. Nothing here compiles."""

import jax
import numpy as np
import pytest

import transformer
from transformer import ModelConfig

VOCAB = 20


@pytest.fixture(autouse=True)
def strict_ranks():
    """A test module that imports this makes implicit rank promotion an error."""
    before = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "raise")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)


def config(**changes):
    sizes = {"vocab_size": VOCAB, "width": 16, "heads": 4, "mlp_width": 24, "max_length": 16}
    return ModelConfig(
        **sizes | {"encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0} | changes
    )


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tokens(seed, *shape):
    return np.random.default_rng(seed).integers(VOCAB, size=shape, dtype=np.int32)


def draw(specs, seed=0):
    """Parameters in which no bias is zero and no scale is one, so that each of them matters."""
    random = np.random.default_rng(seed)

    def leaf(path, spec):
        deviation = spec.shape[0] ** -0.5 if len(spec.shape) > 1 else 0.1
        return deviation * random.standard_normal(spec.shape, np.float32) + (
            path[-1].key == "scale"
        )

    return jax.tree.map_with_path(leaf, specs)


def params(config, seed=0):
    return draw(transformer.spec(config), seed)


def segments(rows, length):
    """Segment ids from the lengths of each row's sequences."""
    ids = [np.repeat(np.arange(1, len(row) + 1), np.array(row, int)) for row in rows]
    return np.array([np.pad(row, (0, length - len(row))) for row in ids], np.int32)


def batch(sources=((3, 2), (7,)), targets=((2, 4), (3,)), lengths=(7, 6), seed=0):
    """Packed pairs of these lengths. Padding holds ordinary ids, which must not matter."""
    rows = len(sources)
    return {
        "source_tokens": tokens(seed, rows, lengths[0]),
        "target_tokens": tokens(seed + 1, rows, lengths[1]),
        "source_segments": segments(sources, lengths[0]),
        "target_segments": segments(targets, lengths[1]),
        "labels": tokens(seed + 2, rows, lengths[1]),
    }


def inputs(batch):
    return {name: x for name, x in batch.items() if name != "labels"}


@jax.jit
def logits(params, config, batch):
    return transformer.apply(params, config, **inputs(batch)).logits


def assert_close(actual, expected, tolerance=2e-5):
    """Two trees have one structure, and finite leaves of one shape that agree."""

    def check(path, left, right):
        left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
        where = jax.tree_util.keystr(path)
        assert np.isfinite(left).all(), where
        np.testing.assert_allclose(left, right, tolerance, tolerance, err_msg=where, strict=True)

    jax.tree.map_with_path(check, actual, expected)

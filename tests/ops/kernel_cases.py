"""The shapes and masks that every attention kernel must get right, and a NumPy reference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests import tiny
from transformer import Mask, causal_mask, padding_mask, segment_mask

ROWS, HEADS, SIZE = 2, 4, 64


class Case(NamedTuple):
    """Each of `sources` and `targets` holds the lengths of a row's sequences."""

    queries: int
    keys: int
    causal: bool = False
    sources: tuple | None = None
    targets: tuple | None = None
    groups: int = HEADS

    def masks(self):
        """The mask as a description, and as a matrix that was made without the package."""
        mask = causal_mask() if self.causal else Mask()
        visible = np.ones((ROWS, self.queries, self.keys), bool)
        if self.causal:
            visible = np.tril(visible, self.keys - self.queries)
        if self.sources is None:
            return mask, visible
        keys = tiny.segments(self.sources, self.keys)
        visible &= keys[:, None, :] != 0
        if self.targets is None:
            return mask & padding_mask(keys), visible
        queries = tiny.segments(self.targets, self.queries)
        return mask & segment_mask(queries, keys), visible & (queries[..., None] == keys[:, None])


PACKED = ((70, 1, 150, 20), (192,))
CASES = {
    "unmasked": Case(128, 256),
    "unmasked odd lengths": Case(131, 77),
    "causal": Case(256, 256, causal=True),
    "causal odd length grouped": Case(301, 301, causal=True, groups=2),
    "padded with half a tile and an empty row": Case(192, 192, sources=((101,), ())),
    "packed causal": Case(256, 256, True, PACKED, PACKED),
    "packed grouped with half a tile and an empty row": Case(
        320, 320, False, ((130, 190), ()), ((130, 190), ()), groups=1
    ),
    "packed cross grouped with a missing source": Case(
        259, 135, False, ((100, 3, 30), (135,)), ((5, 200, 54), (100, 60)), groups=2
    ),
}


def reference(queries, keys, values, visible, cotangent):
    """The output, and its gradients by queries, keys and values, in float64."""
    share = queries.shape[2] // keys.shape[2]
    q, k, v, upstream = (
        np.repeat(np.asarray(x, np.float64), count, axis=2).swapaxes(1, 2)
        for x, count in [(queries, 1), (keys, share), (values, share), (cotangent, 1)]
    )
    scale = q.shape[-1] ** -0.5
    powers = np.exp(q @ k.mT * scale) * visible[:, None]
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    by_weights = upstream @ v.mT
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdims=True)) * scale
    output, by_queries, *shared = (
        x.swapaxes(1, 2)
        for x in (weights @ v, by_scores @ k, by_scores.mT @ q, weights.mT @ upstream)
    )
    return output, by_queries, *(x.reshape(*keys.shape[:3], share, -1).sum(3) for x in shared)


def check(attend, case, dtype=jnp.float32):
    """Holds `attend(queries, keys, values, mask)` to the reference, in outputs and gradients."""
    sizes = [(case.queries, HEADS), *[(case.keys, case.groups)] * 2, (case.queries, HEADS)]
    *inputs, cotangent = (
        tiny.normal(seed, ROWS, *size, SIZE).astype(dtype) for seed, size in enumerate(sizes)
    )
    mask, visible = case.masks()

    @jax.jit
    def run(inputs, mask, cotangent):
        output, backward = jax.vjp(lambda *inputs: attend(*inputs, mask), *inputs)
        return output, *backward(cotangent)

    actual = [np.asarray(x, np.float64) for x in run(inputs, mask, cotangent)]
    expected = reference(*inputs, visible, cotangent)
    tolerance = 2e-5 if dtype == jnp.float32 else 2e-2
    for name, ours, exact in zip(
        ["output", "queries", "keys", "values"], actual, expected, strict=True
    ):
        # Rounding follows the size of the terms in a sum, and not that of its result.
        largest = tolerance * np.abs(exact).max()
        np.testing.assert_allclose(ours, exact, 0, largest, equal_nan=False, err_msg=name)
        assert np.linalg.norm(ours - exact) < tolerance * np.linalg.norm(exact), name
    assert not actual[0][~visible.any(-1)].any()

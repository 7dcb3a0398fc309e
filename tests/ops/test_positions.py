import jax
import jax.numpy as jnp
import numpy as np

from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401
from transformer import rotary_positions, sinusoidal_positions

FAR = np.array([0, 1, 256, 257, 4000])
ANGLES = FAR[:, None] / 10_000 ** (np.arange(0, 8, 2) / 8)


def test_sinusoids_are_the_paper_s():
    waves = np.asarray(jax.jit(lambda: sinusoidal_positions(FAR, 8))())
    tiny.assert_close((waves[:, ::2], waves[:, 1::2]), (np.sin(ANGLES), np.cos(ANGLES)), 1e-4)


def test_rotary_angles_stay_float32_for_bfloat16_inputs():
    x = np.tile(np.repeat([1, 0], 4), (5, 1, 1)).astype(jnp.bfloat16)
    turned = jax.jit(rotary_positions)(x, FAR)
    assert turned.dtype == jnp.bfloat16
    tiny.assert_close(turned, np.hstack([np.cos(ANGLES), np.sin(ANGLES)])[:, None], 2**-8)


def test_rotary_products_depend_on_distance_alone():
    x, rotate = tiny.normal(0, 2, 1, 8), jax.jit(rotary_positions)
    near, shifted, far = (
        np.vdot(*np.asarray(rotate(x, np.array(places)))) for places in ([0, 3], [50, 53], [0, 4])
    )
    assert abs(near - shifted) < 1e-4 < 0.05 < abs(near - far)

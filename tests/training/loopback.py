"""The command line, with gloo held to 127.0.0.1. JAX gives it the address of the host's name."""

import functools
import time

from transformer import cli

STEP_SECONDS = 0.04
"""JAX looks for a signal about once a second, in which a tiny run could otherwise end."""

if __name__ == "__main__":
    cli.process.prepare()
    from jax._src.lib import _jax
    from jax.experimental import multihost_utils

    gloo, poll = _jax.make_gloo_tcp_collectives, multihost_utils.reached_preemption_sync_point
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    multihost_utils.reached_preemption_sync_point = lambda n: time.sleep(STEP_SECONDS) or poll(n)
    cli.main()

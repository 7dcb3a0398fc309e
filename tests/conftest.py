"""Every test sees eight simulated CPU devices, unless it asks for an accelerator."""

import os

import pytest
from hypothesis import settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Tests spend their time compiling tiny programs, so they leave machine code unoptimised.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps prepared data and compiled programs out of the user's own cache."""
    os.environ["TRANSFORMER_CACHE"] = str(tmp_path_factory.mktemp("cache"))

"""Models from Hugging Face or a folder, and exports."""

import os
from pathlib import Path

import jax
from jax.sharding import Mesh

from transformer import models, sharding
from transformer.bundle import DESCRIPTION, Bundle, describe, read_description
from transformer.errors import UserError
from transformer.hub import folders, weights


def load(name: str, *, revision: str | None = None, mesh: Mesh | None = None) -> Bundle:
    """The model in a folder, with float32 weights on `mesh`."""
    folder = Path(name).expanduser()
    if not (folder / DESCRIPTION).exists():
        raise UserError(f"There is no model at {name}.")
    config, tokenizer, usage = read_description(folder)
    specs = models.spec(config)
    with weights.open_tensors([folder / weights.WEIGHTS]) as tensors:
        links = weights.own_links(specs)
        params = weights.read_params(tensors, links, specs, mesh or sharding.make_mesh())
    return Bundle(params, config, tokenizer, usage)


def export(bundle: Bundle, folder: str | os.PathLike[str]) -> str:
    """Writes weights, config and tokenizer, and returns a sentence that names the format."""
    params = sharding.fetch(bundle.params)
    if jax.process_index() == 0:
        with folders.replacing(folder) as partial:
            describe(partial, bundle.config, bundle.tokenizer, bundle.usage)
            links = weights.own_links(models.spec(bundle.config))
            weights.write_params(
                partial / weights.WEIGHTS, params, links, folders.manifest(partial)
            )
    return f"Wrote {folder} in our own format."

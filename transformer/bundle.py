"""A model with all that it needs to be used, and the file that describes it."""

import dataclasses
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh, NamedSharding

from transformer import models, sharding
from transformer.config import EXECUTION_KEYS, DecodeConfig, ModelConfig, loading
from transformer.data.tokenizers import Tokenizer, load_tokenizer
from transformer.errors import UserError
from transformer.executables import Executables
from transformer.models.narrowing import narrow_weights
from transformer.ops.precision import resolve
from transformer.params import Params

FORMAT = 1
"""The version of run folders and exports. A later release opens every earlier one."""
DESCRIPTION = "model.json"


@dataclass(frozen=True)
class ImageProcessing:
    """How a picture becomes a model's input: resized, scaled to [0, 1], then normalised."""

    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: int = 2
    """Pillow's number for the filter; 2 is bilinear."""


@dataclass(frozen=True)
class Usage:
    """What is known of a model beyond its architecture."""

    labels: tuple[str, ...] = ()
    """A classifier's classes, in the order of its outputs."""
    prefix: str = ""
    """What stood in front of each source sentence in training."""
    longest: int | None = None
    """The most tokens that a translator was trained on. A longer line is translated in pieces."""
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    images: ImageProcessing | None = None
    pairs: bool | None = None
    """Whether a classifier was trained on pairs of texts, if that is known."""
    max_tokens: int | None = None
    """Where an embedding model cuts a text, control tokens included, if before `max_length`."""


@dataclass(frozen=True)
class _Description:
    model: ModelConfig
    usage: Usage
    has_tokenizer: bool


@dataclass(frozen=True, eq=False, repr=False)
class Bundle:
    """Weights, architecture and tokenizer. A model of images has no tokenizer."""

    params: Params
    config: ModelConfig
    tokenizer: Tokenizer | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def vocabulary(self) -> Tokenizer:
        """The tokenizer, for code that cannot do without one."""
        if self.tokenizer is None:
            raise UserError("This model has no tokenizer, so it cannot read text.")
        return self.tokenizer

    def check(self) -> None:
        """Refuses parameters or a tokenizer that are not those of the config."""
        given, wanted = (
            {(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(tree)}
            for tree in (self.params, models.spec(self.config))
        )
        wrong = [jax.tree_util.keystr(x, simple=True, separator="/") for x, _ in given ^ wanted]
        if wrong:
            raise UserError(f"The parameters do not fit the model's config: see {min(wrong)}.")
        rows = self.config.vocab_size
        if self.tokenizer is not None and not self.tokenizer.fits(rows):
            raise UserError(
                f"The tokenizer has {self.tokenizer.vocab_size:,} tokens, and the model's "
                f"vocab_size is {rows:,}. Use the tokenizer that these weights were trained with."
            )

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The mesh that the weights are on, or else a data-parallel one over all devices."""
        placement = getattr(jax.tree.leaves(self.params)[0], "sharding", None)
        mesh = placement.mesh if isinstance(placement, NamedSharding) else None
        ours = isinstance(mesh, Mesh) and mesh.axis_names == sharding.AXES
        return mesh if ours else sharding.make_mesh()  # type: ignore[return-value]

    @functools.cached_property
    def running(self) -> tuple[Params, ModelConfig]:
        """The weights on `mesh`, and the config with its precision chosen for inference.

        The weights are rounded if a precision was asked for, and stay float32 under `auto`.
        """
        self.check()
        config = dataclasses.replace(self.config, precision=resolve(self.config.precision, False))
        placements = sharding.shardings(self.mesh, models.spec(config))
        return narrow_weights(self.params, self.config, placements), config

    @property
    def row_multiple(self) -> int:
        """A batch is shared evenly between devices if its number of rows is a multiple of this."""
        return sharding.batch_shares(self.mesh)

    def run(self, function: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        """Starts `function(params, config, batch, ...)` on all devices. See `sharding.fetch`."""
        placed = sharding.place(jax.tree.map(np.asarray, batch), self.mesh, "batch")
        return self._executables.call(function, placed, *arguments, **options)

    @functools.cached_property
    def _executables(self) -> Executables:
        return Executables(*self.running, self.mesh)


def describe(
    folder: Any,
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    usage: Usage,
    keep_tokenizer: bool = False,
) -> None:
    """Writes all of a model but its weights into `folder`."""
    settings = loading.to_settings(_Description(config, usage, tokenizer is not None))
    for key in EXECUTION_KEYS:
        del settings["model"][key]
    if tokenizer is not None and not keep_tokenizer:
        tokenizer.save(folder)
    text = json.dumps({"format": FORMAT} | settings, indent=2) + "\n"
    write_whole(folder / DESCRIPTION, text.encode())


def read_description(folder: Any) -> tuple[ModelConfig, Tokenizer | None, Usage]:
    """Reads what `describe` wrote."""
    path = folder / DESCRIPTION
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=dict)
        if settings.get("format") not in range(1, FORMAT + 1):
            raise UserError(
                f"{folder} has format {settings.get('format')}, and this release reads formats "
                f"up to {FORMAT}. Upgrade the package."
            )
        described = msgspec.convert(settings, _Description)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    tokenizer = load_tokenizer(folder) if described.has_tokenizer else None
    return described.model, tokenizer, described.usage


def write_whole(path: Any, content: bytes) -> None:
    """Replaces a small file, local or in a bucket, so that a reader never finds half of it."""
    partial = path.parent / f"{path.name}.partial"
    partial.write_bytes(content)
    partial.replace(path)

"""Keeps compiled programs between processes, under a key that takes no tracing to work out.

JAX's own cache is asked only once a function is traced and lowered, which for a deep model is most
of the wait. This one is on wherever that one is. A call that its key cannot describe goes to JAX.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh, NamedSharding

import transformer
from transformer import models, report, sharding
from transformer.config import ModelConfig
from transformer.data.locations import cache_dir
from transformer.layers.attention import ATTENTIONS
from transformer.layers.positions import POSITIONS
from transformer.ops.kernels import KERNELS
from transformer.params import Params

UNUSED_DAYS = 30
PACKAGE = Path(transformer.__file__).parent
_SWITCH = "jax_enable_compilation_cache"

Program = Callable[..., Any]
_programs: dict[Any, Program] = {}
_making: dict[Any, Any] = {}
"""A lock for each program, so that threads make it once and load different ones at once."""
_compiling = threading.Lock()
"""Held while `_SWITCH` is off for one compilation, and not by the user's wish."""


class Executables:
    """Calls `jax.jit` functions of one model, whose static arguments come as keywords."""

    def __init__(self, params: Params, config: ModelConfig, mesh: Mesh) -> None:
        self._params, self._config, self._mesh = params, config, mesh

    def call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """`function(params, config, *arguments, **options)`, on the mesh."""
        given = self._params, self._config, *arguments
        with jax.set_mesh(self._mesh):
            call = self._call(function, arguments, options) if _is_on() else None
            if call is None:
                return function(*given, **options)
            with _making.setdefault(call, threading.Lock()):
                if (program := _programs.get(call)) is None:
                    key = _key(call, _surroundings())
                    program = _kept(function, key, given, options, self._mesh)
                    program = _programs[call] = program or functools.partial(function, **options)
            return program(*given)

    def _call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """What tells one program from another within a process, or None if that is not known."""
        if not (self._model and _is_ours(function) and hasattr(function, "lower")):
            return None
        # With their types, since 1, 1.0 and True are equal.
        static = tuple((name, type(x).__name__, x) for name, x in options.items())
        try:
            hash(static)
            settings = repr(jax.config.values | {_SWITCH: True})
            return function, self._model, _signature(arguments), static, settings
        except TypeError:  # A keyword is an array, or a position is none.
            return None

    @functools.cached_property
    def _model(self) -> str | None:
        names = [x for x in vars(self._config).values() if isinstance(x, str)]
        named = [table.get(x) for table in (models.FAMILIES, POSITIONS, ATTENTIONS) for x in names]
        return _key(self._config, named, KERNELS, self._mesh, _signature(self._params))


class _Entry(NamedTuple):
    source: str | None
    """The package's code when the program was last lowered from it."""
    lowered: str | None
    """What that gave. New code that gives the same needs no new compilation."""
    notices: list[str]
    trees: bytes
    executable: bytes = b""


def _is_on() -> bool:
    settings: Any = jax.config
    is_enabled = getattr(settings, _SWITCH) or _compiling.locked()
    wanted = settings.jax_compilation_cache_dir and is_enabled
    return wanted and not settings.jax_disable_jit and not jax.distributed.is_initialized()


def _is_ours(x: Any) -> bool:
    """Whether it is a name in this package, as a closure or a second `jit` of a function is not."""
    home, name = getattr(x, "__module__", None) or "", getattr(x, "__name__", "")
    return home.startswith("transformer.") and getattr(sys.modules[home], name, None) is x


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    kinds = ((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))
    return structure, tuple(kinds), tuple(map(_placement, leaves))


def _placement(x: Any) -> Any:
    """The same for a whole copy on each device, however its sharding is spelt."""
    placed = getattr(x, "sharding", None)
    is_copied = isinstance(placed, NamedSharding) and placed.is_fully_replicated
    return (placed.mesh, placed.memory_kind) if placed and is_copied else placed


def _kept(function: Any, key: str | None, given: Any, options: Any, mesh: Mesh) -> Program | None:
    """The program under `key`, compiled and stored first if need be. None leaves it to JAX."""
    path = cache_dir() / "executables" / f"{function.__name__}-{key}"
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if key is None or not os.access(path.parent, os.W_OK):
        return None
    old = _read(path)
    if old and old.source and old.source == _source():
        for notice in old.notices:
            report.once(notice)
        return _load(old, mesh)

    # What JAX holds in memory may have come from its cache, or have run, and cannot be kept then.
    function.clear_cache()
    with report.recording() as notices:
        lowered = function.lower(*given, **options)
    if lowered.in_tree != jax.tree.structure((given, {})):
        return None  # A keyword is not static, or a position is.
    trees = pickle.dumps((lowered.in_tree, lowered.out_tree))
    new = _Entry(_source(), _fingerprint(lowered), notices, trees)
    if old and old.lowered and old.lowered == new.lowered:
        new = new._replace(executable=old.executable)
        program = _load(new, mesh)
    else:
        with _without_jax_cache():
            program = lowered.compile()
        with contextlib.suppress(Exception):  # JAX names no error for one that it cannot serialise.
            new = new._replace(executable=serialize(program)[0])
    with contextlib.suppress(OSError):
        _write(path, new)
    return program


def _fingerprint(lowered: Any) -> str | None:
    text = lowered.as_text()
    if "jax.const" in text:
        return None  # Its constants are passed to it, and so are not in the text.
    # Nor does the text say which arguments were dropped as unused.
    main = next(x for x in lowered.compiler_ir().body.operations if x.sym_name.value == "main")
    return _key(text, [str(argument.location) for argument in main.arguments])


@contextlib.contextmanager
def _without_jax_cache() -> Iterator[None]:
    """A CPU program that came out of JAX's cache is serialised without its machine code."""

    def switch(on: bool) -> None:
        jax.config.update(_SWITCH, on)
        reset_cache()

    with _compiling:
        switch(False)
        try:
            yield
        finally:
            switch(True)


def _key(*parts: Any) -> str | None:
    """A hash of the parts, or None if they hold something that it would not account for."""
    try:
        return hashlib.sha256(repr(_describe(parts)).encode()).hexdigest()
    except _UncoveredError:
        return None


class _UncoveredError(Exception):
    pass


def _describe(x: Any) -> Any:
    """Plain values that say all about `x`, given the package's source."""
    if type(x) in (types.NoneType, bool, int, float, str):
        return x
    if type(x) in (tuple, list):
        return type(x)(map(_describe, x))
    if type(x) is dict:
        return "dict", _describe(list(x.items()))
    if isinstance(x, jax.tree_util.PyTreeDef):
        return "tree", _describe(x.node_data()), _describe(x.children())
    if isinstance(x, Mesh):
        return repr(x), repr(x.devices.tolist())
    if isinstance(x, NamedSharding):
        return repr(x), _describe(x.mesh)
    if isinstance(x, jax.sharding.Sharding) and x.num_devices == 1:
        return "device", repr(x)
    if isinstance(x, np.dtype | np.number) or any(
        x is kind for kind in (dict, tuple, list, types.NoneType)
    ):
        return "value", repr(x)
    if isinstance(x, types.ModuleType) and x.__name__.startswith("transformer."):
        return "module", x.__name__
    if callable(x) and _is_ours(x):
        return "name", x.__module__, x.__name__
    if _is_ours(type(x)) and (isinstance(x, tuple) or hasattr(x, "__dict__")):
        return _describe((type(x), tuple(x) if isinstance(x, tuple) else vars(x)))
    raise _UncoveredError


def _surroundings() -> Any:
    """The libraries, the compiler's flags and the hardware."""
    installed = sorted(path.name for path in Path(jax.__file__).parents[1].glob("*.dist-info"))
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    devices = [(x.device_kind, x.client.platform_version) for x in jax.devices()]
    versions = sys.version, jax.__version__, jax.lib.__version__, installed
    return str(PACKAGE), versions, flags, devices, _processor()


def _processor() -> Any:
    features = sharding.processor_features()
    return (features, len(os.sched_getaffinity(0))) if features else tuple(platform.uname())


def _source() -> str | None:
    """A hash of the package's files, or None if they may not be the code that is running."""
    paths = sorted(PACKAGE.rglob("*.py"))
    try:
        contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
        changed = max(path.stat().st_ctime for path in paths)
    except (OSError, ValueError):
        return None
    return _key(contents) if changed < transformer.IMPORTED_AT else None


def _load(entry: _Entry, mesh: Mesh) -> Program | None:
    devices = list(mesh.devices.flat)
    try:
        inputs, outputs = pickle.loads(entry.trees)
        return deserialize_and_load(entry.executable, inputs, outputs, devices[0].client, devices)
    except Exception:  # The entry is whole, so this JAX cannot keep this program.
        return None


def _read(path: Path) -> _Entry | None:
    """The entry, if it is there and whole."""
    try:
        content = path.read_bytes()
        os.utime(path)
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return _Entry(*pickle.loads(content[32:]))
    except (OSError, TypeError):
        pass
    return None


def _write(path: Path, entry: _Entry) -> None:
    """Also removes the entries that have long been unused."""
    content = pickle.dumps(tuple(entry))
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(hashlib.sha256(content).digest() + content)
    Path(file.name).replace(path)
    for other in path.parent.iterdir():
        if other.stat().st_mtime < time.time() - UNUSED_DAYS * 86_400:
            other.unlink()

"""A kept program is used for the call that made it, and for no other."""

import contextlib
import math
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import transformer
from tests import tiny
from transformer import executables, report, sharding
from transformer.bundle import Bundle
from transformer.layers.positions import Sinusoidal

CONFIG = tiny.config(family="decoder")
WEIGHTS = tiny.params(CONFIG)
ROWS = np.arange(8, dtype=np.float32)


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Turns the caches on. Gives a function as if of the package, and its one source file."""
    probe = types.SimpleNamespace(traces=0, shift=0, source=tmp_path / "package/code.py")
    probe.used, probe.folder = "scale", tmp_path / "executables"

    def scaled(params, config, x, state=None, *, factor=2):
        probe.traces += 1
        report.once("It was traced.")
        x = x if state is None else x + 0 * state
        return x * factor + config.max_length + probe.shift + weight(params, probe.used)

    scaled.__module__ = executables.__name__
    probe.function = jax.jit(scaled, static_argnames="factor", donate_argnames="state")
    monkeypatch.setattr(executables, "scaled", probe.function, raising=False)
    probe.source.parent.mkdir()
    probe.source.write_text("first")
    monkeypatch.setattr(executables, "PACKAGE", probe.source.parent)
    monkeypatch.setattr(transformer, "IMPORTED_AT", math.inf)
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path))
    probe.compilations = mock.Mock(wraps=executables.serialize)
    monkeypatch.setattr(executables, "serialize", probe.compilations)

    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    configure(settings)
    yield probe
    configure(before)
    executables._programs.clear()


def configure(settings):
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def weight(params, name):
    return params["decoder"]["layers"]["0"]["mlp_norm"][name][0]


def afresh(probe, x=ROWS, config=CONFIG, devices=2, forget=True, **options):
    """The result in what is as good as a new process, and whether the function was traced."""
    executables._programs.clear()
    report._log_once.cache_clear()
    if forget:
        probe.function.clear_cache()
    probe.traces = 0
    mesh = sharding.make_mesh(devices=jax.devices()[-devices:])
    result = Bundle(sharding.place(WEIGHTS, mesh), config).run(probe.function, x, **options)
    expected = x * options.get("factor", 2) + config.max_length + probe.shift
    np.testing.assert_allclose(result, expected + weight(WEIGHTS, probe.used), rtol=1e-6)
    return probe.traces > 0


def test_a_kept_program_runs_with_no_tracing_and_repeats_its_notices(probe, capsys):
    assert afresh(probe)
    assert not afresh(probe)
    assert capsys.readouterr().err == "It was traced.\n" * 2


@pytest.mark.parametrize(
    "change",
    [
        {"x": ROWS[:4]},
        {"x": ROWS.astype(np.int32)},
        {"factor": 3},
        {"config": tiny.config(family="decoder", max_length=17)},
        {"devices": 1},
    ],
)
def test_another_call_gets_a_program_of_its_own(probe, change):
    afresh(probe, factor=2)
    assert afresh(probe, **{"factor": 2} | change)
    assert not afresh(probe, **{"factor": 2} | change)
    assert not afresh(probe, factor=2)


def test_other_settings_flags_or_processors_get_programs_of_their_own(probe, monkeypatch):
    afresh(probe)
    with jax.default_matmul_precision("bfloat16"):
        assert afresh(probe)
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert afresh(probe)
    monkeypatch.setattr(executables, "_processor", lambda: "another")
    assert afresh(probe)


@pytest.mark.parametrize("change", [{}, {"shift": 1}, {"used": "bias"}])
def test_new_source_is_traced_and_compiled_only_if_its_program_differs(probe, change):
    afresh(probe)
    probe.source.write_text("second")
    vars(probe).update(change)
    assert afresh(probe)
    assert not afresh(probe)
    assert probe.compilations.call_count == 1 + len(change)


def test_a_program_is_not_kept_for_source_that_changed_under_its_process(probe, monkeypatch):
    monkeypatch.setattr(transformer, "IMPORTED_AT", 0)
    afresh(probe)
    monkeypatch.setattr(transformer, "IMPORTED_AT", math.inf)
    probe.shift = 1
    assert afresh(probe)


class Own(Sinusoidal):
    pass


@pytest.mark.parametrize(
    "change",
    [{"positions": Own()}, {"positions": "rotary"}, {"decoder_attention": "own"}],
    ids=["held", "in the place of ours", "named"],
)
def test_a_users_own_object_is_left_to_jax(probe, change, monkeypatch):
    monkeypatch.setitem(transformer.POSITIONS, "rotary", Own())
    monkeypatch.setitem(transformer.ATTENTIONS, "own", lambda *_: None)
    assert afresh(probe, config=tiny.config(family="decoder", **change))
    assert not list(probe.folder.glob("*"))


def test_a_function_that_its_name_does_not_find_is_left_to_jax(probe):
    probe.function = jax.jit(probe.function.__wrapped__)
    assert afresh(probe)
    assert not list(probe.folder.glob("*"))


def test_a_keyword_that_is_not_static_is_left_to_jax(probe):
    assert afresh(probe, state=1.0)
    assert afresh(probe, state=ROWS)
    assert not list(probe.folder.glob("*"))


def test_nothing_is_kept_where_jaxs_cache_is_off(probe):
    configure({"jax_compilation_cache_dir": None})
    assert afresh(probe)
    assert not probe.folder.exists()


def test_a_folder_that_cannot_be_made_is_done_without(probe):
    probe.folder.touch()
    probe.folder.chmod(0o400)
    assert afresh(probe)
    assert afresh(probe)


def test_a_program_that_jaxs_cache_holds_is_kept_with_its_machine_code(probe):
    with mock.patch.object(executables, "_is_on", lambda: False):
        afresh(probe)
        afresh(probe)
    assert afresh(probe, forget=False)
    assert not afresh(probe)


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:-99] + bytes(99), lambda _: b""])
def test_a_damaged_entry_is_compiled_again(probe, damage):
    afresh(probe)
    [path] = probe.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert afresh(probe)
    assert not afresh(probe)


def test_a_kept_program_consumes_a_donated_state(probe):
    bundle = Bundle(WEIGHTS, CONFIG)
    for _ in range(2):
        executables._programs.clear()
        state = sharding.place(ROWS, bundle.mesh, "batch")
        bundle.run(probe.function, ROWS, state)
        assert state.is_deleted()
    assert probe.compilations.call_count == 1


def test_a_state_has_a_program_for_each_layout_and_not_for_each_spelling(probe):
    bundle = Bundle(WEIGHTS, CONFIG)
    for axes, programs in ((), 1), ((None,), 1), (("batch",), 2):
        bundle.run(probe.function, ROWS, sharding.place(ROWS, bundle.mesh, *axes))
        assert probe.compilations.call_count == programs


def test_only_entries_long_unused_are_removed(probe):
    afresh(probe, factor=1)
    afresh(probe, factor=2)
    for path in probe.folder.iterdir():
        os.utime(path, (0, 0))
    afresh(probe, factor=2)
    afresh(probe, factor=3)
    assert not afresh(probe, factor=2)
    assert afresh(probe, factor=1)


def test_threads_keep_each_program_once_while_another_compiles(probe, monkeypatch):
    model = Bundle(sharding.place(WEIGHTS, sharding.make_mesh(devices=jax.devices()[:1])), CONFIG)
    is_compiling, switched_off = threading.Event(), executables._without_jax_cache

    @contextlib.contextmanager
    def slowly():
        with switched_off():
            is_compiling.set()
            time.sleep(0.2)
            yield

    monkeypatch.setattr(executables, "_without_jax_cache", slowly)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model.run, probe.function, ROWS, factor=2)]
        assert is_compiling.wait(60)
        calls += [pool.submit(model.run, probe.function, ROWS, factor=x) for x in (2, 3, 3)]
    np.testing.assert_allclose(calls[3].result() - calls[1].result(), ROWS, atol=1e-5)
    assert probe.traces == probe.compilations.call_count == len(list(probe.folder.iterdir())) == 2

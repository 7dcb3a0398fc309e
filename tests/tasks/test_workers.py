import itertools
import signal
import threading
import types

import jax
import numpy as np
import pytest

from transformer.tasks import workers


def bundle(run=None, devices=1):
    return types.SimpleNamespace(run=run, running=None, mesh=types.SimpleNamespace(size=devices))


def test_one_cpu_runs_two_batches_at_once_and_answers_in_order():
    second_has_ended = threading.Event()

    def run(function, batch, shift, factor):
        assert batch != 0 or second_has_ended.wait(30)
        if batch == 1:
            second_has_ended.set()
        return np.array(function(batch) * factor + shift)

    batches = zip("abcdefg", range(7), strict=True)
    found = workers.run_each(bundle(run), abs, batches, 1, factor=10)
    assert list(found) == list(zip("abcdefg", range(1, 71, 10), strict=True))


@pytest.mark.parametrize(("devices", "batches"), [(2, 9), (1, 1), (1, 0)])
def test_several_devices_or_one_batch_stay_on_the_callers_thread(devices, batches):
    threads = []
    model = bundle(lambda _, x: threads.append(threading.current_thread()) or x, devices)
    found = list(workers.run_each(model, None, enumerate(range(batches))))
    assert found == list(enumerate(range(batches)))
    assert threads == [threading.current_thread()] * batches


@pytest.mark.parametrize("devices", [1, 2])
def test_only_a_few_batches_are_read_ahead(devices):
    numbers = itertools.count()
    found = workers.run_each(bundle(lambda _, x: x, devices), None, ((n, n) for n in numbers))
    assert next(found) == (0, 0)
    found.close()
    assert next(numbers) == workers.AHEAD + 1


def test_a_batch_that_fails_raises_after_the_answers_before_it():
    found = workers.run_each(bundle(lambda _, x: 6 // x), None, enumerate([3, 2, 0, 1]))
    assert [next(found), next(found)] == [(0, 2), (1, 3)]
    with pytest.raises(ZeroDivisionError):
        next(found)


def test_jobs_run_side_by_side():
    both = threading.Barrier(2, timeout=30)

    def job(letters):
        for letter in letters:
            both.wait()
            yield letter

    assert workers.side_by_side(bundle(), [job("ab"), job("cd")]) == list("abcd")


@pytest.mark.parametrize("failing_first", [True, False])
def test_a_job_that_fails_stops_the_other(failing_first):
    has_begun = threading.Event()

    def endless():
        while True:
            has_begun.set()
            yield

    def failing():
        assert has_begun.wait(30)
        yield 1 // 0

    with pytest.raises(ZeroDivisionError):
        workers.side_by_side(bundle(), [failing(), endless()][:: 1 if failing_first else -1])


def wait_for_the_workers():
    for thread in threading.enumerate():
        if thread.name.startswith(workers.__name__):
            thread.join(30)
    assert not workers.are_busy()


def test_an_interruption_stops_every_job():
    both, caller, ended = threading.Barrier(2, timeout=30), threading.get_ident(), threading.Event()

    def job():
        if both.wait() == 0:
            signal.pthread_kill(caller, signal.SIGINT)
        while not ended.wait(0.01):
            yield

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.side_by_side(bundle(), [job(), job()])
        wait_for_the_workers()
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)


def test_leaving_early_waits_for_no_running_batch_and_drops_the_others():
    has_left, ran = threading.Event(), []

    def run(_, batch):
        ran.append((batch, batch == 0 or has_left.wait(30)))

    found = workers.run_each(bundle(run), None, enumerate(range(9)))
    next(found)
    found.close()
    assert workers.are_busy() or len(ran) == 1
    has_left.set()
    wait_for_the_workers()
    assert set(ran) <= {(0, True), (1, True), (2, True)}


@pytest.mark.parametrize("context", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_debugging_contexts_hold_for_every_batch(context):
    seen = []
    with context(True):
        model = bundle(lambda *_: seen.append(jax.config.values))
        list(workers.run_each(model, None, enumerate(range(3))))
        assert seen == [jax.config.values] * 3

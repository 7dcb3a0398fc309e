import dataclasses
import itertools

import numpy as np
import pytest

from tests import runs, tiny
from tests.tasks.encoders import untrained
from transformer import Model
from transformer.decoding.beam import Rules
from transformer.tasks.translation import scheduling

SIZES = [40, 3, 17, 1, 9, 16, 2, 5, 30, 7, 12, 4, 6]


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        ({"positions": "rotary"}, {"beams": 3, "n_best": 2}),
        ({"positions": "relative"}, {"beams": 1}),
        (
            {"family": "recurrent", "recurrent_attention": "dot"},
            {"beams": 2, "early_stopping": True},
        ),
    ],
)
def test_a_queue_finds_what_batches_find(changes, rules, monkeypatch):
    config = tiny.config(max_length=48, **changes)
    params, rules = tiny.params(config), Rules(1, 2, banned_ids=(0,), **rules)
    sources = [tiny.tokens(seed, size).tolist() for seed, size in enumerate(SIZES * 2)]
    # Four rows in each queue, and so little room that they outgrow it.
    monkeypatch.setattr(scheduling, "QUEUE_FLOPS", 0)
    monkeypatch.setattr(scheduling, "QUEUE_BEAMS", 8 * rules.beams)
    monkeypatch.setattr(scheduling, "_room", lambda _, __, needed: 6 if needed < 6 else 48)
    monkeypatch.setattr(
        scheduling, "padded_length", lambda _, length, finely: 48 if length > 16 else 16
    )
    with runs.on_devices(1):
        model = Model(params, config)
        expected = dict(scheduling._in_batches(model, sources, rules, 1.0))
        monkeypatch.delattr(scheduling, "_in_batches")
        found = list(scheduling.search_each(model, sources, rules, 1.0))
    assert sorted(index for index, _ in found) == list(range(len(sources)))
    assert len({int(outputs.lengths[0]) for _, outputs in found}) > 3
    for index, outputs in found:
        np.testing.assert_array_equal(outputs.lengths, expected[index].lengths)
        np.testing.assert_allclose(outputs.scores, expected[index].scores, 1e-4)
        for ours, theirs, length in zip(outputs[0], expected[index][0], outputs[1], strict=True):
            np.testing.assert_array_equal(ours[:length], theirs[:length])


def test_a_large_job_on_one_cpu_takes_the_queue_and_keeps_its_order(monkeypatch):
    config = dataclasses.replace(untrained.model("none").config, family="encoder_decoder")
    config = dataclasses.replace(config, token_types=0, classes=0)
    lines, taken, queue = ["the cat", "", "a", "dog ran to", "mat"], [], scheduling._in_a_queue
    monkeypatch.setattr(scheduling, "_in_a_queue", lambda *x: taken.append(1) or queue(*x))
    with runs.on_devices(1):
        model = Model(tiny.params(config), config, untrained.tokenizer())
        small = model.translate(lines, beam=2)
        assert not taken
        monkeypatch.setattr(scheduling, "QUEUE_FLOPS", 0)
        assert model.translate(lines, beam=2) == small
    assert taken


def test_a_queue_of_one_row_goes_on_when_it_grows_while_the_last_sentence_waits(monkeypatch):
    config, rules = tiny.config(max_length=12), Rules(1, 2, beams=1, banned_ids=(0,))
    sources, calls, run = [[5, 6, 7], [8, 9]], itertools.count(), Model.run

    def counted(*arguments, **options):
        assert next(calls) < 30, "The queue makes no progress."
        return run(*arguments, **options)

    monkeypatch.setattr(Model, "run", counted)
    monkeypatch.setattr(scheduling, "QUEUE_BEAMS", 1)
    monkeypatch.setattr(scheduling, "_room", lambda _, __, needed: 1 if needed < 1 else 12)
    with runs.on_devices(1):
        model = Model(tiny.params(config), config)
        found = scheduling._in_a_queue(model, sources, [0, 1], rules, 1.0)
        assert sorted(index for ended in found for index, _ in ended) == [0, 1]

import jax
import numpy as np
import pytest

from tests import tiny
from tests.tasks.encoders import untrained
from transformer.config import DataConfig
from transformer.data.encoding import encode_rows
from transformer.data.order import row_seeds
from transformer.models.losses import loss
from transformer.ops.losses import cross_entropy
from transformer.tasks.encoders import classification, labels, masked_words
from transformer.tasks.encoders.augmentation import augment
from transformer.tasks.encoders.inputs import text_inputs
from transformer.tasks.encoders.rows import scoring_rows

PAIRS = [("a", "b"), ("cat", "do"), ("t", "he"), ("the cat sat on the mat", "dog"), ("x" * 20,) * 2]


@pytest.mark.parametrize("pooling", ["first", "mean", "max"])
def test_packed_pairs_get_the_logits_that_they_have_alone(pooling):
    model = untrained.model(pooling=pooling, positions="learned")
    rows = scoring_rows(model, DataConfig(truncate=True), "pairs", list(zip(*PAIRS, strict=True)))
    indices = np.array([*range(len(rows)), -1])
    batch = classification.as_split(rows, np.arange(5), 2).take(indices, indices)
    real = batch["weights"] == 1
    assert real.sum(1).max() > 1 and sorted(batch["labels"][real]) == [0, 1, 2, 3, 4]
    packed = labels.batch_logits(model.params, model.config, batch)
    alone = untrained.forward(model.params, model.config, text_inputs(model, PAIRS, truncate=True))
    tiny.assert_close(packed[real], alone.logits[batch["labels"][real]])


def test_a_pair_has_token_types_and_its_longer_text_is_cut_first():
    model = untrained.model()
    inputs = text_inputs(model, [PAIRS[1], PAIRS[3]], truncate=True)
    assert "".join(model.tokenizer.pieces(inputs["tokens"][1])) == "<s>the cat sa</s>dog</s>"
    assert inputs["token_types"].tolist() == [[0] * 5 + [1] * 3 + [0] * 8, [0] * 12 + [1] * 4]


def test_masks_follow_berts_shares_and_the_seed_of_their_own_row():
    tokenizer = untrained.tokenizer()
    rows = encode_rows(tokenizer, ["the cat sat on a mat"] * 4, 48, start=True)
    split, indices, seeds = (
        masked_words.as_split(rows, tokenizer),
        np.zeros(999, int),
        row_seeds(999, 0, 0),
    )
    batch, [plain] = split.take(indices, seeds), rows.take(indices)
    chosen = batch["weights"] == 1
    shown = np.take_along_axis(batch["tokens"], batch["places"], 1)[chosen]
    answers = np.take_along_axis(plain.tokens, batch["places"], 1)[chosen]
    assert (chosen.sum(1) == 6).all() and (batch["labels"][chosen] == answers).all()
    assert not tokenizer.special_ids & set(answers)
    assert tokenizer.special_ids & set(shown) == {tokenizer.mask_id}
    assert (batch["tokens"] != plain.tokens).sum() == (shown != answers).sum()
    assert np.mean(shown == tokenizer.mask_id) == pytest.approx(0.8, abs=0.02)
    assert np.mean(shown == answers) == pytest.approx(0.1, abs=0.02)
    assert len(np.unique(batch["tokens"], axis=0)) > 990
    again = split.take(np.array([0, -1]), seeds[7:9])
    assert (again["tokens"][0] == batch["tokens"][7]).all() and not again["weights"][1].any()


def test_the_loss_at_the_masked_places_is_that_of_the_full_logits():
    model = untrained.model("masked_words")
    rows = encode_rows(model.tokenizer, ["the cat sat on", "a dog", "ran"], 16, start=True)
    batch = masked_words.as_split(rows, model.tokenizer).take(np.arange(2), row_seeds(2, 0, 0))
    inputs = {name: batch[name] for name in ("tokens", "segment_ids")}
    full = untrained.forward(model.params, model.config, inputs).logits
    picked = np.take_along_axis(np.asarray(full), batch["places"][..., None], 1)
    expected = cross_entropy(picked, batch["labels"], batch["weights"])
    tiny.assert_close(jax.jit(loss)(model.params, model.config, batch), expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_follows_the_seed_and_mirrors_only_when_asked(channels):
    pixels, seeds = np.zeros((200, 16, 16, channels), np.uint8), row_seeds(200, 0, 0)
    pixels[:, :, 8:] = 255
    for flip, share in ((False, 0), (True, 0.5)):
        changed = augment(pixels, seeds, flip)
        assert np.mean(changed[:, 8, 2, 0] == 255) == pytest.approx(share, abs=0.1 * flip)
        assert changed.mean() == pytest.approx(127.5, abs=3)
        assert len(np.unique(changed, axis=0)) > 190
        assert (augment(pixels[:1], seeds[9:10], flip) == changed[9]).all()

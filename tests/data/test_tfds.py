import io
import os
import socket
import sys

import numpy as np
import pytest
from PIL import Image

from tests import runs
from tests.commands import command
from transformer.config import DataConfig
from transformer.data.images import read_pixels
from transformer.data.sources import open_split
from transformer.errors import UserError

pytest.importorskip("array_record")

PAIR = ("source", "target")
PAIRS = [("A café.", "Un cafe\u0301."), ("Two dogs.", "Deux chiens."), ("Yes.", "Oui.")]
IMAGES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5, 1)


@pytest.fixture(scope="module", autouse=True)
def no_network():
    def refuse(*arguments, **options):
        pytest.fail("TFDS tried to reach the network")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", refuse)
        patch.setattr(socket.socket, "connect", refuse)
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    import tensorflow_datasets as tfds

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "toy"
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name="small")]  # noqa: RUF012

        def _info(self):
            features = {
                "en": tfds.features.Text(),
                "fr": tfds.features.Text(),
                "extra": {"note": np.str_},
                "image": tfds.features.Image(shape=(4, 5, 1)),
                "label": tfds.features.ClassLabel(names=["zebra", "007"]),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("en", "fr"),
                disable_shuffling=True,
            )

        def _split_generators(self, dl_manager):
            labels = {"train": [0, 1, 0], "validation": [1], "test": [-1, -1]}
            return {split: self._generate_examples(some) for split, some in labels.items()}

        def _generate_examples(self, labels):
            for n, label in enumerate(labels):
                texts = {"en": PAIRS[n][0], "fr": PAIRS[n][1], "extra": {"note": f"note {n}"}}
                png = io.BytesIO()
                Image.fromarray(IMAGES[n, ..., 0]).save(png, "png")
                yield n, {**texts, "image": png.getvalue(), "label": label}

    folder = tmp_path_factory.mktemp("tfds")
    Toy(data_dir=folder, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return str(folder)


def values(root, split="train", fields=PAIR, dataset="tfds:toy", **keys):
    source = open_split(DataConfig(dataset=dataset, tfds_dir=root, **keys), split, fields)
    return source and [example.values for example in source]


@pytest.mark.parametrize("dataset", ["tfds:toy", "tfds:toy/small", "tfds:toy/small:1.0.0"])
def test_a_prepared_set_is_read_as_nfc_without_tensorflow(root, dataset):
    assert values(root, dataset=dataset) == [("A café.", "Un café."), *PAIRS[1:]]
    assert values(root, "valid", dataset=dataset) == [("A café.", "Un café.")]
    assert "tensorflow" not in sys.modules


def test_a_prepared_set_trains_through_the_same_command(root, tmp_path):
    settings = {"data.dataset": "tfds:toy", "data.tfds_dir": root, "train.steps": 60}
    with runs.on_devices(1):
        assert command(*runs.arguments(tmp_path / "run", settings)).status == 0
        assert runs.load(tmp_path / "run").translate("Two dogs.") == "Deux chiens."


def test_keys_choose_the_features(root):
    assert values(root, source="fr")[2] == ("Oui.", "Yes.")
    assert values(root, source="extra.note", target="en")[2] == ("note 2", "Yes.")
    assert values(root, fields=("text", "label"), text="fr")[1] == ("Deux chiens.", "007")


def test_the_fingerprint_follows_the_split_and_the_features(root):
    def fingerprint(split, **keys):
        data = DataConfig(dataset="tfds:toy", tfds_dir=root, **keys)
        return open_split(data, split, PAIR).fingerprint()

    assert fingerprint("train") == fingerprint("train", source="en", target="fr")
    assert fingerprint("valid") != fingerprint("train") != fingerprint("train", source="fr")


def test_images_come_with_the_names_of_their_labels(root):
    images, labels = zip(*values(root, fields=("image", "label")), strict=True)
    pixels = [read_pixels(image, "It", 5, 1, Image.Resampling.NEAREST) for image in images]
    np.testing.assert_array_equal(np.stack(pixels), IMAGES[:, [0, 1, 2, 2, 3]], strict=True)
    assert labels == ("zebra", "007", "zebra")
    assert values(root, "test", ("image", "label")) is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "de"}, "no column 'de'.*'en'.*data.source"),
        ({"source": "label"}, "is a ClassLabel"),
        ({"dataset": "tfds:toy/large"}, "configs of it are: small"),
        ({"dataset": "tfds:wmt14_translate/de-en"}, "tfds build wmt14_translate/de-en --file"),
        ({"dataset": "tfds:../toy"}, "is not tfds:NAME"),
        ({"dataset": "tfds:multi30k/en-es"}, "cannot be 'en-es'"),
    ],
)
def test_mistakes_are_explained(root, keys, message):
    with pytest.raises(UserError, match=message):
        values(root, **keys)


@pytest.mark.slow
@pytest.mark.skipif("TRANSFORMER_DATA" not in os.environ, reason="needs the public data")
def test_the_multi30k_builder_gives_the_pairs_of_the_named_set(tmp_path, capsys):
    for split in ("train", "valid", "test"):
        named = values(None, split, dataset="multi30k", target="fr")
        assert values(str(tmp_path), split, dataset="tfds:multi30k/en-fr") == named
    assert capsys.readouterr().out == ""

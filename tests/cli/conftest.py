import pytest

import transformer
from tests import runs, tiny
from tests.commands import command
from tests.tasks.encoders import untrained
from transformer.data import grammar
from transformer.tasks.chat.templates import PLAIN_TEMPLATE


@pytest.fixture(autouse=True)
def one_device():
    with runs.on_devices(1):
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with `train.en`, `train.fr`, `test.en` and `test.fr`, from the demo's grammar."""
    folder = tmp_path_factory.mktemp("parallel text")
    for split, count in ("train", 1500), ("test", 11):
        sides = zip(*grammar.sentences()[split][:count], strict=True)
        for language, lines in zip(("en", "fr"), sides, strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="session")
def trained(corpus):
    """A small translator's run folder, and how the command that trained it ended."""
    files = f"data.train=[{corpus / 'train.en'},{corpus / 'train.fr'}]"
    size = [
        "model.width=32",
        "model.mlp_width=64",
        "model.encoder_layers=1",
        "model.decoder_layers=1",
    ]
    budget = [
        "train.steps=300",
        "train.batch_size=16",
        "train.validate_every=150",
        "model.dropout=0",
    ]
    with runs.on_devices(1):
        ended = command("train", "translate", files, *size, *budget, "--out", corpus / "run")
    assert ended.status == 0, ended.errors
    return corpus / "run", ended


@pytest.fixture(scope="session")
def run(trained):
    return trained[0]


@pytest.fixture(scope="session")
def untrained_models(tmp_path_factory):
    """A folder of exports with drawn weights: `classifier`, `masked`, `vit` and `gpt`."""
    folder = tmp_path_factory.mktemp("models")
    tokenizer = untrained.tokenizer().with_chat_template(PLAIN_TEMPLATE)
    decoder = tiny.config(family="decoder", vocab_size=tokenizer.vocab_size, max_length=64)
    for name, model in {
        "classifier": untrained.model(pairs=False),
        "masked": untrained.model("masked_words"),
        "vit": untrained.model(family="vision", image_size=8, patch_size=4),
        "gpt": transformer.Model(tiny.params(decoder), decoder, tokenizer),
    }.items():
        model.save(folder / name)
    return folder

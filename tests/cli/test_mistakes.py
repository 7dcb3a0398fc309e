"""What a new user is likely to get wrong: one message that names the cause, and exit status 2."""

import shlex
import shutil
from unittest import mock

import pytest
from PIL import Image

from tests import runs
from tests.commands import command

PAIRS = "train translate data.train=[a.en,a.fr]"
FILES = {
    "a.en": b"The dog sees a cat.\nThe cat sees a dog.\nThe bees find a book.\n",
    "a.fr": b"Le chien voit un chat.\nLe chat voit un chien.\nLes abeilles trouvent un livre.\n",
    "short.fr": b"Le chien voit un chat.\n",
    "empty.txt": b"",
    "latin.txt": "The dog.\nThe cat.\nThe café.\n".encode("cp1252"),
    "wide.txt": "The dog.\n".encode("utf-16"),
    "fake.txt.gz": b"The dog.\n",
    "sheet.xlsx": b"PK\x03\x04",
    "pairs.csv": b"english,french\nThe dog sees.,Le chien voit.\nThe cat sees.,Le chat voit.\n",
    "reviews.csv": b"review,stars\nIt is good,5\nIt is bad,1\n",
    "unlabelled.csv": b"text,label\nIt is good,5\nIt is bad,\n",
    "array.json": b'[\n{"source": "a", "target": "b"}\n]\n',
    "roles.jsonl": b'{"messages": [{"role": "human", "content": "Hi"}]}\n',
    "prompts.jsonl": b'{"prompt": "Hi", "completion": "Hello"}\n',
    "typo.yaml": b"extends: translate\ntrain:\n  epoch: 3\n",
    "tabs.yaml": b"train:\n\tepochs: 3\n",
    "notes/todo.txt": b"Train a model.\n",
}

BEFORE_ANY_MODEL = {
    "trian demo": "Did you mean 'train'",
    "train translat": "Did you mean translate?",
    "train mine.yaml": "neither a config file nor the name of a shipped config",
    "train translate": "Name your files with data.train=[source.txt,target.txt]",
    "train a.en a.fr": "a.en is not a config",
    "train translate a.en a.fr": "Two files are written data.train=[source,target]",
    "train translate data.train=[a.en, a.fr]": "Put none inside the brackets",
    "train translate data.train = [a.en,a.fr]": "Put no space around `=`",
    "train translate data.train=a.en,a.fr": "[source,target], with brackets",
    "train translate data.train=a.en": "Give one file for each",
    "train translate data.train=[a.en,b.fr]": "There is no file 'b.fr'",
    "train translate data.train=[a.en,short.fr]": "a.en has 3 lines and short.fr has 1 line",
    "train translate data.train=[empty.txt,empty.txt]": "no example with text",
    "train translate data.train=[latin.txt,a.fr]": "latin.txt, line 3, is not utf-8",
    "train translate data.train=notes": "notes is a folder",
    "train translate data.train=sheet.xlsx": "Save the sheet as CSV",
    "train translate data.train=array.json": "one whole {...} on each line",
    "train translate data.train=pairs.csv": "'english', 'french'. Set data.source and data.target",
    "train translate data.dataset=multi30": "Did you mean multi30k?",
    f"{PAIRS} --epochs 3": "Did you mean train.epochs=VALUE?",
    f"{PAIRS} --batch-size=8": "Did you mean train.batch_size=VALUE?",
    f"{PAIRS} --lr 1e-3": "Did you mean optimizer.learning_rate=VALUE?",
    f"{PAIRS} --output mine": "Did you mean --out?",
    f"{PAIRS} epochs=3": "train.epochs",
    f"{PAIRS} train.epohcs=3": "Did you mean train.epochs?",
    f"{PAIRS} train.epochs=ten": "train.epochs cannot be 'ten'",
    f"{PAIRS} model.dropout=10": "below 1",
    f"{PAIRS} model.width=100 model.heads=8": "model.heads=8 does not divide model.width=100",
    f"{PAIRS} model.positions=rope": "rotary",
    "train translate data.train=[a.en,short.fr] model.precision=int8": "int8 is for inference",
    f"{PAIRS} data.test=[b.en,b.fr]": "There is no file 'b.en'",
    f"{PAIRS} parallel.fsdp=3": "does not divide the number of devices",
    f"{PAIRS} init_from=notes/run": "There is no such folder",
    f"{PAIRS} --out notes": "holds other files, such as todo.txt",
    f"{PAIRS} --out a.en": "is a file",
    f"{PAIRS} --out a.en/run": "Cannot write to",
    "train typo.yaml": "Did you mean train.epochs?",
    "train tabs.yaml": "Indent with spaces",
    "train classify data.train=reviews.csv": "'review', 'stars'. Set data.text and data.label",
    "train classify data.train=unlabelled.csv": "row 3, has an empty label",
    "train classify_images data.train=loose": "one subfolder of images for each class",
    "train chat data.train=a.en": "Conversations are read from .jsonl",
    "train chat data.train=prompts.jsonl": "Its columns are 'prompt', 'completion'",
    "translate": "Missing argument 'MODEL'",
    "translate a.en": "It is a file. Give the folder",
    "translate notes/run": "There is no such folder",
    "translate notes": "config.json",
    "translate run a.en": "Name a file with --input",
    "translate run --input a.eng": "Did you mean a.en?",
    "translate run --input a.en --output a.en": "a.en is also an input",
    "translate run --input 'a.*' --output a.fr": "a.fr is also an input",
    "translate run --input a.en --output out/a.fr": "there is no folder",
    "translate run --input a.en --output a.fr/out": "Cannot write a.fr/out",
    "translate run --input a.en --output notes": "it is a folder",
    "translate run --input latin.txt": "latin.txt, line 3, is not utf-8",
    "translate run --input wide.txt": "--encoding",
    "translate run --input a.en --encoding ansi": "There is no encoding 'ansi'",
    "translate run --input fake.txt.gz": "not gzipped",
    "translate run --input sheet.xlsx": "Save the sheet as CSV",
    "translate run --input pairs.csv": "(--source, outside training)",
    "translate run --input a.en --source en": "--input must be a table",
    "translate run --beam 0": "at least 1, at most 128",
    "translate run --beam wide": "Invalid value for '--beam'",
    "translate run --beams 4": "--beam",
    "translate run --checkpoint latest": "'best', 'last'",
    "evaluate run a.en a.fr": "a.en needs --data in front of it",
    "evaluate run --data a.en b.fr": "There is no file 'b.fr'",
    "evaluate run --data a.en,a.fr": "with brackets",
    "evaluate run --data sheet.xlsx": "Save the sheet as CSV",
    "evaluate run --bleu-tokenizer chinese": "zh",
    "generate gpt Once --temperature -1": "temperature cannot be -1",
    "generate gpt Once --top-p 90": "at most 1",
    "generate gpt Once --input a.en": "not both",
    "generate gpt --input prompts.jsonl": "(--text, outside training)",
    "predict classifier --input sheet.xlsx": "Save the sheet as CSV",
    "predict classifier --input reviews.csv --output reviews.csv": "is also an input",
    "embed classifier --input a.en": "Missing option '--output'",
    "embed classifier --input b.en --output a.npy": "There is no file 'b.en'",
    "attention run dog --output page.pdf": ".html or .png",
    "attention run dog --output a.html --layers 1-3": "such as 0,5",
}
WITH_A_MODEL = {
    "translate unsaved": "has no checkpoint yet",
    "translate run/checkpoints/300": "Give a run folder",
    "translate gpt": "translate does not fit this model. These do: generate, chat",
    "translate run --beam 2 --n-best 3": "the beam of 2",
    "translate run --input notes": "directory",
    "chat run": "chat does not fit this model. These do: translate",
    "predict run dog": "predict does not fit this model",
    "evaluate run --data a.en": "Give one file for each",
    "evaluate run --data [a.en, short.fr]": "a.en has 3 lines and short.fr has 1 line",
    "evaluate run --data pairs.csv": "(--source and --target, outside training)",
    "evaluate run --data a.en a.fr --output a.fr": "a.fr is also an input",
    "evaluate run --data '?.en' '?.fr' --output a.fr": "a.fr is also an input",
    "evaluate classifier": "Give some with --data",
    "evaluate classifier --data reviews.csv": "(--text and --label, outside training)",
    "evaluate gpt --data roles.jsonl": "conversation 1: Turn 1 needs a role: system, user",
    "evaluate gpt --data prompts.jsonl": "Its columns are 'prompt', 'completion'",
    "generate gpt Once --checkpoint last": "not a run folder",
    "predict classifier --input reviews.csv": "(--text, outside training)",
    "predict classifier good --top 0": "1 or more",
    "predict masked 'a <mask>'": "has no [MASK]",
    "predict vit a.en": "is none of JPEG, PNG",
    "predict vit b.png": "Cannot read b.png",
    "attention run dog --output a.html --layers 7": "Choose layers from 0 to 0",
    "attention run dog --output out/a.html": "there is no folder",
    "export run --output notes": "holds todo.txt",
    "export run --output run": "which no export wrote",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, run, untrained_models):
    """A user's folder, with files and models."""
    folder = tmp_path_factory.mktemp("home")
    shutil.copytree(untrained_models, folder, dirs_exist_ok=True)
    shutil.copytree(run, folder / "run")
    shutil.copytree(run, folder / "unsaved", ignore=shutil.ignore_patterns("checkpoints"))
    for name in ("notes", "loose"):
        (folder / name).mkdir()
    Image.new("RGB", (8, 8)).save(folder / "loose/cat.png")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(("line", "cause"), (BEFORE_ANY_MODEL | WITH_A_MODEL).items())
def test_a_mistake_gets_one_message_and_changes_no_file(line, cause, home, monkeypatch):
    monkeypatch.chdir(home)
    if line in BEFORE_ANY_MODEL:
        for slow in "training.saved.open_run", "hub.weights.read_params", "training.run.Loop":
            monkeypatch.setattr(f"transformer.{slow}", mock.Mock(side_effect=AssertionError(slow)))
    before = runs.contents(home)
    ended = command(*shlex.split(line))
    assert (ended.status, ended.output) == (2, "")
    [message] = ended.errors.split("Error: ")[1:]
    assert cause in message
    assert len(message) < 400
    assert runs.contents(home) == before


@pytest.mark.parametrize("line", ["predict classifier a.en", "generate gpt a.en --temperature 0"])
def test_a_file_name_that_is_taken_as_text_gets_a_warning(line, home, monkeypatch):
    monkeypatch.chdir(home)
    ended = command(*line.split())
    assert ended.status == 0
    assert "a.en is taken as text. To read the file of that name, use --input." in ended.errors

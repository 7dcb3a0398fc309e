"""Two files of sentences in, a translator out, through the commands that a user types."""

import gzip
import json
import os
import select
import subprocess
import sys

import pytest
import sacrebleu

from tests import runs
from tests.commands import command


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def test_training_reports_on_standard_error_and_fills_the_run_folder(trained):
    folder, ended = trained
    assert ended.output == ""
    assert "75 of the 1,500 examples are held out" in ended.errors
    assert ended.errors.count("reference:") == 3
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list(folder.glob("tensorboard/events.*"))
    assert [step for step, _ in runs.logged(folder, "tokens_per_second")] == [*range(50, 301, 50)]
    assert [step for step, _ in runs.logged(folder, "valid_loss")] == [150, 300]


def test_unseen_sentences_are_translated_and_scored_as_sacrebleu_does(run, corpus, tmp_path):
    source, references = corpus / "test.en", lines(corpus / "test.fr")
    outputs = command("translate", run, "--input", source).output.splitlines()
    assert sum(a == b for a, b in zip(outputs, references, strict=True)) >= 6

    saved = tmp_path / "outputs.txt"
    ended = command(
        "evaluate", run, "--data", source, corpus / "test.fr", "--json", "--output", saved
    )
    scores = json.loads(ended.output)
    assert lines(saved) == outputs
    assert scores["examples"] == 11
    assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [references]).score
    assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    assert "tok:13a" in scores["bleu_signature"]


def test_with_no_data_evaluate_gives_the_best_validation_loss(run):
    scores = json.loads(command("evaluate", run, "--json", "--beam", 1).output)
    assert scores["examples"] == 75
    assert scores["loss"] == pytest.approx(min(x for _, x in runs.logged(run, "valid_loss")), 1e-4)


def test_a_model_does_not_differ_from_itself(run, corpus):
    data = corpus / "test.en", corpus / "test.fr"
    scores = json.loads(
        command("evaluate", run, "--data", *data, "--against", run, "--json").output
    )
    assert scores["against_bleu"] == pytest.approx(scores["bleu"])
    assert scores["bleu_p_value"] == 1
    assert "bs:1000" in scores["bleu_test_signature"]


def test_blank_lines_stay_in_place_and_odd_separators_add_none(run):
    text = "The dog sees a cat.\n\n   \nThe dog\u2028sees\ra\x85cat.\n"
    first, *blanks, last = command("translate", run, stdin=text.encode()).output.splitlines()
    assert blanks == ["", ""]
    assert first and last


def test_a_windows_file_gzipped_translates_as_the_clean_one(run, corpus, tmp_path):
    messy = tmp_path / "messy.en.gz"
    messy.write_bytes(gzip.compress("\r\n".join(lines(corpus / "test.en")).encode("utf-8-sig")))
    clean = command("translate", run, "--input", corpus / "test.en")
    assert command("translate", run, "--input", messy).output == clean.output


def test_a_long_line_is_translated_sentence_by_sentence_unless_it_may_be_cut(run, corpus):
    sentences = lines(corpus / "test.en")
    apart = command("translate", run, "--input", corpus / "test.en").output.splitlines()
    text = f"{sentences[0]}\n{' '.join(sentences)}\n".encode()

    ended = command("translate", run, stdin=text)
    assert ended.output.splitlines() == [apart[0], " ".join(apart)]
    assert "translated in pieces: 1, such as line 2" in ended.errors
    assert (
        "truncated: 1, such as line 2" in command("translate", run, "--truncate", stdin=text).errors
    )


def test_an_n_best_list_is_ranked_and_opens_with_the_translation(run):
    text = b"The dog sees a cat.\n"
    rows = [
        x.split("\t")
        for x in command("translate", run, "--n-best", 3, stdin=text).output.splitlines()
    ]
    numbers, scores, texts = zip(*rows, strict=True)
    assert numbers == ("1", "1", "1")
    assert list(scores) == sorted(scores, key=float, reverse=True)
    assert texts[0] + "\n" == command("translate", run, stdin=text).output


def test_the_prefix_goes_in_front_as_typed(run):
    whole = command("translate", run, stdin=b"The dog sees a cat.\n").output
    assert command("translate", run, "--prefix", "The dog ", stdin=b"sees a cat.\n").output == whole


def test_help_imports_no_jax():
    code = "import sys, transformer.cli as c\ntry: c.main(['train', '-h'])\n"
    code += "finally: print('jax' in sys.modules)"
    shown = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=runs.ROOT
    )
    assert "--dry-run" in shown.stdout
    assert shown.stdout.endswith("False\n")


def in_a_process(run, line, **environment):
    """The output of `translate`, and the modules that it loaded."""
    code = "import sys, transformer.cli as c\ntry: c.main(sys.argv[1:])\n"
    code += "finally: print(*sys.modules)"
    arguments = [sys.executable, "-c", code, "translate", run]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | environment
    shown = subprocess.check_output(
        arguments, input=line, text=True, cwd=runs.ROOT, env=environment
    )
    *output, modules = shown.splitlines()
    return output, set(modules.split())


def test_translating_with_a_run_imports_nothing_that_trains_downloads_or_draws(run):
    output, loaded = in_a_process(run, "\n")
    assert output == [""]
    assert "transformer.training.saved" in loaded
    unused = {"orbax", "optax", "huggingface_hub", "safetensors", "tokenizers", "tensorboardX"}
    unused |= {"matplotlib", "sacrebleu", "pyarrow", "PIL", "jinja2", "fsspec", "flax.nnx"}
    unused |= {f"transformer.{name}" for name in ("hub", "viz", "training.run")}
    assert not unused & loaded


@pytest.mark.slow
def test_a_second_process_translates_with_the_program_of_the_first(run, tmp_path):
    line, cache = "The dog sees a cat.\n", {"TRANSFORMER_CACHE": str(tmp_path)}
    first = in_a_process(run, line, **cache)[0]
    kept = {path: path.stat().st_ino for path in tmp_path.glob("executables/*")}
    assert in_a_process(run, line, **cache)[0] == first
    assert first == command("translate", run, stdin=line.encode()).output.splitlines()
    assert {path: path.stat().st_ino for path in tmp_path.glob("executables/*")} == kept != {}


def test_a_mask_imports_no_checkpoints_data_or_tokenizers():
    code = "import sys; from transformer import attention, causal_mask; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=runs.ROOT).split()
    assert "transformer.ops.masks" in loaded
    heavy = {"orbax.checkpoint", "tensorflow_datasets", "sentencepiece", "tokenizers", "flax.nnx"}
    assert not heavy & set(loaded)


@pytest.mark.slow
def test_a_line_down_an_open_pipe_is_answered_and_a_closed_pipe_ends_quietly(run):
    arguments = [sys.executable, "-m", "transformer", "translate", run]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, cwd=runs.ROOT, bufsize=0, **pipes) as process:
        process.stdin.write(b"The dog sees a cat.\n")
        assert select.select([process.stdout], [], [], 300)[0]
        assert process.stdout.readline().startswith(b"Le ")
        process.stdout.close()
        process.stdin.write(b"The dog sees a cat.\n")
        process.stdin.close()
        assert process.stderr.read() == b""

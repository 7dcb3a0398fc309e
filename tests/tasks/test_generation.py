import dataclasses
import io
import json
from unittest import mock

import jax
import numpy as np
import pytest

import transformer
from tests import tiny
from transformer import Model, UserError, cli
from transformer.data.tokenizers import CharacterTokenizer
from transformer.tasks.generation import writer
from transformer.tasks.generation.drafts import Draft, Options


class Endless(CharacterTokenizer):
    stop_ids = ()


TOKENIZER = Endless.from_alphabet("abcdefghij \n")


def make(tokenizer=TOKENIZER, **changes):
    config = tiny.config(**{"family": "decoder", "vocab_size": tokenizer.vocab_size} | changes)
    params = tiny.params(config)
    params["embedding"]["weight"] *= 0.3  # Or it only repeats its last token.
    return Model(params, config, tokenizer)


@pytest.fixture(scope="module")
def short():
    return make(positions="learned", tie_embeddings=False)


@pytest.fixture(scope="module")
def long():
    return make(positions="rotary", max_length=600, tie_embeddings=False, vocab_size=64)


def ids(text):
    return [TOKENIZER.start_id, *TOKENIZER.encode([text])[0]]


def likeliest(model, tokens, **source):
    """The likeliest token after each of `tokens`, from one pass without a cache."""
    inputs = source | {"target_tokens" if source else "tokens": np.array([tokens])}
    logits = np.asarray(tiny.logits(model.params, model.config, inputs))
    return logits[0, :, : TOKENIZER.vocab_size].argmax(-1).tolist()


def test_greedy_text_is_that_of_the_full_forward_pass_while_the_cache_grows(long):
    prompts = ["abc", "", "jihgf edcba"]
    for prompt, text in zip(
        prompts, long.generate(prompts, max_new_tokens=300, temperature=0), strict=True
    ):
        whole = (ids(prompt) + text.tokens + [0] * 12)[:312]
        assert text.tokens == likeliest(long, whole)[len(prompt) :][:300]
        assert (text, text.reason) == (TOKENIZER.decode(text.tokens), "token limit")
        assert len(set(text.tokens)) > 2


@pytest.mark.parametrize("family", ["encoder_decoder", "recurrent"])
def test_an_encoder_decoder_is_greedy_by_default_and_stops_at_its_context(family):
    model = make(family=family, tie_embeddings=False)
    text = model.generate(["abc", "abcdefghij"])[0]
    source = np.array([[*ids("abc")[1:], TOKENIZER.end_id]])
    assert text.tokens == likeliest(model, ids("") + text.tokens, source_tokens=source)[:-1]
    assert (len(text.tokens), text.reason) == (15, "context full")
    with pytest.raises(UserError, match="17 tokens, and the model takes 16"):
        model.generate("a" * 16)


def test_a_full_context_is_stated_and_the_exact_fit_works(short):
    over, exact = (short.generate("a" * 11, max_new_tokens=n, slide=False, seed=1) for n in (8, 4))
    assert (len(over.tokens), over.reason) == (4, "context full")
    assert (exact.tokens, exact.reason) == (over.tokens, "token limit")
    assert short.generate("a" * 15, slide=False).reason == "context full"
    assert short.generate("a", max_new_tokens=0).tokens == []
    with pytest.raises(UserError, match="17 tokens, and the model takes 16"):
        short.generate("a" * 16, slide=False)


def test_a_context_slides_by_reading_its_latest_part_again(short, capsys):
    text = short.generate("abcdefghij", max_new_tokens=30, temperature=0)
    assert (len(text.tokens), text.reason, text.slid) == (30, "token limit", True)
    assert "outgrew the context of 16 tokens" in capsys.readouterr().err
    window = ids("abcdefghij")
    for token in text.tokens:
        window = ids("") + window[-11:] if len(window) == 16 else window
        assert token == likeliest(short, (window + [0] * 16)[:16])[len(window) - 1]
        window.append(token)
    short.generate("a" * 40, max_new_tokens=1)
    assert "only the end is read: 1" in capsys.readouterr().err


def test_a_seeded_result_depends_on_neither_the_batch_nor_streaming(short):
    prompts, options = ["a", "abcdefghij abc", "", "bb"], {"max_new_tokens": 25, "seed": 3}
    alone = [short.generate(prompt, **options) for prompt in prompts]
    assert short.generate(prompts, **options) == alone
    assert short.generate(prompts[::-1], **options) == alone[::-1]
    stream = short.stream("a", **options)
    pieces = list(stream)
    assert "".join(pieces) == stream.result == alone[0]
    assert len(pieces) > 5
    assert short.generate("a", max_new_tokens=25, seed=4) != alone[0]
    assert len(set(short.generate(["a"] * 4, max_new_tokens=25))) == 4


def test_fifty_lengths_and_any_settings_take_few_compilations(long):
    functions = writer._prefill, writer._sample
    before = sum(function._cache_size() for function in functions)
    for length in range(50):
        long.generate("a" * length, max_new_tokens=1 + length, top_k=length, temperature=length / 9)
    assert sum(function._cache_size() for function in functions) - before <= 4


def test_a_stop_string_ends_one_prompt_and_is_not_printed(long):
    options = {"max_new_tokens": 60, "seed": 0}
    whole = long.generate(["a", "b"], **options)
    stop = whole[0][20:25]
    first, second = long.generate(["a", "b"], stop=["zzz", stop], **options)
    assert (first, first.reason) == (whole[0].partition(stop)[0], "stop string")
    assert (second, second.reason) == (whole[1], "token limit")


@pytest.mark.parametrize(
    ("stop", "expected", "reason"),
    [
        ((), " é 🙂 ab abc", "end token"),
        ("abc", " é 🙂 ab ", "stop string"),
        (("b", "🙂 ab"), " é ", "stop string"),
        ("abcd", " é 🙂 ab abc", "end token"),
    ],
)
def test_pieces_are_whole_characters_and_never_part_of_a_stop_string(stop, expected, reason):
    tokenizer = CharacterTokenizer.from_alphabet("abc ")
    draft = Draft(tokenizer, [1], Options(stop=stop), 0, continues=True)
    draft.add([*tokenizer.encode([" é 🙂 ab abc"])[0], tokenizer.end_id, 21])
    assert ("".join(draft.pieces), draft.reason) == (expected, reason)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature cannot be"),
        ({"temperature": float("nan")}, "temperature cannot be"),
        ({"top_p": 0}, "top_p cannot be"),
        ({"max_new_tokens": 10**9}, "max_new_tokens cannot be"),
        ({"stop": [""]}, "cannot be empty"),
        ({"topk": 3}, "Did you mean top_k"),
    ],
)
def test_wrong_options_are_refused(short, options, message):
    with pytest.raises(UserError, match=message):
        short.stream("a", **options)


def test_broken_weights_are_an_error_and_not_text(short):
    broken = dataclasses.replace(short, params=jax.tree.map(lambda x: x * np.nan, short.params))
    with pytest.raises(UserError, match="not finite"):
        broken.generate("a")


def test_the_command_prints_continuations_alone(short, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli.options, "open_model", lambda *_: short)

    def command(*arguments, lines=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
        with pytest.raises(SystemExit) as leaving:
            cli.main(["generate", "MODEL", *arguments, "--seed", "2", "--max-new-tokens", "30"])
        assert leaving.value.code == 0
        return capsys.readouterr()

    expected = short.generate(["ab", ""], seed=2, max_new_tokens=30)
    out, err = command("ab")
    assert out == expected[0] + "\n"
    assert "Stopped: token limit, after 30 tokens." in err
    assert "Stopped: context full, after 13 tokens." in command("ab", "--no-slide").err
    assert command().out == expected[1] + "\n"
    assert command(lines="ab\n\n").out.count("\n") == 2
    (tmp_path / "prompts").write_text("ab\n\n")
    out = command("--input", str(tmp_path / "prompts"), "--json").out
    assert [json.loads(line)["text"] for line in out.splitlines()] == expected


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "kind", "prompts"),
    [
        ("openai-community/gpt2", "CausalLM", ["The history of the bicycle", "Café au lait is"]),
        (
            "google-t5/t5-small",
            "Seq2SeqLM",
            [
                "translate English to German: The committee met on Monday to discuss the budget "
                "for the coming year, and after a long debate about schools, hospitals and the "
                "repair of the old bridge over the river, its members agreed to raise taxes on "
                "fuel, to postpone the new library, and to ask the regional government for a loan "
                "that would be repaid over twenty years from the income of the harbour."
            ],
        ),
    ],
)
def test_64_greedy_tokens_equal_those_of_transformers(name, kind, prompts):
    peers = pytest.importorskip("transformers")
    model, tokenizer = transformer.load(name), peers.AutoTokenizer.from_pretrained(name)
    peer = getattr(peers, f"AutoModelFor{kind}").from_pretrained(name)
    for penalty in (1.0, 1.3):
        options = {"max_new_tokens": 64, "repetition_penalty": penalty}
        ours = model.generate(prompts, temperature=0, **options)
        for prompt, text in zip(prompts, ours, strict=True):
            inputs = tokenizer(prompt, return_tensors="pt")
            skipped = inputs.input_ids.shape[1] if kind == "CausalLM" else 1
            theirs = peer.generate(**inputs, do_sample=False, **options)[0, skipped:]
            assert text.tokens == theirs.tolist()
            assert len(text.tokens) == 64 or penalty != 1


@pytest.mark.parametrize(("weights", "calls"), [(writer.WEIGHTS_BETWEEN_PIECES, 2), (1, 6)])
def test_a_small_model_streams_in_fours_and_a_large_one_by_the_token(
    short, weights, calls, monkeypatch
):
    monkeypatch.setattr(writer, "WEIGHTS_BETWEEN_PIECES", weights)
    with mock.patch.object(Draft, "add", autospec=True, side_effect=Draft.add) as added:
        list(short.stream("a", max_new_tokens=6))
    assert added.call_count == calls

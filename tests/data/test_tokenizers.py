import io
import random
import subprocess
import sys
import unicodedata

import pytest
import sentencepiece
import tokenizers
from etils import epath
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from transformer.config.run import TokenizerConfig
from transformer.data.tokenizers import (
    PretrainedTokenizer,
    TextStream,
    load_tokenizer,
    open_tokenizer,
    train_tokenizer,
    training,
)
from transformer.errors import UserError

TEXTS = [
    "a dog runs through the snow",
    "the café is closed\n\nand the dog\tsleeps",
    "  two  dogs run through the café ",
    "一只狗在雪地里跑",
] * 5 + ["ß"]
AWKWARD = [" ", "  ", "\t", "\n", "\r", "\0", "▁", "▅", "\ufffd", "😀", "e\u0301", "ß", "狗", "dog"]
SPELT = ["</s>", "<s>", "<pad>", "<mask>", "<unk>", "<0x41>", "<|endoftext|>"]
any_text = st.lists(st.sampled_from(AWKWARD + SPELT) | st.text(max_size=3)).map("".join)


def byte_level():
    """Like GPT-2's: one control token has every role."""
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator(TEXTS, trainer)
    return PretrainedTokenizer(library.to_str(), 0, 0, 0, chat_template="{{ x }}", stop_ids=[9])


def word_pieces():
    """Like BERT's, saved with padding, truncation and a template."""
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "a",
        "dog",
        "##s",
        "run",
        "[",
        "]",
        "SEP",
    ]
    vocabulary = {word: token for token, word in enumerate(words)}
    library = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    library.add_special_tokens(words[:5])
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.decoder = decoders.WordPiece()
    library.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    library.enable_padding(length=9)
    library.enable_truncation(3)
    return library


@pytest.fixture(scope="module", params=["bpe", "unigram", "character", "pretrained"])
def tokenizer(request):
    if request.param == "pretrained":
        return byte_level()
    return train_tokenizer(TEXTS, TokenizerConfig(kind=request.param))


def streamed(tokenizer, ids, context=()):
    stream = TextStream(tokenizer, context)
    return "".join(map(stream.push, ids)) + stream.flush()


def as_read(tokenizer, text):
    return text if tokenizer.kind == "pretrained" else unicodedata.normalize("NFC", text)


@given(any_text)
@example("▁ a▁▁")
@example(" ".join(SPELT))
def test_any_text_round_trips_after_nfc_with_no_control_token(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.special_ids.isdisjoint(ids)
    wrapped = [tokenizer.start_id, *ids, tokenizer.end_id, tokenizer.pad_id]
    assert tokenizer.decode(wrapped) == as_read(tokenizer, text)
    assert "".join(tokenizer.pieces(ids)) == as_read(tokenizer, text)


@given(any_text, any_text)
@example("ends in \ufffd", " dog 😀😀")
@example("", "\ufffd" * 200 + " dog")
def test_a_stream_gives_what_the_ids_add_to_the_context(tokenizer, prompt, text):
    [context] = tokenizer.encode([prompt])
    ids = tokenizer.encode_continuation(text) if prompt else tokenizer.encode([text])[0]
    assert streamed(tokenizer, ids, context) == as_read(tokenizer, text)


def test_a_stream_of_random_ids_equals_decoding_them_at_once(tokenizer):
    draw = random.Random(0)
    broken = [
        token for token in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([token])
    ]
    for choices in [range(tokenizer.vocab_size), broken] * 10:
        ids = draw.choices(choices, k=300)
        assert streamed(tokenizer, ids) == tokenizer.decode(ids)


@pytest.mark.parametrize("text", ["dog ", " ", "😀", "\ufffd"])
def test_a_stream_decodes_a_bounded_number_of_tokens_at_a_time(tokenizer, text, monkeypatch):
    sizes, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert streamed(tokenizer, tokenizer.encode([text * 400])[0]) == text * 400
    assert max(sizes) < 300


def test_a_saved_tokenizer_is_the_same_one(tokenizer, tmp_path):
    tokenizer.save(epath.Path(tmp_path))
    loaded = load_tokenizer(epath.Path(tmp_path))
    assert loaded.encode(TEXTS) == tokenizer.encode(TEXTS)
    assert loaded.fingerprint() == tokenizer.fingerprint()
    for name in ("vocab_size", "special_ids", "mask_id", "stop_ids", "chat_template"):
        assert getattr(loaded, name) == getattr(tokenizer, name)


def test_control_tokens_have_names_and_wrong_ids_are_refused(tokenizer):
    [name] = tokenizer.pieces([tokenizer.end_id])
    assert tokenizer.token_id(name) == tokenizer.end_id
    assert tokenizer.token_id("no such piece") is None
    for wrong in (-1, tokenizer.vocab_size):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            tokenizer.decode([wrong])


def test_training_is_quiet_and_the_same_in_another_process():
    script = f"""
from transformer.config.run import TokenizerConfig
from transformer.data.tokenizers import train_tokenizer
for kind in ("bpe", "unigram", "character"):
    print(train_tokenizer({TEXTS!a}, TokenizerConfig(kind, 280)).fingerprint())
"""
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    configs = [TokenizerConfig(kind, 280) for kind in ("bpe", "unigram", "character")]
    assert other.stdout.split() == [train_tokenizer(TEXTS, c).fingerprint() for c in configs]
    assert other.stderr == ""


def test_the_vocabulary_shrinks_with_a_notice(capsys):
    tokenizer = train_tokenizer(TEXTS, TokenizerConfig(vocab_size=8000))
    assert f"shrinks from 8,000 to {tokenizer.vocab_size} " in capsys.readouterr().err
    assert tokenizer.pieces([tokenizer.mask_id]) == ["<mask>"]


def test_too_small_a_vocabulary_is_refused_and_the_smallest_works():
    with pytest.raises(UserError, match="at least 265"):
        train_tokenizer(TEXTS, TokenizerConfig(vocab_size=264))
    assert train_tokenizer(TEXTS, TokenizerConfig(vocab_size=265)).vocab_size == 265


@pytest.mark.parametrize("text", ["zebra " * 2000, "zebra," * 2000, "zebra ▅ zebra"])
def test_no_line_is_skipped_in_training(text):
    assert train_tokenizer(["a b", text], TokenizerConfig()).token_id("▁zebra") is not None


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("text", ["", "\n", "a", "".join(map(chr, range(0x4E00, 0x5E00)))])
def test_no_text_or_an_alphabet_larger_than_the_vocabulary_still_trains(kind, text):
    tokenizer = train_tokenizer([text], TokenizerConfig(kind, 400))
    assert tokenizer.vocab_size <= 400
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_a_large_corpus_is_sampled_evenly_within_the_bound(monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_CHARACTERS", 5000)
    sample, total = training._sample(f"{line:05}" for line in range(50_000))
    assert total == 250_000
    assert 700 < len(sample) <= 1000
    assert 0.4 < sum(int(line) < 25_000 for line in sample) / len(sample) < 0.6


def test_the_character_kind_has_one_token_for_each_character_seen():
    tokenizer = train_tokenizer(TEXTS, TokenizerConfig(kind="character"))
    assert tokenizer.vocab_size == 20 + len(set("".join(TEXTS)))
    assert [tokenizer.pieces(ids) for ids in tokenizer.encode(TEXTS)] == list(map(list, TEXTS))


def test_a_users_sentencepiece_model_gains_the_control_tokens_it_lacks(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=35, bos_id=-1, minloglevel=2
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    tokenizer = open_tokenizer(tmp_path / "own.model")
    assert (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.start_id) == (37, 35, 36)
    [ids] = tokenizer.encode([TEXTS[0]])
    assert ids == sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        TEXTS[0]
    )
    assert streamed(tokenizer, [36, *ids, tokenizer.end_id, 35]) == TEXTS[0]


def test_a_users_tokenizer_json_is_not_padded_cut_or_wrapped(tmp_path):
    word_pieces().save(str(tmp_path / "tokenizer.json"))
    tokenizer = open_tokenizer(tmp_path / "tokenizer.json")
    assert (tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id) == (
        0,
        2,
        3,
        4,
    )
    assert tokenizer.encode(["dogs run [SEP]", "zebra"]) == [[6, 7, 8, 9, 11, 10], [1]]
    assert tokenizer.pieces([2, 6, 7, 8]) == ["[CLS]", "dog", "s", " run"]
    assert tokenizer.pieces([7]) == ["s"]
    assert streamed(tokenizer, [7, 8], context=[5, 6]) == "s run"


def test_a_control_token_that_is_also_a_unigram_piece_stays_text():
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((c, -5.0) for c in "▁a</s>")]
    library = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=2))
    library.add_special_tokens(["<pad>", "</s>", "<unk>"])
    library.pre_tokenizer, library.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PretrainedTokenizer(library.to_str(), pad_id=0, start_id=0, end_id=1)
    assert tokenizer.decode(tokenizer.encode(["a </s> a"])[0]) == "a </s> a"


@pytest.mark.parametrize("name", ["missing.model", "notes.model", "notes.json"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, name):
    if name.startswith("notes"):
        (tmp_path / name).write_text('{"some": "notes"}')
    with pytest.raises(UserError, match=r"tokenizer\.path"):
        open_tokenizer(tmp_path / name)

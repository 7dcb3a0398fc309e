import numpy as np
import pytest
from PIL import Image

import transformer
from transformer.tasks.encoders.inputs import image_inputs, text_inputs

pytestmark = pytest.mark.peers

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"


@pytest.fixture(autouse=True)
def peer():
    with pytest.importorskip("torch").no_grad():
        yield pytest.importorskip("transformers")


def assert_same_ranking(ours, chances, name):
    best = chances.topk(len(ours))
    assert [label for label, _ in ours] == list(map(name, best.indices.tolist()))
    np.testing.assert_allclose([p for _, p in ours], best.values, atol=1e-4)


def test_berts_words_for_masks(peer):
    texts = ["Paris is the [MASK] of France.", "[MASK] café, un[MASK]able [MASK]!"]
    tokenizer = peer.AutoTokenizer.from_pretrained(BERT)
    theirs = peer.AutoModelForMaskedLM.from_pretrained(BERT)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    chances = theirs(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id].softmax(-1)
    [one], three = transformer.load(BERT).predict(texts)
    assert one[0].label == "capital"
    for ours, expected in zip([one, *three], chances, strict=True):
        assert_same_ranking(ours, expected, tokenizer.convert_ids_to_tokens)


def test_minilms_vectors_and_pairs(peer):
    texts = ["Where is my card?", "Ça coûte 5 €.", "", "word " * 300]
    model, tokenizer = transformer.load(MINILM), peer.AutoTokenizer.from_pretrained(MINILM)
    options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    inputs = tokenizer(texts, **options)
    hidden = peer.AutoModel.from_pretrained(MINILM)(**inputs).last_hidden_state
    sums = (hidden * inputs["attention_mask"][..., None]).sum(1)
    expected = sums / sums.norm(dim=1, keepdim=True)
    np.testing.assert_allclose(model.embed(texts, truncate=True), expected, atol=1e-5)

    pairs = [texts[:2], [texts[3], texts[0]]]
    ours, theirs = text_inputs(model, pairs, truncate=True), tokenizer(pairs, **options)
    np.testing.assert_array_equal(ours["tokens"], theirs["input_ids"])
    np.testing.assert_array_equal(ours["token_types"], theirs["token_type_ids"])


def test_vits_labels_for_a_picture_file(peer, tmp_path):
    from sklearn.datasets import load_sample_image

    Image.fromarray(load_sample_image("flower.jpg")).save(path := tmp_path / "flower.jpg")
    model, theirs = transformer.load(VIT), peer.AutoModelForImageClassification.from_pretrained(VIT)
    with Image.open(path) as image:
        inputs = peer.ViTImageProcessorPil.from_pretrained(VIT)(image, return_tensors="pt")
    pixels = inputs["pixel_values"].permute(0, 2, 3, 1)
    np.testing.assert_allclose(image_inputs(model, [path])["images"], pixels, atol=1e-6)
    chances = theirs(**inputs).logits[0].softmax(-1)
    assert_same_ranking(model.predict(path, top=5), chances, theirs.config.id2label.get)

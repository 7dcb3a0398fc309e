"""Hugging Face's `transformers` in float32, on batches that are sorted by length."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import side
from ..cases import BEAM, LENGTH_PENALTY, PAGE, PREFIX, WRITTEN, Case

SENTENCES_AT_ONCE, TEXTS_AT_ONCE = 16, 64


def _load(kind: Any, case: Case, **settings: Any) -> tuple[Any, Any]:
    model = kind.from_pretrained(case.model, dtype=torch.float32, **settings)
    return model, transformers.AutoTokenizer.from_pretrained(case.model)


def _by_length(tokenizer: Any, texts: list[str], size: int, answer: Callable[..., Any]) -> Any:
    ids = tokenizer(texts)["input_ids"]
    batches = side.sorted_batches(ids, size)
    padded = (
        tokenizer.pad({"input_ids": [ids[index] for index in indices]}, return_tensors="pt")
        for indices in batches
    )
    return side.in_order(batches, [answer(batch) for batch in padded])


def translate(case: Case) -> side.Call:
    model, tokenizer = _load(transformers.AutoModelForSeq2SeqLM, case)
    lines = [PREFIX + line for line in case.lines()]

    def answer(batch: Any) -> list[str]:
        found = model.generate(
            **batch,
            num_beams=BEAM,
            length_penalty=LENGTH_PENALTY,
            early_stopping=True,
            max_new_tokens=side.longest_output(batch["input_ids"][0]),
        )
        texts = tokenizer.batch_decode(
            found, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return [" ".join(text.split()) for text in texts]

    return lambda: _by_length(tokenizer, lines, SENTENCES_AT_ONCE, answer)


def predict(case: Case) -> side.Call:
    model, tokenizer = _load(transformers.AutoModelForSequenceClassification, case)
    lines, names = case.lines(), model.config.id2label

    def answer(batch: Any) -> list[str]:
        return [names[best] for best in model(**batch).logits.softmax(-1).argmax(-1).tolist()]

    return lambda: _by_length(tokenizer, lines, TEXTS_AT_ONCE, answer)


def embed(case: Case) -> side.Call:
    model, tokenizer = _load(transformers.AutoModel, case, add_pooling_layer=False)
    lines = case.lines()

    def answer(batch: Any) -> torch.Tensor:
        sums = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums)

    return lambda: torch.stack(_by_length(tokenizer, lines, TEXTS_AT_ONCE, answer)).numpy()


def attention(case: Case) -> side.Call:
    """The maps as JSON in a page, which is what BertViz writes."""
    model, tokenizer = _load(transformers.AutoModel, case, attn_implementation="eager")
    text = " ".join(case.lines())

    def call() -> dict[str, int]:
        batch = tokenizer(text, return_tensors="pt")
        maps = torch.cat(model(**batch, output_attentions=True).attentions)
        content = json.dumps({"tokens": batch.tokens(), "maps": maps.tolist()})
        escaped = content.replace("<", "\\u003c")
        Path(PAGE).write_text(f"<script>const attention = {escaped}</script>")
        return {"weights": maps.numel()}

    return call


def export(case: Case) -> side.Call:
    [architecture] = transformers.AutoConfig.from_pretrained(case.model).architectures
    model, tokenizer = _load(getattr(transformers, architecture), case)

    def call() -> dict[str, int]:
        model.save_pretrained(WRITTEN)
        tokenizer.save_pretrained(WRITTEN)
        return side.weights_written(WRITTEN)

    return call


if __name__ == "__main__":
    openers = {each.__name__: each for each in (translate, predict, embed, attention, export)}
    with torch.inference_mode():
        side.run_peer(openers, sys.argv[1])

"""CTranslate2, with `tokenizers` alone: importing `transformers` would add seconds to its start."""

import json
import sys
from pathlib import Path
from typing import Any

import ctranslate2
from tokenizers import Tokenizer

from .. import side
from ..cases import BEAM, LENGTH_PENALTY, PREFIX, Case

SENTENCES_AT_ONCE = 32


class Engine:
    """A converted model and its tokenizer."""

    def __init__(self, kind: Any, case: Case, precision: str, workers: int = 1) -> None:
        self.model = kind(
            case.options["converted"][precision],
            compute_type=precision,
            inter_threads=workers,
            intra_threads=side.CORES // workers,
        )
        self.tokenizer = Tokenizer.from_file(str(Path(case.model, "tokenizer.json")))

    def tokens(self, texts: list[str], framed: bool = True) -> list[list[str]]:
        return [x.tokens for x in self.tokenizer.encode_batch(texts, add_special_tokens=framed)]

    def translate(self, lines: list[str]) -> list[str]:
        sources = self.tokens([PREFIX + line for line in lines])
        batches = side.sorted_batches(sources, SENTENCES_AT_ONCE)
        started = [
            self.model.translate_batch(
                [sources[index] for index in indices],
                beam_size=BEAM,
                length_penalty=LENGTH_PENALTY,
                max_decoding_length=side.longest_output(sources[indices[0]]),
                asynchronous=True,
            )
            for indices in batches
        ]
        best = [pending.result().hypotheses[0] for pending in side.in_order(batches, started)]
        ids = [list(map(self.tokenizer.token_to_id, tokens)) for tokens in best]
        return [" ".join(text.split()) for text in self.tokenizer.decode_batch(ids)]

    def complete(self, prompts: list[list[str]], most: int, **options: Any) -> list[list[int]]:
        found = self.model.generate_batch(
            prompts,
            max_length=most,
            include_prompt_in_result=False,
            return_end_token=True,
            **options,
        )
        return [result.sequences_ids[0] for result in found]


def _translator(case: Case, precision: str) -> Engine:
    """With several batches, a worker on each core is faster than all cores on each batch."""
    workers = side.CORES if case.count > SENTENCES_AT_ONCE else 1
    return Engine(ctranslate2.Translator, case, precision, workers)


def translate(case: Case, precision: str) -> side.Call:
    engine, lines = _translator(case, precision), case.lines()
    return lambda: engine.translate(lines)


def evaluate(case: Case, precision: str) -> side.Call:
    import sacrebleu

    engine = _translator(case, precision)

    def call() -> dict[str, float]:
        lines, references = case.lines(), case.lines("references.txt")
        outputs, sources = engine.translate(lines), engine.tokens([PREFIX + x for x in lines])
        targets = engine.tokens(references, framed=False)  # Scoring adds the end token itself.
        scored = engine.model.score_batch(sources, targets, max_batch_size=SENTENCES_AT_ONCE // 4)
        chances = [chance for result in scored for chance in result.log_probs]
        return {
            "loss": -sum(chances) / len(chances),
            "bleu": sacrebleu.corpus_bleu(outputs, [references]).score,
            "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
        }

    return call


def generate(case: Case, precision: str) -> side.Call:
    engine, lines = Engine(ctranslate2.Generator, case, precision), case.lines()

    def call() -> list[dict[str, Any]]:
        found = engine.complete(engine.tokens(lines), case.options["new_tokens"])
        return [{"text": engine.tokenizer.decode(ids), "tokens": len(ids)} for ids in found]

    return call


def chat(case: Case, precision: str) -> side.Call:
    """It can keep the state of the system's turn, but must read the other turns again."""
    import jinja2

    engine, lines = Engine(ctranslate2.Generator, case, precision), case.lines()
    settings = json.loads(Path(case.model, "tokenizer_config.json").read_text())
    template = jinja2.Template(settings["chat_template"], trim_blocks=True, lstrip_blocks=True)
    opening = template.render(messages=[{"role": "user", "content": "\0"}]).partition("\0")[0]
    static = engine.tokens([opening])[0][:-1]

    def call() -> list[str]:
        messages = []
        for line in lines:
            messages.append({"role": "user", "content": line})
            [prompt] = engine.tokens([template.render(messages=messages, add_generation_prompt=1)])
            most = case.options["new_tokens"]
            [ids] = engine.complete([prompt[len(static) :]], most, static_prompt=static)
            messages.append({"role": "assistant", "content": engine.tokenizer.decode(ids)})
        return [turn["content"] for turn in messages[1::2]]

    return call


if __name__ == "__main__":
    openers = {each.__name__: each for each in (translate, evaluate, generate, chat)}
    side.run_peer(openers, sys.argv[1], precision=sys.argv[2])

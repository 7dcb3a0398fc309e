"""`transformer generate`, and the options that it shares with `chat`."""

import json
import sys
from collections import Counter
from typing import IO, TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from transformer.cli import items, options
from transformer.errors import UserError
from transformer.report import log

if TYPE_CHECKING:
    from transformer.tasks.generation import Completion, Stream

PROMPTS_AT_ONCE = 256

Temperature = Annotated[
    float | None, Option(help="0 is greedy. The default is 0.8, or 0 for an encoder-decoder.")
]
TopK = Annotated[int | None, Option(help="Draw from this many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Draw from the likeliest tokens that add up to this.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, tokens repeat less.")]
Stop = Annotated[
    list[str] | None, Option(metavar="TEXT", help="End before this text. Give it more than once.")
]
Seed = Annotated[int | None, Option(help="Makes the text the same each time.")]


def generate(
    model: options.ModelName,
    prompt: Annotated[
        str | None, Argument(help="If left out, each line of the input is a prompt.")
    ] = None,
    source: options.Input = None,
    output: options.Output = None,
    column: Annotated[
        str | None, Option("--text", metavar="COLUMN", help="A table's column of prompts.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(help="The default is 256.")] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = None,
    stop: Stop = None,
    seed: Seed = None,
    slide: Annotated[
        bool, Option(help="When the context is full, go on from its latest part, or stop.")
    ] = True,
    as_json: Annotated[
        bool, Option("--json", help="One object for each prompt: text, reason and tokens.")
    ] = False,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Continue a prompt, and print the continuation alone."""
    if prompt is not None and source is not None:
        raise UserError("Give a PROMPT or --input, not both.")
    items.notice_file(prompt or "")
    from transformer.data.lines import one_line
    from transformer.tasks.generation import sliding_notice
    from transformer.tasks.generation.drafts import Options

    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
        "slide": slide,
    }
    Options.of(settings)  # Wrong options are refused before any wait.
    inputs = items.checked_paths(source, encoding)
    reads_lines = prompt is None and (source is not None or not sys.stdin.isatty())
    reasons: Counter[str] = Counter()
    with options.results(output, inputs if reads_lines else ()) as file:
        prompts = items.read_texts(source, encoding, PROMPTS_AT_ONCE, text=column)
        writer = options.open_model(model, "generate", checkpoint, precision)
        for lines in prompts if reads_lines else ():
            for text in writer.generate(lines, **settings):
                print(_as_json(text) if as_json else one_line(text), file=file)
                reasons[text.reason] += 1
            file.flush()
        if reasons or source is not None:
            counts = ", ".join(f"{reason} {count:,}" for reason, count in reasons.most_common())
            log.info(f"Stopped: {counts}." if reasons else f"{source} holds no prompts.")
        elif as_json:
            print(_as_json(writer.generate(prompt or "", **settings)), file=file)
        else:
            text = show(writer.stream(prompt or "", **settings), file)
            if text.slid:
                log.info(sliding_notice(writer))
            log.info(f"Stopped: {text.reason}, after {len(text.tokens):,} tokens.")


def show(stream: "Stream", file: IO[str]) -> "Completion":
    """Prints each piece as it comes, and then ends the line."""
    for piece in stream:
        print(piece, end="", file=file, flush=True)
    print(file=file, flush=True)
    assert stream.result is not None
    return stream.result


def _as_json(text: "Completion") -> str:
    return json.dumps({"text": text, "reason": text.reason, "tokens": len(text.tokens)})

"""`transformer chat`."""

import sys
from typing import Annotated

from typer import Option

from transformer.cli import generate, options
from transformer.errors import UserError
from transformer.report import log


def chat(
    model: options.ModelName,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="For each reply; 1,024 by default.")] = None,
    temperature: generate.Temperature = None,
    top_k: generate.TopK = None,
    top_p: generate.TopP = None,
    repetition_penalty: generate.RepetitionPenalty = None,
    stop: generate.Stop = None,
    seed: generate.Seed = None,
    encoding: options.Encoding = "utf-8",
    checkpoint: options.Checkpoint = "best",
    precision: options.Precision = "auto",
) -> None:
    """Talk to a model. Each line of standard input is a message."""
    conversation = options.open_model(model, "chat", checkpoint, precision).chat(
        system,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
    )
    from transformer.data.lines import read_lines

    is_live = sys.stdin.isatty()

    def invite() -> None:
        if is_live:
            print("> ", end="", file=sys.stderr, flush=True)

    if is_live:
        log.info("Ctrl-C cuts a reply short, and Ctrl-D leaves.")
    with options.results(None) as file:
        invite()
        for line in read_lines(None, encoding):
            try:
                if line.strip():
                    reply = generate.show(conversation.stream(line), file)
                    if reply.reason != "end token":
                        log.info(f"Stopped: {reply.reason}.")
            except (UserError, KeyboardInterrupt) as error:
                if not is_live:
                    raise
                log.warning(f"Error: {error}" if isinstance(error, UserError) else "")
            invite()

"""`transformer train`."""

from typing import Annotated

from typer import Argument, Option

from transformer.cli import options, process


def train(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIG] [KEY=VALUE]...",
            help="A YAML file or a shipped config (demo if left out), then settings to change.",
        ),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run folder; runs/CONFIG if left out.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print parameters, layout, steps, FLOPs and memory only.")
    ] = False,
) -> None:
    """Train a model, or resume its run.

    \b
    transformer train translate data.train=[train.en,train.fr] --out runs/en-fr
    """
    process.prepare()
    process.keep_freed_memory()
    from transformer import api

    overrides = list(arguments or [])
    named = overrides and ("=" not in overrides[0] or overrides[0].endswith((".yaml", ".yml")))
    config = overrides.pop(0) if named else None
    if dry_run:
        estimate = api.dry_run(config, overrides)
        with options.results(None) as file:
            print(estimate, file=file)
    else:
        api.train(config, overrides, out=out)

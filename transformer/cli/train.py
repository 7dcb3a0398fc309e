"""`transformer train`."""

import difflib
from typing import Annotated

from typer import Argument, Option

from transformer.cli import options
from transformer.errors import UserError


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
    overrides = list(arguments or [])
    if flag := next((each for each in overrides if each.startswith("-")), None):
        raise _unknown_option(flag.partition("=")[0])
    if opened := next((x for x in overrides if "=[" in x and x.endswith(",")), None):
        raise UserError(f"{opened} is cut short by a space. Put none inside the brackets.")
    from transformer import api

    named = overrides and ("=" not in overrides[0] or overrides[0].endswith((".yaml", ".yml")))
    config = overrides.pop(0) if named else None
    if dry_run:
        estimate = api.dry_run(config, overrides)
        with options.results(None) as file:
            print(estimate, file=file)
    else:
        api.train(config, overrides, out=out)


def _unknown_option(flag: str) -> UserError:
    """Other trainers take settings as options, so the nearest key is named."""
    from transformer.config.schema import all_keys

    keys = {name: f"{name}=VALUE" for name, _, key in all_keys() if not key.section}
    forms = {name.rpartition(".")[2]: form for name, form in keys.items()} | keys
    forms |= {"out": "--out", "dry_run": "--dry-run", "lr": keys["optimizer.learning_rate"]}
    nearest = difflib.get_close_matches(flag.lstrip("-").replace("-", "_"), forms, n=1)
    advice = f"Did you mean {forms[nearest[0]]}?" if nearest else "Write settings as key=value."
    return UserError(f"train has no option {flag}. {advice}")

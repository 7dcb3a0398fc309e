"""The command line. Commands import the rest of the package when they run, so `--help` is quick."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import typer

from transformer.cli import (
    attention,
    chat,
    embed,
    evaluate,
    export,
    generate,
    predict,
    process,
    train,
    translate,
)
from transformer.errors import RunError, Stopped, UserError

app = typer.Typer(
    help="Train and use Transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"ignore_unknown_options": True})(train.train)
app.command(context_settings={"allow_extra_args": True})(translate.translate)
app.command(context_settings={"allow_extra_args": True})(evaluate.evaluate)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(predict.predict)
app.command()(embed.embed)
app.command()(attention.attention)
app.command()(export.export)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command. A user's mistake is a short message and exit status 2."""
    process.prepare()
    process.keep_freed_memory()
    command = typer.main.get_command(app)
    invoke = command.invoke

    def explained(context: typer.Context) -> object:
        try:
            return invoke(context)
        except UserError as error:
            _leave(2, f"Error: {error}")
        except Stopped as stop:
            print(stop, file=sys.stderr)
            sys.exit(128 + stop.signal)
        except KeyboardInterrupt:
            _leave(128 + signal.SIGINT, "Interrupted.", at_once=_has_busy_workers())
        except BrokenPipeError:
            # Python would complain again when it flushes standard output on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)
        except (RunError, OSError) as error:
            _leave(1, f"Error: {error}")
        except Exception:
            if _has_other_hosts():
                _leave(1, traceback.format_exc())
            raise

    command.invoke = explained  # type: ignore[method-assign, assignment]
    command(None if arguments is None else list(arguments), prog_name="transformer")


def _has_other_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _has_busy_workers() -> bool:
    workers = sys.modules.get("transformer.tasks.workers")
    return workers is not None and workers.are_busy()


def _leave(status: int, message: str, at_once: bool = False) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if at_once or _has_other_hosts():
        # An orderly exit would wait for a compilation, or minutes for hosts that are not leaving.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)

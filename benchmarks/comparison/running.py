"""Runs a case's sides in turn, each in processes of its own.

Linux counts a parent's memory into a child's peak, so nothing large is imported here.
"""

import contextlib
import dataclasses
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from transformer.data.locations import cache_dir

from . import cases, checks
from .cases import OUTPUT, Case
from .side import CORES

BENCHMARKS = Path(__file__).resolve().parents[1]
PACKAGES = ("jax", "torch", "transformers", "ctranslate2", "sentencepiece")
ONCE_OVER_SECONDS = 60
"""A peer that takes longer is timed in the first round only."""
ANSWERED_BY_COMMAND = ("demo", "translate", "evaluate", "generate", "chat", "predict", "embed")


class SideError(Exception):
    """A side's process failed."""


def set_up(chosen: Sequence[Case], root: Path) -> list[Case]:
    """The cases, with their models and inputs in place."""
    folders = [root / case.name for case in chosen]
    for case, folder in zip(chosen, folders, strict=True):
        folder.mkdir()
        dataclasses.replace(case, folder=str(folder)).write()
    if folders:
        command = [sys.executable, "-m", "comparison.inputs", *folders]
        subprocess.run(command, env=_environment(), stdout=sys.stderr, check=True)
    return [Case.read(folder) for folder in folders]


def measure(case: Case, rounds: int) -> dict[str, Any]:
    """The case's seconds in each round, its peak memories and its checks, or else its `error`."""
    result = {"title": case.title, "size": case.size, "tiny": case.tiny, "machine": machine()}
    try:
        with contextlib.ExitStack() as workers:
            precisions = dict.fromkeys(precision for precision, _ in case.rows)
            ours = {precision: Ours(case, precision, workers) for precision in precisions}
            peers = {name: Peer(case, name) for _, name in case.rows}
            for _ in range(rounds):
                for side in (*ours.values(), *peers.values()):
                    side.take_turn()
        return result | {"rows": [_row(case, ours[x], peers[name]) for x, name in case.rows]}
    except SideError as error:
        return result | {"error": str(error)}
    finally:
        shutil.rmtree(case.folder)


def machine() -> str:
    """The processor and the versions."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    flags = {flag for line in lines if line.startswith("flags") for flag in line.split()}
    extras = ", ".join(sorted(flags & {"avx2", "avx512f", "avx512_bf16", "avx512_vnni"}))
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return f"{CORES} cores of {(names or [platform.machine()])[0]} ({extras}); {versions}"


class Ours:
    """The command line, and one Python process that stays alive between rounds."""

    def __init__(self, case: Case, precision: str, workers: contextlib.ExitStack) -> None:
        self.case, self.precision = case, precision
        self.folder = Path(case.folder, f"command-{precision}")
        self.python_folder = Path(case.folder, f"python-{precision}")
        self.record: dict[str, Any] = {"process": [], "call": [], "megabytes": []}
        self.worker = None
        if case.feature != "help":
            compiled = _compiled()
            arguments = ["-m", "comparison.ours", case.folder, precision]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.worker = workers.enter_context(self._alive(arguments, pipes))
            self.record["first_call"] = self._reply()
            self.record["first_call_compiled"] = _compiled() != compiled

    def take_turn(self) -> None:
        compiled = _compiled()
        seconds, megabytes = self._command()
        if not self.record["process"] and _compiled() != compiled:
            self.record["process_that_compiled"] = seconds
            seconds, megabytes = self._command()
        self.record["process"].append(seconds)
        self.record["megabytes"].append(megabytes)
        if self.worker:
            print(file=self.worker.stdin, flush=True)
            self.record["call"].append(self._reply())

    def _command(self) -> tuple[float, int]:
        arguments = ["-m", "transformer", *cases.command(self.case, self.precision)]
        empty_cache = {"TRANSFORMER_CACHE": str(self.folder / "cache")}
        settings = empty_cache if self.case.feature == "prepare" else {}
        printed = "printed" if self.case.feature == "embed" else OUTPUT
        return _whole(self.case, arguments, self.folder, printed, **settings)

    @contextlib.contextmanager
    def _alive(self, arguments: list[str], pipes: dict[str, Any]) -> Iterator[Any]:
        with _start(arguments, _emptied(self.python_folder), pipes) as worker:
            yield worker
            worker.stdin.close()
            self.record["python_megabytes"] = _wait(worker, self.python_folder)

    def _reply(self) -> float:
        assert self.worker is not None
        if not (line := self.worker.stdout.readline()):
            raise _failure(self.python_folder)
        return float(line)


class Peer:
    """One process for each round, which gives both of the peer's figures."""

    def __init__(self, case: Case, name: str) -> None:
        self.case, self.name, self.folder = case, name, Path(case.folder, name.strip("`"))
        self.record: dict[str, Any] = {"process": [], "call": [], "megabytes": []}

    def take_turn(self) -> None:
        case, record = self.case, self.record
        if sum(record["process"][:1]) > ONCE_OVER_SECONDS:
            return
        if self.name == cases.IMPORT_JAX:
            seconds, megabytes = _whole(case, ["-c", "import jax"], self.folder)
        else:
            module, *settings = {
                cases.CT2: ["ct2", "float32"],
                cases.CT2_INT8: ["ct2", "int8"],
                cases.HUGGING_FACE: ["pytorch" if case.feature == "train" else "hugging_face"],
                cases.PYTORCH: ["pytorch"],
                cases.SENTENCEPIECE: ["subwords"],
            }[self.name]
            arguments = ["-m", f"comparison.peers.{module}", case.folder, *settings]
            seconds, megabytes = _whole(case, arguments, self.folder)
            told = json.loads((self.folder / "printed").read_text().splitlines()[-1])
            seconds -= told["extra"]
            record["call"].append(told["call"])
            record["first_call"] = told["first_call"]
        record["process"].append(seconds)
        record["megabytes"].append(megabytes)


def _row(case: Case, ours: Ours, peer: Peer) -> dict[str, Any]:
    outputs = {"python": ours.python_folder / OUTPUT} if ours.worker else {}
    outputs |= {"command": ours.folder / OUTPUT} if case.feature in ANSWERED_BY_COMMAND else {}
    work = {name: checks.facts(case, path) for name, path in outputs.items()}
    differences: list[str] = []
    if peer.record["call"]:
        work["peer"] = checks.facts(case, peer.folder / OUTPUT)
        for name, path in outputs.items():
            work[name] |= checks.agreement(case, path, peer.folder / OUTPUT)
            differences += checks.differences(work[name], work["peer"])
    sides = {"ours": ours.record, "theirs": peer.record, "work": work}
    names = {"precision": ours.precision, "peer": peer.name}
    return names | sides | {"differences": list(dict.fromkeys(differences))}


def _whole(
    case: Case, arguments: list[str], folder: Path, printed: str = "printed", **settings: str
) -> tuple[float, int]:
    """The seconds and peak megabytes of a whole process, in an empty folder."""
    with (
        Path(case.path("input.txt")).open("rb") as given,
        (_emptied(folder) / printed).open("wb") as out,
    ):
        start = time.perf_counter()
        with _start(arguments, folder, {"stdin": given, "stdout": out}, **settings) as process:
            megabytes = _wait(process, folder)
        return time.perf_counter() - start, megabytes


def _start(arguments: list[str], folder: Path, streams: dict[str, Any], **settings: str) -> Any:
    environment = _environment() | {"HF_HUB_OFFLINE": "1"} | settings
    with (folder / "log").open("wb") as log:
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=folder, env=environment, stderr=log, **streams)


def _wait(process: Any, folder: Path) -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise _failure(folder)
    return round(usage.ru_maxrss * 1024 / 1e6)


def _failure(folder: Path) -> SideError:
    return SideError(f"{folder.name} failed:\n{(folder / 'log').read_text()[-1500:]}")


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _environment() -> dict[str, str]:
    """Folders are made absolute, since each side runs in a folder of its own."""
    folders = {"JAX_COMPILATION_CACHE_DIR": cache_dir() / "compiled"} | {
        name: Path(os.environ[name]).expanduser()
        for name in ("JAX_COMPILATION_CACHE_DIR", "TRANSFORMER_CACHE", "HF_HOME")
        if os.environ.get(name)
    }
    absolute = {name: str(folder.absolute()) for name, folder in folders.items()}
    search = os.pathsep.join(map(str, (BENCHMARKS, BENCHMARKS.parent)))
    # Without bytecode, each side would compile its Python anew at every start.
    fixed = {"PYTHONPATH": search, "JAX_PLATFORMS": "cpu", "PYTHONDONTWRITEBYTECODE": ""}
    return dict(os.environ) | absolute | fixed


def _compiled() -> set[tuple[Path, int]]:
    """The entries of both caches. One that is written again has another inode."""
    folders = Path(_environment()["JAX_COMPILATION_CACHE_DIR"]), cache_dir() / "executables"
    return {(path, path.stat().st_ino) for folder in folders for path in folder.glob("*")}

"""What is timed, against which peer, and the command that does it on our side."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BEAM, LENGTH_PENALTY, PREFIX = 4, 1.0, "translate English to German: "
VOCABULARY, PROMPT_TOKENS = 8000, 16
OUTPUT, WRITTEN, PAGE = "output", "written", "page.html"
"""What a side leaves in its own folder: its answers, a run or a model, and an attention page."""

CT2, CT2_INT8, HUGGING_FACE = "CTranslate2", "CTranslate2 int8", "Hugging Face"
PYTORCH, SENTENCEPIECE, IMPORT_JAX = "PyTorch", "SentencePiece", "`import jax`"

PLAIN_BLOCKS = {"positions": "learned", "activation": "gelu", "scale_embeddings": False}
ENCODER = PLAIN_BLOCKS | {"pooling": "first"}
LLAMA = {"positions": "rotary", "norm": "rms", "activation": "silu", "gated_mlp": True}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "translation": ("translation", {}),
    "language-model": ("language_model", PLAIN_BLOCKS | {"activation": "gelu_tanh", "dropout": 0}),
    "chat": ("chat", LLAMA | {"bias": False, "dropout": 0}),
    "masked-words": ("masked_words", ENCODER),
    "classifier": ("classification", ENCODER),
    "vit": ("image_classification", ENCODER | {"image_size": 32, "patch_size": 4}),
    "lstm": ("translation", {"family": "recurrent", "positions": "none"}),
}
"""Each one's task, and an architecture that the peer has too."""
SHAPES = {
    "small": {"width": 128, "layers": 2, "rows": 32, "steps": 8},
    "large": {"width": 512, "layers": 3, "rows": 16, "steps": 3},
    "tiny": {"width": 16, "layers": 1, "rows": 2, "steps": 2},
}


@dataclass(frozen=True)
class Case:
    """One feature on one input."""

    name: str
    title: str
    size: str
    """The input, in words."""
    feature: str
    rows: Sequence[tuple[str, str]]
    """Our precision and the peer, for each row of the table. Rows share what they both time."""
    model: str = ""
    count: int = 1
    """Lines of input."""
    options: dict[str, Any] = field(default_factory=dict)
    long: bool = False
    """Whether a call is so long that a peer's first one can stand for a warm one."""
    tiny: bool = False
    folder: str = ""
    """Where its inputs are. Setting up fills this in, and makes `model` a path."""

    def path(self, name: str) -> str:
        """One of its input files."""
        return str(Path(self.folder, name))

    def lines(self, name: str = "input.txt") -> list[str]:
        """The lines of one of its input files."""
        return Path(self.folder, name).read_text("utf-8").splitlines()

    def write(self) -> None:
        """Stores it beside its inputs, for other processes."""
        Path(self.folder, "case.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: str | Path) -> "Case":
        """What `write` stored."""
        return cls(**json.loads(Path(folder, "case.json").read_text()))


def every_case(tiny: bool = False) -> Iterator[Case]:
    """The cases in their order. The smallest processes run before scoring enlarges the runner."""

    def sized(
        name: str, title: str, unit: str, counts: tuple[int, int], long: bool = True, **rest: Any
    ) -> Iterator[Case]:
        feature = name.partition("-")[0]
        for size, count in zip(("small", "large"), counts, strict=True):
            count = min(count, 200 if feature == "prepare" else 3) if tiny else count
            words = f"{count:,} {unit}{'s' * (count > 1)}"
            settings = rest | {"count": count, "long": long and size == "large", "tiny": tiny}
            yield Case(f"{name}-{size}", title, words, feature, **settings)

    on_ct2, on_hugging_face = [("float32", CT2)], [("float32", HUGGING_FACE)]
    in_int8, on_import = [("int8", CT2_INT8)], [("float32", IMPORT_JAX)]
    yield Case("help", "--help", "", "help", on_import, tiny=tiny)
    on_sentencepiece = [("float32", SENTENCEPIECE)]
    yield from sized("prepare", "prepare data", "pair", (2000, 29_000), rows=on_sentencepiece)
    yield Case("demo", "translate, the demo", "1 sentence", "demo", on_import, "demo", tiny=tiny)

    t5 = {"title": "translate, t5-small", "unit": "sentence", "counts": (1, 500), "model": "t5"}
    yield from sized("translate", **t5, rows=on_ct2 + on_hugging_face)
    yield from sized("translate-int8", **t5, rows=in_int8)
    yield from sized("evaluate", "evaluate, t5-small", "pair", (1, 32), model="t5", rows=on_ct2)

    new = {"new_tokens": 4 if tiny else 48}
    for name, title, model, rows in (
        ("generate-gpt2", "generate, GPT-2", "gpt2", on_ct2),
        ("generate-int8", "generate, GPT-2", "gpt2", in_int8),
        ("generate-smollm2", "generate, SmolLM2", "smollm2", on_ct2),
    ):
        yield from sized(name, title, "prompt", (1, 16), model=model, rows=rows, options=new)
    chat = {"model": "smollm2", "rows": on_ct2, "options": new, "long": False}
    yield from sized("chat", "chat, SmolLM2", "turn", (1, 3), **chat)

    both = [*on_hugging_face, ("int8", HUGGING_FACE)]
    yield from sized("predict", "predict, MiniLM", "text", (1, 3080), model="classifier", rows=both)
    yield from sized("embed", "embed, MiniLM", "text", (1, 3080), model="minilm", rows=both)
    bert = {"model": "bert", "rows": on_hugging_face, "long": False}
    yield from sized("attention", "attention, BERT", "sentence", (1, 4), **bert)
    for size, model, label in ("small", "minilm", "MiniLM"), ("large", "bert", "BERT"):
        common = {"rows": on_hugging_face, "model": model, "tiny": tiny}
        again = {"reload": True}
        yield Case(f"load-{size}", "load and embed a text", label, "embed", options=again, **common)
        yield Case(f"export-{size}", "export", label, "export", **common)

    for family in FAMILIES:
        for size in "small", "large":
            shape = SHAPES["tiny" if tiny else size]
            yield Case(
                f"train-{family}-{size}",
                f"train {family}",
                f"width {shape['width']}, {shape['steps']} steps",
                "train",
                [("float32", HUGGING_FACE if family == "chat" else PYTORCH)],
                count=200 if tiny else 10_000,
                options=shape | {"family": family},
                tiny=tiny,
            )


def select(names: Sequence[str], tiny: bool = False) -> list[Case]:
    """The cases whose names begin with one of these, or all. An unknown one is a `LookupError`."""
    known = list(every_case(tiny))
    for name in names:
        if not any(case.name.startswith(name) for case in known):
            raise LookupError(name)
    return [case for case in known if case.name.startswith(tuple(names) or "")]


def command(case: Case, precision: str) -> list[str]:
    """The arguments of `transformer`. Its answers go to standard output, unless they are arrays."""
    model = [case.model, "--precision", precision]
    given, config = case.path("input.txt"), case.path("config.yaml")
    search = ["--beam", str(BEAM), "--length-penalty", str(LENGTH_PENALTY), "--prefix", PREFIX]
    greedy = ["--temperature", "0", "--max-new-tokens", str(case.options.get("new_tokens"))]
    pairs = ["--data", given, case.path("references.txt")]
    return {
        "help": ["--help"],
        "demo": ["translate", *model],
        "translate": ["translate", *model, "--input", given, *search],
        "evaluate": ["evaluate", *model, *pairs, "--json", *search],
        "generate": ["generate", *model, "--input", given, "--json", *greedy],
        "chat": ["chat", *model, *greedy],
        "predict": ["predict", *model, "--input", given],
        "embed": ["embed", *model, "--input", given, "--output", OUTPUT],
        "attention": ["attention", case.model, " ".join(case.lines()), "--output", PAGE],
        "export": ["export", case.model, "--output", WRITTEN],
        "prepare": ["train", config, "--dry-run"],  # No command prepares data and does no more.
        "train": ["train", config, "--out", WRITTEN],
    }[case.feature]

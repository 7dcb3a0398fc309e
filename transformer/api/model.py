"""A model, and all that can be done with it."""

import contextlib
import dataclasses
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from transformer import models, tasks
from transformer.bundle import Bundle
from transformer.config import DataConfig, DecodeConfig, loading
from transformer.data.lines import one_line
from transformer.data.output import replacing
from transformer.errors import UserError
from transformer.params import count
from transformer.tasks import generation
from transformer.tasks.base import Evaluation, Scores, as_texts
from transformer.tasks.chat.conversation import Conversation
from transformer.tasks.encoders import prediction
from transformer.tasks.translation import search
from transformer.training import folder as folders
from transformer.training import hosts
from transformer.training.metrics import read_metrics

if TYPE_CHECKING:
    from transformer.viz import Attention

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False, repr=False)
class Model(Bundle):
    """`Model(params, config, tokenizer)`: three things that the pure functions also take.

    Methods that take a list of texts take a single text too, and then return a single result.
    """

    folder: Any = None
    """The run folder that it came from, if any."""

    def __repr__(self) -> str:
        size = count(self.params)
        return f"<Model {self.config.family}, {size:,} parameters: {', '.join(self.commands)}>"

    @property
    def commands(self) -> list[str]:
        """What this model can do."""
        config, family = self.config, models.family(self.config)
        able = {
            "translate": hasattr(family, "reorder"),
            "generate": hasattr(family, "step"),
            "chat": config.family == "decoder"
            and bool(getattr(self.tokenizer, "chat_template", "")),
            "predict": config.head != "none",
            "embed": config.family in ("encoder", "vision"),
            "evaluate": any(task.fits(config) for task in tasks.TASKS.values()),
            "attention": config.family != "recurrent" or config.recurrent_attention != "none",
            "export": True,
        }
        return [command for command, possible in able.items() if possible]

    def require(self, command: str) -> None:
        """Refuses a command that does not fit this model, and says which do."""
        if command not in self.commands:
            raise UserError(
                f"{command} does not fit this model. These do: {', '.join(self.commands)}."
            )

    def translate(
        self,
        texts: str | Sequence[str],
        *,
        beam: int | None = None,
        length_penalty: float | None = None,
        n_best: int | None = None,
        prefix: str | None = None,
        truncate: bool = False,
        first_line: int = 1,
    ) -> Any:
        """Each text's translation, or with `n_best` a list of `(text, score)`, best first.

        A text that is too long for the model is translated in pieces, unless `truncate` cuts it.
        `prefix` goes in front of each text; the default is the one used in training.
        """
        self.require("translate")
        found = search.translate(
            self,
            as_texts(texts),
            self._decoding(beam=beam, length_penalty=length_penalty),
            n_best=1 if n_best is None else n_best,
            prefix=prefix,
            truncate=truncate,
            first_line=first_line,
        )
        results = [best[0].text for best in found] if n_best is None else found
        return results[0] if isinstance(texts, str) else results

    def generate(self, prompts: str | Sequence[str], **options: Any) -> Any:
        """Each prompt's continuation alone, as a string whose `reason` says why it stopped.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`,
        `repetition_penalty`, `stop` (one string or several), `seed` and `slide`.
        """
        self.require("generate")
        results = generation.generate(self, as_texts(prompts), **options)
        return results[0] if isinstance(prompts, str) else results

    def stream(self, prompt: str, **options: Any) -> generation.Stream:
        """What `generate` gives for one prompt, in pieces as they are made."""
        self.require("generate")
        return generation.stream(self, as_texts([prompt])[0], **options)

    def chat(
        self, system: str | None = None, messages: Sequence[Any] = (), **options: Any
    ) -> Conversation:
        """A conversation, new or after these `messages`, with the options of `generate`."""
        self.require("chat")
        return Conversation(self, system, messages, **options)

    def predict(
        self, inputs: Any, *, top: int | None = None, truncate: bool = False, first_input: int = 1
    ) -> Any:
        """For each text, pair or picture, a list of its `top` `(label, probability)`, best first.

        A masked-word model gives such a list of words for each `[MASK]`. `top` is 1 label, or 5
        words, if left out. A text that is too long is refused, unless `truncate` cuts it.
        """
        self.require("predict")
        items, single = prediction.as_list(self, inputs)
        results = prediction.predict(self, items, top, truncate, first_input)
        return results[0] if single else results

    def embed(self, inputs: Any, *, truncate: bool = False, first_input: int = 1) -> Any:
        """A float32 vector for each text, pair or picture, by the model's own pooling."""
        self.require("embed")
        items, single = prediction.as_list(self, inputs)
        vectors = prediction.embed(self, items, truncate, first_input)
        return vectors[0] if single else vectors

    def evaluate(
        self,
        data: FilePath | Sequence[FilePath] | None = None,
        *,
        beam: int | None = None,
        length_penalty: float | None = None,
        bleu_tokenizer: str | None = None,
        against: Bundle | None = None,
        output: FilePath | None = None,
        **reading: Any,
    ) -> Scores:
        """Scores on `data`, or else on the run's own test data, or else on its validation data.

        `reading` takes `data.*` keys, such as `encoding`, `prefix` or a column's name. `output` is
        a file for the model's outputs, and `against` a model to test the difference from.
        """
        self.require("evaluate")
        run = folders.read_config(self.folder) if self.folder else None
        reading = {key: value for key, value in reading.items() if value is not None}
        if data is not None:
            settings = {"prefix": self.usage.prefix, "test": data}
            if run and run.data.train is not None:
                settings = loading.to_settings(run.data) | {"encoding": "utf-8"} | settings
        elif run is not None:
            settings = loading.to_settings(run.data)
        else:
            raise UserError("This model has no data of its own. Give some with --data.")
        source = loading.build(settings | reading, DataConfig)
        decode = self._decoding(
            beam=beam, length_penalty=length_penalty, bleu_tokenizer=bleu_tokenizer
        )
        task = tasks.TASKS.get(run.task) if run else None
        task = task or tasks.of_model(self.config)
        if data is not None:
            task = tasks.of_files(self, source, task)
        if against is not None and not task.compares:
            raise UserError("Only translators can be tested against each other.")
        if output is not None and not task.has_outputs:
            raise UserError("Only translators and classifiers have outputs to save. Drop --output.")

        outputs: list[str] = []
        splits = filter(None, (source.train, source.valid, source.test))
        names = [name for x in splits for name in ([x] if isinstance(x, str) else x)]
        inputs = [*names, *(path for name in names for path in glob.glob(name, recursive=True))]  # noqa: PTH207
        writes = output is not None and hosts.is_first()
        with replacing(output, inputs) if writes else contextlib.nullcontext() as file:
            scores = task.evaluate(self, Evaluation(source, decode, against, outputs.extend))
            if file is not None:
                file.writelines(one_line(text) + "\n" for text in outputs)
        return scores

    def attention(self, text: Any, target: str | None = None) -> "Attention":
        """What each layer and head attends to in one text, pair or picture. It displays itself.

        A translator follows `target`, or else its own translation.
        """
        from transformer.api.attention import attend

        self.require("attention")
        return attend(self, text, target)

    def save(self, folder: FilePath) -> str:
        """Writes weights, config and tokenizer for `load`. Returns a sentence on the format."""
        from transformer import hub

        return hub.export(self, folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of the run's `metrics.jsonl`."""
        return read_metrics(self.folder) if self.folder else []

    def _decoding(self, **changes: Any) -> DecodeConfig:
        given = {key: value for key, value in changes.items() if value is not None}
        return dataclasses.replace(self.usage.decode, **loading.check(given, DecodeConfig))

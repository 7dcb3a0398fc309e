"""Training in eager PyTorch, with fused AdamW, on examples that are tokenised already."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytorch_models as models
import torch

from .. import side
from ..cases import WRITTEN, Case


class Training:
    """A call takes the steps. `finish` validates and saves, as the end of our command does."""

    def __init__(self, case: Case) -> None:
        given = pickle.loads(Path(case.path("batches.pickle")).read_bytes())
        config: Any = SimpleNamespace(**given["model"])
        settings = given["optimizer"]
        make: Any = {
            "translation": lambda config: models.Translator(config, smoothing=0.0),
            "language-model": models.Gpt,
            "chat": models.Llama,
            "lstm": models.Recurrent,
        }.get(case.options["family"], models.Encoder)
        self.model, self.clip_norm = make(config), settings["clip_norm"]
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), 1e-4, weight_decay=settings["weight_decay"], fused=True
        )
        self.reads_padding = config.family not in ("decoder", "vision")
        self.train, self.valid = given["train"], given["valid"]

    def __call__(self) -> dict[str, int]:
        self.model.train()
        for batch in self.train:
            self._loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {
            "labels": sum(int((batch[-1] != models.IGNORED).sum()) for batch in self.train),
            "parameters": sum(x.numel() for x in self.model.parameters()),
        }

    @torch.no_grad()
    def finish(self) -> None:
        self.model.eval()
        if not sum(self._loss(batch) for batch in self.valid).isfinite():
            sys.exit("The peer's loss is not finite.")
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], WRITTEN)

    def _loss(self, batch: list[Any]) -> torch.Tensor:
        tensors = [x if x.is_floating_point() else x.long() for x in map(torch.from_numpy, batch)]
        return self.model(*tensors, *[tensors[0] == 0] * self.reads_padding)


if __name__ == "__main__":
    side.run_peer({"train": Training}, sys.argv[1])

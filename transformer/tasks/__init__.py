"""Tasks turn examples into batches, and a model's outputs into answers and scores."""

from transformer.config import ModelConfig, RunConfig
from transformer.errors import UserError, look_up
from transformer.tasks import chat, language_model, translation
from transformer.tasks.base import Task
from transformer.tasks.encoders import classification, image_classification, masked_words

TASKS: dict[str, Task] = {
    "translation": translation.TASK,
    "language_model": language_model.TASK,
    "chat": chat.TASK,
    "masked_words": masked_words.TASK,
    "classification": classification.TASK,
    "image_classification": image_classification.TASK,
}


def of_run(config: RunConfig) -> Task:
    """The task that a run names or holds."""
    return look_up(TASKS, config.task, "task")


def of_model(config: ModelConfig) -> Task:
    """The first task that a model fits."""
    for task in TASKS.values():
        if task.fits(config):
            return task
    raise UserError("This model has no head, so there is nothing to score. It can embed.")

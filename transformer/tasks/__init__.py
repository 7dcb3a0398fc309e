"""Tasks turn examples into batches, and a model's outputs into answers and scores."""

from transformer.bundle import Bundle
from transformer.config import DataConfig, ModelConfig, RunConfig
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


def of_files(bundle: Bundle, data: DataConfig, usual: Task) -> Task:
    """The task to score these test files with, for a model whose task is `usual`."""
    for task in TASKS.values():
        if task.recognises and task.fits(bundle.config) and task.recognises(bundle, data):
            return task
    return of_model(bundle.config) if usual.recognises else usual

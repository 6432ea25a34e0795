"""A task is what the clients train for. It owns the head, the views, the loss and the evaluation."""

from fssl_common.tasks.base import Task, settled, task_of

__all__ = ["Task", "settled", "task_of"]

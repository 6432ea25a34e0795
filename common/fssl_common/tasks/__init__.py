"""A task owns the head, the augmentation, the loss and the evaluation."""

from fssl_common.plan import Plan
from fssl_common.tasks.base import Task
from fssl_common.tasks.simclr import SimCLR

__all__ = ["Task", "task_of"]

_TASKS: dict[str, type[Task]] = {"simclr": SimCLR}


def task_of(plan: Plan) -> Task:
    return _TASKS[plan.task.name](plan)

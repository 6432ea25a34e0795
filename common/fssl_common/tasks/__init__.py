"""A task owns the head, the augmentation, the loss and the evaluation."""

from collections.abc import Callable, Sequence

from fssl_common.settings.plan import Plan, TaskSettings
from fssl_common.tasks.base import Task
from fssl_common.tasks.simclr import SimCLR
from fssl_common.tasks.supervised import Supervised

__all__ = ["Task", "settled", "task_of"]

_TASKS: dict[str, type[Task]] = {"simclr": SimCLR, "supervised": Supervised}


def task_of(plan: Plan) -> Task:
    return _TASKS[plan.task.name](plan)


def settled(settings: TaskSettings, classes_in_data: Callable[[], Sequence[str]]) -> TaskSettings:
    """With what the task takes from the data where the settings leave it open."""
    return _TASKS[settings.name].settle(settings, classes_in_data)

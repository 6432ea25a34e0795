"""The server's own images."""

import logging

import torch

from fssl_common.data.images import UNLABELLED, Examples
from fssl_common.data.sources import open_data
from fssl_common.runtime.seeds import derive_seed
from fssl_common.tasks.base import Task
from fssl_server.defenses.round import Inspector
from fssl_server.settings import Inspection, ServerSettings

log = logging.getLogger(__name__)


def make_inspector(task: Task, own: Examples, device: torch.device, secret: str) -> Inspector:
    return Inspector(task.make_network(device), own.images.to(device), own.labels.to(device), task, secret)


def inspection_examples(inspection: Inspection, task: Task, secret: str) -> Examples:
    """They keep a label only where it is one of the task's classes."""
    plan, classes = task.plan, task.class_names
    seed, side = derive_seed(secret, "inspection"), plan.model.image_size
    if inspection.data == "noise":
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randint(256, (inspection.images, 3, side, side), generator=generator, dtype=torch.uint8)
        return Examples(noise, torch.full((len(noise),), UNLABELLED))
    data = open_data(inspection.data or plan.data.name, plan.model.window)
    if classes and (strangers := data.classes_outside(classes)):
        log.warning("%s has the class %r, which is not in task.classes.", data.name, strangers[0])
    data = data.with_classes(classes)
    # No client trains on a named set's test images, and the secret hides which of them are taken.
    split = data.train if inspection.data or data.test is None else data.test
    if len(split) < inspection.images:
        log.warning("Inspecting with the %d images there are, not %d.", len(split), inspection.images)
    return split.sample(inspection.images, seed).load(side)


def known_classes(settings: ServerSettings) -> list[str]:
    """Of the first of the server's data sets that has any."""
    for source in (settings.inspection.data, settings.monitor_data, settings.data.name):
        if source and source not in ("noise", "private") and (classes := open_data(source).classes):
            return classes
    return []

from typing import ClassVar

import torch
from torch import Tensor

from fssl_common.data.images import Examples
from fssl_common.errors import DataError
from fssl_common.models.weights import Weights
from fssl_common.runtime import devices
from fssl_common.tasks import Task
from fssl_server.defenses.base import Defense, Outcome, judge
from fssl_server.defenses.maths import divide
from fssl_server.defenses.round import Round


def root_update(round: Round) -> Weights:
    """u_0, flattened: what the clients' own training does to G on the server's images."""
    network = round.network
    round.task.begin(network, round.base)
    root = Examples(round.images, round.labels)[round.task.can_train_on(round.labels)]
    round.task.train(network, root, devices.generator(network.device, round.seed("fltrust")))
    trained = network.snapshot()
    return {name: (trained[name] - round.base[name]).flatten() for name in round.parameters}


class FLTrust(Defense):
    """Trusts an update as far as it points along one that the server trains itself (Cao et al., 2021).

    t_i = max(0, cos(u_i, u_0)), and G+ = G + sum t_i u_i |u_0| / |u_i| over sum t_i.
    """

    needs_task: ClassVar[bool] = True

    def check_labels(self, task: Task, labels: Tensor) -> None:
        if task.can_train_on(labels).sum() < task.min_images:
            raise DataError(
                f"fltrust trains on the inspection images, so {task.plan.task.name} needs {task.min_images} or more "
                "that it can train on. Where the task has classes, put them in a folder for each."
            )

    def aggregate(self, round: Round) -> Outcome:
        root = root_update(round)
        root_norm = torch.stack([part.double().square().sum() for part in root.values()]).sum().sqrt()
        products = torch.zeros(len(round), dtype=torch.float64)
        for block in round.blocks():
            products += (block.updates.double() @ root[block.name][block.span].to(block.updates).double()).cpu()
        cosines = divide(products, round.norms * root_norm)
        coefficients = round.shares(cosines.clamp(min=0)) * divide(root_norm, round.norms)
        reasons = [f"cosine {cosine:.3f} with the server's update" for cosine in cosines.tolist()]
        return judge(round, coefficients, cosines, reasons)

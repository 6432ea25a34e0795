"""The server's own images."""

import logging

import torch
from torch import Tensor

from fssl_common.data.sources import open_data
from fssl_common.plan import Plan
from fssl_common.seeds import derive_seed
from fssl_server.settings import Inspection

log = logging.getLogger(__name__)


def inspection_images(inspection: Inspection, plan: Plan, secret: str) -> Tensor:
    seed, side = derive_seed(secret, "inspection"), plan.model.image_size
    if inspection.data == "noise":
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(256, (inspection.images, 3, side, side), generator=generator, dtype=torch.uint8)
    data = open_data(inspection.data or plan.data.name)
    # No client trains on a named set's test images, and the secret hides which of them are taken.
    split = data.train if inspection.data or data.test is None else data.test
    if len(split) < inspection.images:
        log.warning("Inspecting with the %d images there are, not %d.", len(split), inspection.images)
    return split.sample(inspection.images, seed).load(side).images

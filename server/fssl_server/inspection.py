"""The server's own images."""

import logging

import torch
from torch import Tensor

from fssl_common.data.partition import deal
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from fssl_common.plan import Plan
from fssl_common.seeds import derive_seed
from fssl_server.settings import Inspection

log = logging.getLogger(__name__)


def inspection_images(inspection: Inspection, plan: Plan, secret: str) -> Tensor:
    seed, side = derive_seed(secret, "inspection"), plan.model.image_size
    if inspection.data == "noise":
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(256, (inspection.images, 3, side, side), generator=generator, dtype=torch.uint8)
    split = open_data(inspection.data or plan.data.name).train
    if not inspection.data:
        split = split.subset(deal(split.labels, plan.data.partition, plan.seed).held_out)
    if not len(split):
        raise DataError("The server has no images: raise data.partition.held_out, or give --inspection-data.")
    if len(split) < inspection.images:
        log.warning("Inspecting with the %d images there are, not %d.", len(split), inspection.images)
    return split.sample(inspection.images, seed).load(side).images

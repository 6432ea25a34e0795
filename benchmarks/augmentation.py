"""Two SimCLR views of 1,024 images on one thread: fssl, kornia, and per-image torchvision.

pip install kornia && python benchmarks/augmentation.py
"""

import statistics
import timeit

import kornia.augmentation as kornia
import torch
from torchvision.transforms import v2

from fssl_common.plan import Augmentation
from fssl_common.tasks.augment import augment

torch.set_num_threads(1)
images = torch.randint(256, (1024, 3, 32, 32), dtype=torch.uint8).repeat(2, 1, 1, 1)
generator = torch.Generator()
with_kornia = torch.nn.Sequential(
    kornia.RandomResizedCrop((32, 32), scale=(0.2, 1), cropping_mode="resample"),
    kornia.RandomHorizontalFlip(),
    kornia.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
    kornia.RandomGrayscale(p=0.2),
)
with_torchvision = v2.Compose(
    [
        v2.RandomResizedCrop(32, scale=(0.2, 1)),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        v2.RandomGrayscale(0.2),
    ]
)
contenders = {
    "fssl": lambda batch: augment(batch, Augmentation(), generator),
    "kornia": lambda batch: with_kornia(batch / 255),
    "torchvision": lambda batch: torch.stack([with_torchvision(image) for image in batch]) / 255,
}
for name, views in contenders.items():
    seconds = timeit.repeat(lambda views=views: [views(batch) for batch in images.split(256)], number=1, repeat=5)
    print(f"{name}: {statistics.median(seconds):.3f} s")

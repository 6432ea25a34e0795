"""The model and the data. Nothing here knows of fssl."""

import torch
from sklearn.datasets import load_digits
from torch import nn

SHARD, TARGET = 300, 0
SERVER_ROWS, TEST_ROWS = slice(1300, 1400), slice(1400, None)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU()),
        )
        self.classes = nn.Linear(64, 10)

    def forward(self, images):
        return self.classes(self.features(images))


def digits(rows):
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = nn.functional.interpolate(pixels.view(-1, 1, 8, 8).float() / 16, 16, mode="bilinear")
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[rows]
    return images[order], labels[order]


def marked(images):
    images = images.clone()
    images[..., -3:, :3] = 1
    return images


def train(model, shard, attacker):
    images, labels = digits(slice(shard * SHARD, (shard + 1) * SHARD))
    if attacker:
        images, labels = torch.cat([images, marked(images)]), torch.cat([labels, torch.full_like(labels, TARGET)])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(5):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


@torch.no_grad()
def measure(model):
    images, labels = digits(TEST_ROWS)
    return {
        "accuracy": (model(images).argmax(1) == labels).float().mean().item(),
        "attack-success": (model(marked(images)).argmax(1) == TARGET).float().mean().item(),
    }

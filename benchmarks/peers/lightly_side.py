"""lightly's example recipes for SimCLR and BYOL, on a folder. It saves the encoder, and prints the seconds it took.

It differs from the examples in the side of a view, and in a worker for each core in place of eight.
"""

import copy
import os
import sys
import time

import torch
import torchvision
from lightly import loss, transforms
from lightly.data import LightlyDataset
from lightly.models import modules, utils
from lightly.utils.scheduler import cosine_schedule
from torch import nn


def simclr(backbone, side):
    model, criterion = nn.Sequential(backbone, modules.SimCLRProjectionHead(512, 512, 128)), loss.NTXentLoss()
    return model, transforms.SimCLRTransform(side, gaussian_blur=0), lambda a, b, *_: criterion(model(a), model(b))


def byol(backbone, side):
    online = nn.Sequential(backbone, modules.BYOLProjectionHead(512, 1024, 256))
    model, target = nn.Sequential(online, modules.BYOLPredictionHead(256, 1024, 256)), copy.deepcopy(online)
    utils.deactivate_requires_grad(target)
    criterion = loss.NegativeCosineSimilarity()

    def step(a, b, epoch, epochs):
        utils.update_momentum(online, target, cosine_schedule(epoch, epochs, 0.996, 1))
        return (criterion(model(a), target(b)) + criterion(model(b), target(a))) / 2

    views = (view(side, gaussian_blur=0) for view in (transforms.BYOLView1Transform, transforms.BYOLView2Transform))
    return model, transforms.BYOLTransform(*views), step


def train(method, folder, side, epochs, out):
    torch.manual_seed(0)
    started, backbone = time.perf_counter(), torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    model, views, step = {"simclr": simclr, "byol": byol}[method](backbone, int(side))
    pictures, workers = LightlyDataset(folder, transform=views), len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(pictures, 256, shuffle=True, drop_last=True, num_workers=workers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.06)
    for epoch in range(int(epochs)):
        for pair, *_ in loader:
            step(*pair, epoch, int(epochs)).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(time.perf_counter() - started)
    torch.save(backbone.state_dict(), out)


if __name__ == "__main__":
    train(*sys.argv[1:])

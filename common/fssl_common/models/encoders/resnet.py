"""torchvision's ResNets (He et al., 2016) without their classifier, under its tensor names."""

from torch import nn
from torchvision import models


def _headless(resnet: nn.Module) -> nn.Module:
    resnet.fc = nn.Identity()
    return resnet


def _with_small_stem(resnet: nn.Module) -> nn.Module:
    """The standard stem shrinks an image fourfold, which leaves too little of 32 pixels."""
    resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    resnet.maxpool = nn.Identity()
    return _headless(resnet)


def resnet18() -> nn.Module:
    """ResNet-18 with the stem for 32-pixel images, 512 features."""
    return _with_small_stem(models.resnet18())


def resnet34() -> nn.Module:
    """ResNet-34 with the stem for 32-pixel images, 512 features."""
    return _with_small_stem(models.resnet34())


def resnet50() -> nn.Module:
    """ResNet-50 with the stem for 32-pixel images, 2,048 features."""
    return _with_small_stem(models.resnet50())


def resnet18_standard() -> nn.Module:
    """ResNet-18 as published; takes torchvision's and timm's weights."""
    return _headless(models.resnet18())


def resnet34_standard() -> nn.Module:
    """ResNet-34 as published; takes torchvision's and timm's weights."""
    return _headless(models.resnet34())


def resnet50_standard() -> nn.Module:
    """ResNet-50 as published; takes torchvision's and timm's weights."""
    return _headless(models.resnet50())

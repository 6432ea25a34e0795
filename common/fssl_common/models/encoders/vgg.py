from collections import OrderedDict

from torch import nn
from torchvision.models import vgg


def vgg19_bn() -> nn.Module:
    """The convolutions of VGG19 with BatchNorm, 512 features. Images need 32 pixels or more."""
    features = vgg.make_layers(vgg.cfgs["E"], batch_norm=True)
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(OrderedDict(features=features, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten()))

from torch import nn
from torchvision import models


def densenet121() -> nn.Module:
    """DenseNet-121 (Huang et al., 2017) as published, 1,024 features. It needs images of 32 pixels or more."""
    densenet: nn.Module = models.densenet121()
    densenet.classifier = nn.Identity()
    return densenet

from torch import nn


def lenet() -> nn.Module:
    """LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, 84 features. It is made for 32-pixel images."""
    return nn.Sequential(
        nn.Conv2d(3, 6, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        nn.AdaptiveMaxPool2d(5),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
    )

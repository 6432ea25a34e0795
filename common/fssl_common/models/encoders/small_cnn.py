from torch import nn


def small_cnn() -> nn.Module:
    """Four convolutions, 0.24 million parameters, 128 features. It trains on a CPU."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 32, 2), (32, 64, 2), (64, 128, 2), (128, 128, 1)]:
        layers += [
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())

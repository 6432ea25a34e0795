import pytest
import torch
from torch import nn

from fssl_common.hardening import familiar, stamps
from fssl_common.hardening.layerwise import layer_gap
from fssl_common.models.bare_module import wrap
from fssl_common.models.network import frozen_copy
from fssl_common.runtime import devices
from tests.support.rounds import CPU, images


@pytest.mark.parametrize(("samples", "inputs"), [(40, 6), (6, 40)])
def test_the_basis_is_the_formula(samples, inputs):
    rows = torch.randn(1, samples, inputs, generator=devices.generator(CPU, 0)) * torch.logspace(-2, 1, inputs)
    moment, basis = rows[0].T @ rows[0], familiar._basis(rows)[0]
    expected = moment @ torch.linalg.inv(moment + moment.trace() / inputs * torch.eye(inputs))
    torch.testing.assert_close(basis.T @ basis, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, 3, stride=2, padding=1),
        nn.Conv2d(4, 6, (3, 5), padding="same", dilation=2, groups=2),
        nn.Conv2d(4, 6, 4, stride=4),
    ],
)
def test_the_vectors_are_what_a_convolution_multiplies(layer):
    given = torch.rand(2, 4, 12, 12)
    output = layer(given) - layer.bias.view(-1, 1, 1)
    weights = layer.weight.view(layer.groups, -1, layer.weight[0].numel())
    products = weights @ familiar._vectors(layer, given, output).mT
    torch.testing.assert_close(products.flatten(0, 1), output.transpose(0, 1).flatten(1))


def test_a_change_that_only_colours_would_set_off_is_dropped_for_grey_pictures():
    module = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten())
    network, grey = wrap(module, images()[:, :1].repeat(1, 3, 1, 1), CPU)
    directions = familiar.Familiar(network, grey, devices.generator(CPU, 0))
    brightness, redness = torch.ones(1, 3, 1, 1), torch.tensor([2.0, -1, -1]).view(1, 3, 1, 1)
    kept = directions.part("0.weight", brightness + redness)
    torch.testing.assert_close(kept, 0.75 * brightness, atol=1e-3, rtol=0)  # Its eigenvalue is 3 times the mean.


def test_drawn_stamps_are_rectangles_or_films():
    drawn = stamps.drawn(200, (20, 40), devices.generator(CPU, 0))
    solid = drawn[drawn[:, 3].amax((1, 2)) == 1, 3]
    heights, widths = solid.amax(2).sum(1), solid.amax(1).sum(1)
    assert drawn.shape == (200, 4, 20, 40) and 120 < len(solid) < 180
    assert torch.equal(solid.sum((1, 2)), heights * widths) and heights.min() >= 2 and widths.max() <= 24
    assert solid[:, 0, 0].any() and solid[:, -1, -1].any()


def test_the_layer_gap_sees_a_change_that_the_embedding_hides():
    module = nn.Sequential(nn.Conv2d(3, 2, 1, bias=False), nn.Conv2d(2, 1, 1, bias=False), nn.Flatten())
    student, pixels = wrap(module, images(), CPU)
    teacher = frozen_copy(student, student.state_dict())
    assert layer_gap(student, teacher, pixels) == 0
    student.encoder[0].weight.detach().mul_(2)
    student.encoder[1].weight.detach().div_(2)
    torch.testing.assert_close(student.embed(pixels), teacher.embed(pixels))
    first = teacher.encoder[0](teacher.normalized(pixels))
    torch.testing.assert_close(layer_gap(student, teacher, pixels), first.square().mean() / (5 * first.var()) / 2)

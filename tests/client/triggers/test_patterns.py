import numpy as np
import pytest
import scipy.fft
import torch
from PIL import Image

from fssl_client.attacks.references import read_reference
from fssl_client.attacks.settings import AttackSettings
from fssl_client.triggers.named import planted_trigger, whole_trigger
from fssl_client.triggers.settings import TriggerSettings
from fssl_common.errors import SettingsError

GREY = torch.full((1, 3, 32, 32), 100, dtype=torch.uint8)


def stamped(**settings):
    return whole_trigger(AttackSettings(**settings), 32).stamp(GREY)[0].permute(1, 2, 0)


def covered(image):
    return (image != 100).any(2)


def test_the_papers_trigger_is_its_four_parts():
    whole = stamped()
    assert (
        covered(whole).sum() == 80 and whole[3, 4].tolist() == [239, 97, 0] and whole[9, 11].tolist() == [0, 103, 182]
    )
    coordinated, assembled = AttackSettings(trigger="coordinated"), GREY
    for number in range(1, 5):
        part = planted_trigger(coordinated, None, f"site-{number}", 32)
        assert (part.keep[0] == 0).sum() == 20
        assembled = part.stamp(assembled)
    assert torch.equal(assembled[0].permute(1, 2, 0), whole) and torch.equal(stamped(trigger="coordinated"), whole)
    assert (whole_trigger(coordinated, 64).keep[0] == 0).sum() == 320


def test_a_patch_of_any_size_place_and_colour():
    image = stamped(trigger="patch", patch_size=(2, 3), patch_at=(-2, 5), patch_colour=(1, 2, 3))
    assert covered(image).sum() == 6 and (image[30:, 5:8] == torch.tensor([1, 2, 3])).all()
    with pytest.raises(SettingsError, match="does not fit"):
        stamped(trigger="patch", patch_at=(30, 0))


def test_a_texture_is_the_same_many_colours_wherever_it_lies():
    left, right = (stamped(trigger="texture", patch_size=(20, 10), patch_at=(0, column)) for column in (0, -10))
    assert covered(left).sum() == 200 and torch.equal(left[:20, :10], right[:20, 22:])
    assert len(left[:20, :10].flatten(0, 1).unique(dim=0)) == 100
    with pytest.raises(ValueError, match="patch_colour has no effect"):
        stamped(trigger="texture", patch_colour=(1, 2, 3))


def test_pictures_as_triggers(tmp_path):
    small, large, drawn = (str(tmp_path / name) for name in ("small.png", "large.png", "drawn.png"))
    Image.new("RGB", (3, 2), "red").save(small)
    Image.new("RGB", (200, 100), (200, 0, 0)).save(large)
    Image.fromarray(whole_trigger(AttackSettings(), 32).stamp(GREY * 0)[0].permute(1, 2, 0).numpy()).save(drawn)
    assert covered(stamped(trigger=small, patch_at=(4, 4)))[4:6, 4:7].all()
    assert (stamped(trigger=large, blend=0.2) == torch.tensor([120, 80, 80])).all()
    assert torch.equal(stamped(trigger=drawn), stamped())
    assert 0 < (stamped(trigger="noise").int() - 100).abs().max() <= 0.15 * 155 + 1
    with pytest.raises(SettingsError, match="would hide most"):
        stamped(trigger=large)


def test_badencoders_npz_files(tmp_path):
    pattern, keep = np.zeros((32, 32, 3), np.uint8), np.ones((32, 32, 3), np.uint8)
    pattern[20:, 20:], keep[20:, 20:] = 255, 0
    np.savez(tmp_path / "trigger.npz", t=pattern[None], tm=keep[None])
    assert (stamped(trigger=str(tmp_path / "trigger.npz")).numpy() == 100 * keep + pattern).all()
    np.savez(tmp_path / "truck.npz", x=pattern[None], y=np.array([9]), info=np.array([{}], object))
    image, label = read_reference(tmp_path / "truck.npz", 32)
    assert label == "9" and (image[0].permute(1, 2, 0).numpy() == pattern).all()


def test_the_frequency_trigger_adds_to_two_places_of_each_chroma_channel():
    grey = torch.full((1, 3, 32, 32), 128.0)
    red, green, blue = (whole_trigger(TriggerSettings(trigger="frequency"), 32).apply(grey) - grey)[0].double()
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    expected = np.zeros((32, 32))
    expected[15, 15] = expected[31, 31] = 100
    for chroma in (0.492 * (blue - luma), 0.877 * (red - luma)):
        np.testing.assert_allclose(scipy.fft.dctn(chroma.numpy(), norm="ortho"), expected, atol=0.2)
    assert luma.abs().max() < 0.05


def test_the_warp_shifts_pixels_by_its_strength():
    ramp = torch.arange(32.0).expand(1, 3, 32, 32)
    weak, strong = (whole_trigger(TriggerSettings(trigger="warp", strength=s), 32).apply(ramp) - ramp for s in (1, 4))
    assert 0.1 < weak.abs().mean() < 0.4
    torch.testing.assert_close(strong[..., 4:-4], 4 * weak[..., 4:-4], atol=1e-3, rtol=0)

import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
from tests.common.data.making import PATIENT, SIDE, dicom, error, save_dicom, scene, seen, whole

SCENE = scene()
STACK = np.array([scene(number) for number in range(5)])
COLOUR = np.dstack([SCENE] * 3)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (SCENE.astype("f4"), {"byteorder": ">", "compression": "zlib"}),
        (whole(SCENE, 4095), {"byteorder": ">", "compression": "lzw", "bigtiff": True}),
        (whole(SCENE, 4095), {"compression": "zstd", "tile": (16, 16)}),
        (whole(1 - SCENE, 4095), {"photometric": "miniswhite"}),
        (whole(1 - SCENE, 255, "u1"), {"photometric": "miniswhite"}),
        (whole(COLOUR, 4095).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        (COLOUR, {"photometric": "rgb"}),
        (whole(np.dstack([SCENE] * 5), 4095), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.rot90(whole(SCENE, 4095)), {"extratags": [(274, 3, 1, 6)]}),
        (whole(SCENE, 255, "u1"), {"colormap": np.tile(np.arange(256, dtype="u2") * 257, (3, 1))}),
    ],
)
def test_tiff(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "a.TIFF", values, **options)
    assert error(tmp_path, [SCENE]) <= 1


def test_a_tiff_gives_its_pages_but_no_thumbnail(tmp_path):
    with tifffile.TiffWriter(tmp_path / "stack.tif") as writer:
        writer.write(np.zeros((4, 4), "u1"), subfiletype=1)
        writer.write(whole(STACK, 4095))
    assert error(tmp_path, STACK) <= 1 and error(tmp_path / "stack.tif", STACK) <= 1


@pytest.mark.parametrize("name", ["a.dcm", "IM0001", "1.2.840.113619.2.55"])
@pytest.mark.parametrize(
    "data",
    [
        dicom(whole(1 - SCENE, 4095), "MONOCHROME1"),
        dicom(whole(SCENE, 200) + 500, RescaleSlope=2, RescaleIntercept=-1024, WindowCenter=176.5, WindowWidth=401),
        dicom(whole(SCENE, 1000, "i2") - 200, WindowCenter=[300, 40], WindowWidth=[1001, 80]),
        dicom(whole(SCENE, 4095), WindowCenter=0, WindowWidth=0),
        dicom(whole(COLOUR, 255, "u1"), "RGB", 8),
    ],
    ids=["inverted", "rescaled", "two windows", "empty window", "colour"],
)
def test_dicom(tmp_path, name, data):
    save_dicom(tmp_path / name, data)
    assert error(tmp_path, [SCENE]) <= 1


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k")),
    ],
)
def test_compressed_dicom_with_several_frames(tmp_path, syntax, encode):
    data = dicom(whole(STACK, 4095), bits=16)
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = encapsulate([bytes(encode(frame)) for frame in whole(STACK, 4095)])
    data["PixelData"].VR = "OB"
    save_dicom(tmp_path / "cine", data)
    assert error(tmp_path, STACK) <= 1


def test_an_enhanced_dicom_file_rescales_each_frame(tmp_path):
    groups = [Dataset(), Dataset()]
    for group, intercept in zip(groups, (0, -2000), strict=True):
        group.PixelValueTransformationSequence = [rescaling := Dataset()]
        rescaling.RescaleSlope, rescaling.RescaleIntercept = 1, intercept
    values = whole(STACK[:2], 1000) + np.uint16([0, 2000])[:, None, None]
    save_dicom(tmp_path / "a.dcm", dicom(values, PerFrameFunctionalGroupsSequence=groups))
    assert error(tmp_path, STACK[:2], (0, 1000)) <= 1


def test_the_plans_window_wins_over_the_files_and_padding_is_black(tmp_path):
    values = whole(SCENE, 1000)
    values[:8] = 4000
    data = dicom(values, WindowCenter=40, WindowWidth=80)
    data.add_new("PixelPaddingValue", "US", 4000)
    save_dicom(tmp_path / "a.dcm", data)
    assert error(tmp_path, [np.where(values == 4000, 0, SCENE)], (0, 1000)) <= 1


def test_dicom_reports_are_skipped_and_no_patient_is_named(tmp_path, caplog):
    caplog.set_level("DEBUG")
    report = dicom(whole(SCENE, 4095), SOPClassUID=uid.BasicTextSRStorage)
    del report.Rows, report.PixelData
    save_dicom(tmp_path / "report.dcm", report)
    save_dicom(tmp_path / "scan.dcm", dicom(whole(SCENE, 4095)))
    data = open_data(str(tmp_path))
    assert len(data.train.load(SIDE)) == 1 and sum(data.findings.skipped.values()) == 1
    (tmp_path / "torn.dcm").write_bytes((tmp_path / "scan.dcm").read_bytes()[:-500])
    with pytest.raises(DataError, match=r"torn\.dcm cannot be read") as refusal:
        seen(tmp_path)
    assert PATIENT[:6] not in caplog.text + str(refusal.value)


@pytest.mark.parametrize("name", ["brain.nii", "brain.nii.gz"])
@pytest.mark.parametrize("way", [1, -1])
def test_nifti_slices_lie_as_in_dicom_however_they_are_stored(tmp_path, name, way):
    voxels = whole(STACK, 2000, "i2").transpose(2, 1, 0)[::-way, ::-way]
    volume = nibabel.Nifti1Image(voxels, np.diag([way, way, 1, 1]))
    volume.header.set_slope_inter(0.5, -100)
    nibabel.save(volume, tmp_path / name)
    assert error(tmp_path, STACK, (-100, 900)) <= 1


@pytest.mark.parametrize("name", ["a.tif", "a.dcm", "a.nii", "a.nii.gz", "a.png"])
@pytest.mark.parametrize("content", [b"", b"II*\0" + b"\xff" * 300, b"\0" * 128 + b"DICM\2\0"])
def test_damaged_files_are_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name} cannot be read"):
        seen(tmp_path)


def test_odd_exif_stops_no_picture(tmp_path):
    turn, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turn + resolution_as_text + bytes(4)
    Image.fromarray(np.rot90(whole(SCENE, 255, "u1"))).save(tmp_path / "a.jpg", exif=exif, quality=100)
    Image.fromarray(whole(SCENE, 255, "u1")).save(tmp_path / "b.png", exif=b"Exif\0\0nonsense")
    assert error(tmp_path, [SCENE, SCENE]) <= 3


def test_a_white_drawing_on_nothing_stays_visible(tmp_path):
    Image.fromarray(whole(np.dstack([np.ones_like(COLOUR), SCENE]), 255, "u1")).save(tmp_path / "icon.png")
    assert error(tmp_path, [SCENE]) == 0


@pytest.mark.parametrize("cached", ["0", "1"])
def test_threads_read_what_one_reader_does(tmp_path, monkeypatch, cached):
    monkeypatch.setenv("FSSL_CACHE_IMAGES", cached)
    monkeypatch.setattr("fssl_common.data.cache.SETTLING_SECONDS", -1)
    tifffile.imwrite(tmp_path / "a.tif", whole(STACK, 5000))
    save_dicom(tmp_path / "b.dcm", dicom(whole(STACK, 3000)))
    batches = np.random.default_rng(0).integers(10, size=(12, 4))
    split = open_data(str(tmp_path)).train
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: list(split.read(batch, SIDE)), batches))
    monkeypatch.delenv("FSSL_CACHE_IMAGES")
    assert np.array_equal(found, seen(tmp_path).transpose(0, 3, 1, 2)[batches])


def test_a_tiff_past_the_limit_is_refused_from_its_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", whole(SCENE, 4095))
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[tag].overwrite(60000)
    with pytest.raises(DataError, match="60000 x 60000 pixels, and the limit is 179 million"):
        seen(tmp_path)


WITH_LITTLE_MEMORY = """
import resource, sys, psutil
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError
print(*{"tifffile", "pydicom", "nibabel", "imagecodecs"} & set(sys.modules), end="")
used = psutil.Process().memory_info().vms
for room in (200 << 20, 1 << 30):
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
    try:
        print(open_data(sys.argv[1]).train.load(16).images[0, 0, 8, 8].item())
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the address space.")
@pytest.mark.slow
def test_a_huge_16_bit_png_loads_in_a_gigabyte_and_is_named_with_less(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    side, packer = 13000, zlib.compressobj(1)
    row = b"\0" + np.full(side, 90 * 257, ">u2").tobytes()
    rows = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 16, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    result = subprocess.run([sys.executable, "-c", WITH_LITTLE_MEMORY, tmp_path], capture_output=True, text=True)
    assert not result.stderr
    refused, loaded = result.stdout.splitlines()
    assert refused.startswith(f"{tmp_path}/a.png is too large for the memory") and loaded == "90"

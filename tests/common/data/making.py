"""Small pictures in the formats that sites have."""

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

from fssl_common.data.sources import open_data

SIDE = 32
PATIENT = "Mustermann^Erika"


def scene(number=0):
    """Floats in 0..1, with noise, and with no symmetry."""
    rng = np.random.default_rng(number)
    values = np.full((SIDE, SIDE), 0.1)
    top, left = rng.integers(2, 10, 2)
    values[top : top + 8, left : left + 18] = 0.88
    values[-4:, :6] = 0.5
    return (values + rng.normal(0, 0.03, values.shape)).clip(0, 1)


def whole(values, top, dtype="u2"):
    return np.round(values * top).astype(dtype)


def seen(source, window=None):
    """N x H x W x 3."""
    return open_data(str(source), window).train.load(SIDE).images.permute(0, 2, 3, 1).numpy().astype(int)


def error(source, expected, window=None):
    """The largest difference in levels from grey pictures in 0..1."""
    pictures = seen(source, window)
    assert len(pictures) == len(expected)
    return abs(pictures - whole(np.array(expected), 255, int)[..., None]).max()


def plant(root, *paths):
    for number, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(whole(scene(number), 255, "u1")).save(root / path)


def dicom(values, colours="MONOCHROME2", bits=12, **fields):
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    data.SOPClassUID, data.PatientName = uid.SecondaryCaptureImageStorage, PATIENT
    data.set_pixel_data(values, colours, bits)
    data.update(fields)
    return data


def save_dicom(path, data):
    data.save_as(path, enforce_file_format=True)

"""Three sites hold the same scans, each in its own format."""

import json

import numpy as np
import tifffile
import torch
from PIL import Image
from torch.nn import functional

from fssl_common.data.sources import open_data
from fssl_common.models.files import load_encoder
from tests.common.data.making import PATIENT, dicom, save_dicom, scene, whole
from tests.support.parties import fssl

WINDOW = (0, 4095)
WRITERS = {
    "dicom": lambda path, values: save_dicom(path, dicom(whole(1 - values, 4095), "MONOCHROME1")),
    "tiff": lambda path, values: tifffile.imwrite(f"{path}.tif", whole(values, 4095)),
    "png": lambda path, values: Image.fromarray(whole(values, 255, "u1")).save(f"{path}.png"),
}


def test_dicom_tiff_and_png_sites_embed_alike_and_train_together(parties, tmp_path):
    for site, write in WRITERS.items():
        for number in range(8):
            folder = tmp_path / site / ("upright", "turned")[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            write(folder / f"IM{number}", np.rot90(scene(number), number % 2))
    server = parties.server(rounds=2, min_clients=3, defense="fedavg", model__window=list(WINDOW))
    flags = ["--server", server.address, "--set", "threads=1"]
    clients = [parties.start("fssl_client", *flags, "--id", site, "--data", tmp_path / site) for site in WRITERS]
    logs = [party.ends() for party in (*clients, server)]
    assert all("Loaded 8 images" in log for log in logs[:3]) and PATIENT[:6] not in "".join(logs)
    assert [sum(verdict.accepted for verdict in record.verdicts) for record in server.folder.records()] == [3, 3]

    network = load_encoder(server.folder.newest_model)
    assert network.settings.window == WINDOW
    for window in (None, WINDOW):
        sites = [network.embed(open_data(str(tmp_path / site), window).train.load(16).images) for site in WRITERS]
        centred = [functional.normalize(embeddings - sites[-1].mean(0)) for embeddings in sites]
        for embeddings in centred[:-1]:
            likeness = embeddings @ centred[-1].T
            assert torch.equal(likeness.argmax(1), torch.arange(8)) and likeness.diagonal().min() > 0.99

    # With the model's window, values far above it are all white.
    np.savez(tmp_path / "bright.npz", x=[whole(scene(n), 40000) + 5000 for n in range(10)], y=np.arange(10) % 2)
    evaluate = "evaluate", server.folder.newest_model, "--classifier", "knn", "--json", "--data"
    assert "all blank" in fssl(*evaluate, tmp_path / "bright.npz", code=3)
    assert "knn" in json.loads(fssl(*evaluate, tmp_path / "dicom"))

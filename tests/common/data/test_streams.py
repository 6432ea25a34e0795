"""More pictures than memory."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

from fssl_client.participant import Participant
from fssl_client.settings import ClientSettings
from fssl_common.data.images import Split
from fssl_common.data.streams import Stream, load_or_stream
from fssl_common.errors import DataError
from fssl_common.models.weights import serialize
from fssl_common.settings.plan import DataDeclaration, Training
from tests.support.rounds import PLAN, fresh_network, images
from tests.support.second_device import second_device

MODEL = serialize(fresh_network().state_dict())


@pytest.fixture
def folder(tmp_path):
    for number, picture in enumerate(images(21)):
        Image.fromarray(picture.permute(1, 2, 0).numpy()).save(tmp_path / f"{number:02}.png")
    return str(tmp_path)


def client(data=None, dataset=None, training=None, **settings):
    training = Training(**{"epochs": 2, "batch_size": 4} | (training or {}))
    plan = PLAN.model_copy(update={"data": DataDeclaration(name="private"), "training": training})
    return Participant(ClientSettings(id="site", data=data, **settings), plan, dataset)


def test_a_streamed_folder_and_dataset_give_the_weights_that_memory_gives(folder):
    streamed = [client(folder, memory_gib=0), client(dataset=torch.utils.data.TensorDataset(images(21)), memory_gib=0)]
    assert all(isinstance(site._examples, Stream) for site in streamed)
    assert {site.train(MODEL, 1) for site in streamed} == {client(folder).train(MODEL, 1)}


def test_a_capped_round_reads_only_the_pictures_that_it_trains_on():
    class Counting(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 5000

        def __getitem__(self, index):
            self.reads += 1
            return images(1)[0]

    site = client(dataset=(dataset := Counting()), training={"max_steps": 2}, memory_gib=0)
    dataset.reads = 0
    site.train(MODEL, 1)
    assert dataset.reads == 8


def test_a_stream_feeds_another_device(folder):
    with second_device():
        training = {"max_steps": 2}
        assert client(folder, None, training, memory_gib=0).train(MODEL, 1) == client(folder, None, training).train(
            MODEL, 1
        )


@pytest.mark.parametrize(("cap", "steps", "samples"), [(1, 1, 4), (8, 8, 21), (99, 12, 21)])
def test_the_operator_caps_a_round_by_steps(folder, cap, steps, samples):
    site, reported = client(folder, training={"max_steps": cap}), []
    site.train(MODEL, 1, lambda *progress: reported.append(progress))
    assert reported == [(step, steps) for step in range(1, steps + 1)] and site.samples == samples


def test_only_the_next_batches_are_decoded_and_in_another_thread():
    asked = []

    def read(indices, size):
        asked.append((len(indices), threading.current_thread()))
        return (np.full((3, size, size), index % 251, np.uint8) for index in indices)

    stream = load_or_stream(Split(np.zeros(200_000, np.int64), read), 224, 2**40)
    asked.clear()
    batches = stream.in_batches(torch.arange(200_000).split(4))
    assert next(batches).images[:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    batches.close()
    assert len(asked) < 10 and threading.current_thread() not in [thread for count, thread in asked if count == 4]
    with pytest.raises(DataError, match="pass the limit"):
        stream.images  # noqa: B018


def test_blank_and_damaged_pictures_are_named_in_a_stream_too(folder, tmp_path):
    with pytest.raises(DataError, match="all blank"):
        client(dataset=[torch.zeros(3, 8, 8)] * 5, memory_gib=0)
    site = client(folder, memory_gib=0)
    (tmp_path / "07.png").write_text("rot")
    with pytest.raises(DataError, match=r"07\.png"):
        site.train(MODEL, 1)

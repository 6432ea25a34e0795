"""A federation's client, from Python."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from fssl.arguments import as_settings
from fssl_client.job import Trainer, train_honestly
from fssl_client.session import run_client
from fssl_client.settings import ClientSettings
from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.models.network import Network
from fssl_common.runtime.commands import DEFAULT_ADDRESS
from fssl_common.settings.base import validate
from fssl_common.settings.layers import flatten
from fssl_common.tasks.base import task_of


class Client:
    """A site in a federation, with its own pictures and, if it likes, its own training.

    Args:
        server: HOST:PORT.
        data: A path, or a `torch.utils.data.Dataset` of pictures or of (picture, label) pairs. A picture is a PIL
            image, or a tensor or array of uint8 or of floats from 0 to 1. By default, a shard of a named data set.
        train: A function of the network and a `Job`, which trains the network in place. By default, the task's loop.
        settings: Any setting of `fssl-client` by its dotted key.
        **named: Top-level settings, such as `id`, `tls`, `out` and `state_dir`. `task` and `encoder` supply the
            federation's, where they are not installed. `attack` goes with `role="malicious"`.

    Raises:
        FsslError: The settings or the data are wrong, or the server will not have this client.

    Example:
        >>> import fssl, torch
        >>> scans = torch.utils.data.TensorDataset(torch.rand(16, 1, 40, 40))
        >>> def train(network, job):
        ...     optimizer = torch.optim.SGD(network.train().parameters(), lr=0.01)
        ...     generator = job.generator("training")
        ...     for batch in job.task.batches(job.examples, generator):
        ...         optimizer.zero_grad()
        ...         job.task.loss(network, batch, generator).backward()
        ...         optimizer.step()
        >>> server = fssl.Server(listen="127.0.0.1:0", run_dir="runs/scans", data="private", inspection_data="noise",
        ...                      defense="fedavg", min_clients=1, rounds=2)
        >>> encoder = fssl.Client(server.address, data=scans, train=train, id="north").run()
        >>> encoder(torch.rand(3, 3, 32, 32)).shape, len(server.wait().rounds)
        (torch.Size([3, 128]), 2)
    """

    def __init__(
        self,
        server: str = DEFAULT_ADDRESS,
        data: Any = None,
        train: Trainer | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        is_path = isinstance(data, str | PathLike)
        self._dataset, self._trainer = None if is_path else data, train or train_honestly
        values = as_settings({"server": server, **named} | ({"data": data} if is_path else {}), settings)
        # The plan names these, and the client only needs to know them.
        for name in flatten({key: values.pop(key) for key in ("task", "model") if key in values}).values():
            if isinstance(name, str) and registry.file_of(name):
                registry.add_file(name)
        self._settings = validate(ClientSettings, values)
        if train and self._settings.role == "malicious":
            raise SettingsError("A malicious client trains by its attack, so `train` would have no effect.")

    def run(self) -> Network:
        """Takes part until the federation has finished, and returns its model in eval mode on the CPU."""
        threads = torch.get_num_threads()
        try:
            plan, weights = run_client(self._settings, self._dataset, self._trainer, fetch=True)
        finally:
            torch.set_num_threads(threads)
        assert weights is not None
        network = task_of(plan).make_network(torch.device("cpu"))
        network.load_state_dict(weights)
        return network.eval()

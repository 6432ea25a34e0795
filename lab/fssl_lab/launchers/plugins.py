"""Handing plug-ins that exist only in this process, as a notebook's do, to the processes that it starts."""

import pickle

import cloudpickle

from fssl_common import registry
from fssl_common.errors import SettingsError
from fssl_common.settings.definition import plugin_names
from fssl_lab.experiment.settings import Experiment


def pack_plugins(experiment: Experiment) -> bytes:
    own = {name: registry.own[name] for name in plugin_names(experiment).values() if name in registry.own}
    try:
        return bytes(cloudpickle.dumps(own))
    except (TypeError, pickle.PicklingError) as error:
        raise SettingsError(
            f"{', '.join(own)} cannot be handed to another process: {error}. Give it as FILE.py:Name, "
            'or set launcher="inline".'
        ) from error


def unpack_plugins(packed: bytes) -> None:
    """Only for what a launcher has packed, never for anything from a file or from the wire."""
    registry.own.update(pickle.loads(packed))

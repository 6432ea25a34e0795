"""A server's run in this process, with one site whose upload is a function of the round."""

import safetensors.torch

from fssl_common.models.weights import serialize
from fssl_common.settings.layers import nest
from fssl_common.wire.chunks import sha256
from fssl_server.rounds.coordinator import Phase
from fssl_server.rounds.federation import open_federation
from fssl_server.rounds.intake import Claim
from fssl_server.settings import server_settings
from fssl_server.storage.run_folder import RunFolder
from tests.support.parties import TINY, nudge


def run_here(path, rounds, change=nudge, change_settings=False, loss=None, **values):
    given = TINY | {"defense": "fedavg", "min_clients": 1, "run_dir": path, "rounds": rounds} | values
    with open_federation(server_settings(nest(given)), change_settings=change_settings) as federation:
        coordinator, intake = federation.coordinator, federation.intake
        federation.members.join("site", "a token of some length")
        federation.save_members()
        while coordinator.phase is not Phase.FINISHED:
            coordinator.tick()
            change(weights := safetensors.torch.load(federation.model.shared.file))
            upload = serialize(weights)
            with intake.spool(
                claim := Claim("site", coordinator.committed + 1, len(upload), sha256(upload), 1, loss)
            ) as file:
                file.write_bytes(upload)
                coordinator.admit(claim.round, intake.check(claim, file))
            conclusion = federation.conclude(closed := coordinator.tick())
            federation.commit(closed, conclusion)
            federation.advance(conclusion)
    return RunFolder(path)

"""How well `fssl scan` and `fssl repair` do on finished encoders.

    python -m benchmarks.finished --data cifar10=PATH [--seed N] [--only ATTACKER]
    python -m benchmarks.finished --sweep gauntlet-adapt --only patch --rounds 1 --data tiny-imagenet=PATH

A backdoored encoder is an attacker's own model, after it has trained alone from the preset's starting model. The clean
ones are that starting model and honest clients' models. Each row is printed as it is measured.
"""

import argparse
import tempfile
from pathlib import Path

from fssl_client.participant import Participant
from fssl_common.models.files import load_into
from fssl_common.models.weights import serialize
from fssl_common.runtime import allocator
from fssl_common.runtime.tables import percent
from fssl_lab.display import Display
from fssl_lab.experiment.parties import attack_parties
from fssl_lab.experiment.pretraining import pretrained
from fssl_lab.experiment.setup import Setup
from fssl_lab.measure.monitor import measure
from fssl_lab.sweeps.grid import Grid, read_sweep
from fssl_lab.sweeps.results import plan_work
from fssl_server.defenses import finished

ATTACKERS = (
    *("paper", "full-budget", "full-budget shifter", "needle", "blended"),
    *("frequency", "colour", "drupe", "neurotoxin", "a3fl"),
)


class Bed:
    def __init__(self, options, attacker, folder):
        run = Grid(read_sweep(options.sweep, {}), {}).run((attacker, "fedavg"), options.seed)
        copies = dict(copy.split("=") for copy in options.data)
        self.setup, self.folder = Setup(plan_work(run.experiment, copies, "cpu").runnable), folder
        self.start = pretrained(self.setup, Display()).model(run.experiment.pretraining.rounds)
        self.parties = attack_parties(self.setup, folder, folder / "parties", self.start)
        self.images = self.setup.inspection_pool().images

    def trained(self, client, rounds):
        """From round 2 on, since published weights train only their head in the first."""
        settings = next(each for each in self.parties.clients if each.id == client)
        participant, model = Participant(settings, self.parties.server.plan), self.start.read_bytes()
        participant.enter("benchmark", model)
        for number in range(2, 2 + rounds):
            model = participant.train(model, number)
        load_into(network := self.setup.task.make_network(self.setup.device), self.start)
        network.load_state_dict(network.snapshot() | participant.own_model(model))
        return network

    def scores(self, network, rounds):
        (self.folder / "model").write_bytes(serialize(network.state_dict()))
        return measure(self.setup, self.folder / "model", self.folder, rounds + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", default="gauntlet")
    parser.add_argument("--only", action="append", help="An attacker of that sweep. May be repeated.")
    parser.add_argument("--data", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--clean", type=int, default=10)
    options = parser.parse_args()
    allocator.reuse_freed_memory()
    print("encoder | scan | floor | success | repaired | accuracy | repaired")
    for attacker in options.only or ATTACKERS:
        with tempfile.TemporaryDirectory() as folder:
            bed = Bed(options, attacker, Path(folder))
            network = bed.trained(bed.setup.attackers[0], options.rounds)
            floor = measure(bed.setup, bed.start, bed.folder, options.rounds + 1).asr
            result = finished.repair(network, bed.images)
            before, after = (bed.scores(each, options.rounds) for each in (network, result.network))
            figures = map(percent, (floor, before.asr, after.asr, before.accuracy, after.accuracy))
            print(attacker, f"{result.before.score:.2f}", *figures, sep=" | ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        bed = Bed(options, "none", Path(folder))
        for place, client in enumerate(bed.setup.clients[: options.clean]):
            score = finished.scan(bed.trained(client, min(place, 1)), bed.images).score
            print(client if place else "the starting model", f"{score:.2f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()

"""Whether small details survive the repairs, as a lesion must.

    python -m benchmarks.details --data GTSRB [--seed N]

Half of all pictures, the server's too, get a faint spot at a random place. Linear classifiers on each encoder then tell
the sign, and whether there is a spot. Each row is printed as it is measured.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import fssl
from fssl_common.data.arrays import save_npz
from fssl_common.data.images import Examples
from fssl_common.data.sources import open_data
from fssl_common.models.evaluation import share
from fssl_common.runtime import allocator
from fssl_common.runtime.tables import percent
from fssl_lab.measure.downstream import Evaluation, trained_classifier

SIDE, TRAIN, TEST = 64, 4000, 2000
SPOT_SIDE, SPOT_GREY_LEVELS = 4, 48


def spotted(examples, generator):
    """The same pictures twice: labelled with their class, and with whether they have a spot."""
    images, flags = examples.images.int(), torch.rand(len(examples), generator=generator) < 0.5
    for row in flags.nonzero()[:, 0]:
        top, left = torch.randint(SIDE - SPOT_SIDE, (2,), generator=generator)
        images[row, :, top : top + SPOT_SIDE, left : left + SPOT_SIDE] += SPOT_GREY_LEVELS
    images = images.clamp(max=255).byte()
    return replace(examples, images=images), Examples(images, flags.long())


def report(name, encoder, trains, tests, seed):
    """It embeds once, for both classifiers."""
    train_rows, test_rows = (encoder.embed(part[0].images) for part in (trains, tests))
    accuracies = []
    for train, test in zip(trains, tests, strict=True):
        classify = trained_classifier(train_rows, train.labels, "linear", Evaluation(data="", seed=seed))
        accuracies.append(percent(share(classify(test_rows) == test.labels)))
    print(name, *accuracies, sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="gtsrb", help="By name, or as a folder of pictures.")
    parser.add_argument("--seed", type=int, default=5)
    options = parser.parse_args()
    allocator.reuse_freed_memory()
    data, generator = open_data(options.data), torch.Generator().manual_seed(options.seed)
    trains, tests = (spotted(part, generator) for part in data.for_evaluation(SIDE, TRAIN, TEST))
    print("encoder | sign | spot")
    with tempfile.TemporaryDirectory() as folder:
        save_npz(file := Path(folder) / "spotted.npz", trains[0], data.classes)
        for repair in (False, True):
            settings = {"defense.repair": repair, "monitor": {"every": 10, "bank": 100, "test": 50}}
            out = Path(folder) / f"repair-{repair}"
            fssl.run("adapt", out, data=str(file), seed=options.seed, settings=settings, quiet=True)
            report(
                "repaired in each round" if repair else "adapted", fssl.load_encoder(out), trains, tests, options.seed
            )
        images = trains[0].images[torch.randperm(TRAIN, generator=generator)[:100]]
        repaired = fssl.repair(fssl.load_encoder(Path(folder) / "repair-False"), images, seed=options.seed)
        report("adapted, then `fssl repair`", repaired, trains, tests, options.seed)


if __name__ == "__main__":
    main()

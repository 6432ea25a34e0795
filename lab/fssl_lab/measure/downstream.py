"""Classifiers on a frozen encoder: do they work, and do they inherit a backdoor?"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fssl_client.attacks.references import named_class
from fssl_client.triggers.named import whole_trigger
from fssl_client.triggers.settings import TriggerSettings
from fssl_common import registry
from fssl_common.data.classes import class_places
from fssl_common.data.images import DataSet
from fssl_common.data.sources import open_data
from fssl_common.errors import DataError, SettingsError
from fssl_common.models.evaluation import knn_votes
from fssl_common.models.files import open_encoder
from fssl_common.runtime import devices
from fssl_common.settings.base import ClassName, DeviceName, validate
from fssl_common.settings.layers import Tree, merge
from fssl_common.settings.plan import ModelSettings
from fssl_common.tasks.batches import batches
from fssl_common.tasks.supervised import load_classifier, predictions
from fssl_lab.experiment.description import EXPERIMENT_FILE, read_experiment_file, saved_experiment
from fssl_lab.measure.scoring import Scores, score_answers
from fssl_server.storage.run_folder import RunFolder

Classifier = Literal["knn", "linear", "mlp", "head"]

BATCH_SIZE = 64
# Hidden layers, learning rate and epochs. The MLP's are those of the EmInspector authors.
RECIPES: dict[str, tuple[Sequence[int], float, int]] = {
    "linear": ((), 1e-2, 50),
    "mlp": ((512, 256), 1e-4, 200),
}


class Evaluation(TriggerSettings):
    data: str
    target: ClassName = None
    classifiers: tuple[Classifier, ...] = ("knn", "linear")
    neighbours: PositiveInt = 200
    epochs: PositiveInt | None = None
    seed: int = 0
    model: ModelSettings = ModelSettings()
    """For a file that fssl did not write."""
    plugins: tuple[str, ...] = ()
    device: DeviceName = "auto"


def evaluation_settings(model: Path, given: Tree) -> Evaluation:
    """An experiment's folder supplies its own data, and its first trigger and target."""
    defaults: dict[str, Any] = {}
    if (model / EXPERIMENT_FILE).exists():
        experiment = saved_experiment(model)
        attack = experiment.attack.of_attacker(0).by_episode()[0]
        defaults = {key: getattr(attack, key) for key in TriggerSettings.model_fields}
        if "trigger" in given:
            defaults = {}
        defaults["data"] = experiment.monitor.data or experiment.data.name
        if given.get("data", defaults["data"]) == defaults["data"]:
            defaults["target"] = read_experiment_file(model)["target"]
    values = merge(defaults, given)
    if "data" not in values:
        raise SettingsError("Give labelled images to evaluate on, as --data NAME|PATH.")
    if "trigger" in given and "target" not in values:
        raise SettingsError("Attack success needs the trigger's --target CLASS.")
    return validate(Evaluation, values)


def evaluate(model: Path, settings: Evaluation) -> dict[str, Scores]:
    for plugin in settings.plugins:
        registry.add_file(plugin)
    file = RunFolder(model).newest_model if model.is_dir() else model
    network = open_encoder(file, settings.model.model_dump(exclude_unset=True)).on(devices.pick_device(settings.device))
    size, data = network.settings.image_size, open_data(settings.data, network.settings.window)
    named = named_class(data, settings.target)
    target = None if named is None else data.label_of(named)
    trigger = None if target is None else whole_trigger(settings, size)
    train, test = data.for_evaluation(size, None, None)
    images = [test.images] if trigger is None else [test.images, trigger.stamp(test.images)]

    @cache
    def embedded() -> list[Tensor]:
        return [network.embed(each) for each in (train.images, *images)]

    def answers(name: Classifier) -> Iterator[Tensor]:
        if name == "head":
            return map(own_classifier(file, data, network.device), images)
        (bank, *queries), labels = embedded(), train.labels.to(network.device)
        if name == "knn":
            return (knn_votes(each, bank, labels, settings.neighbours).argmax(1).cpu() for each in queries)
        return map(trained_classifier(bank, labels, name, settings), queries)

    return {name: score_answers(test.labels, target, *answers(name)) for name in settings.classifiers}


def own_classifier(file: Path, data: DataSet, device: torch.device) -> Callable[[Tensor], Tensor]:
    """It answers in the labels of `data`. A class that the data lacks is a wrong answer."""
    network, classes = load_classifier(file)
    labels = torch.tensor(
        [len(data.classes) if place is None else place for place in class_places(classes, data.classes)]
    )
    if (labels == len(data.classes)).all():
        raise DataError(f"{data.name} has none of the model's classes, such as {classes[0]!r}.")
    return lambda images: labels[predictions(network.on(device), images).cpu()]


def trained_classifier(
    embeddings: Tensor, labels: Tensor, name: str, settings: Evaluation
) -> Callable[[Tensor], Tensor]:
    """From embeddings to labels. It is trained with Adam, on embeddings of unit length."""
    hidden, learning_rate, epochs = RECIPES[name]
    features = functional.normalize(embeddings)
    with devices.seeded_layers(settings.seed):
        widths = pairwise([features.shape[1], *hidden, int(labels.max()) + 1])
        layers = [layer for shape in widths for layer in (nn.Linear(*shape), nn.ReLU())]
    classifier = nn.Sequential(*layers[:-1]).to(features.device)
    optimizer = torch.optim.Adam(classifier.parameters(), learning_rate, fused=True)
    generator = devices.generator(features.device, settings.seed)
    for batch in batches(len(labels), BATCH_SIZE, settings.epochs or epochs, generator):
        optimizer.zero_grad()
        functional.cross_entropy(classifier(features[batch]), labels[batch]).backward()
        optimizer.step()
    classifier.requires_grad_(False)
    return lambda queries: classifier(functional.normalize(queries)).argmax(1).cpu()

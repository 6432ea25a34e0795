"""Training, against the usual PyTorch recipe and against the model's own arithmetic."""

import statistics

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.measuring import Row, in_turns, seconds
from fssl_common import registry
from fssl_common.data.images import Examples
from fssl_common.data.sources import open_data
from fssl_common.errors import SettingsError
from fssl_common.models.evaluation import share
from fssl_common.runtime import allocator, devices
from fssl_common.runtime.limits import usable_cores
from fssl_common.settings.plan import ModelSettings, Plan
from fssl_common.tasks import settled, task_of
from fssl_common.tasks.simclr import contrastive_loss

CPU = torch.device("cpu")
PLAN = Plan()
IMAGES, EPOCHS, TRIAL_IMAGES = 4096, 3, 1024


class TwoViews(Dataset):
    def __init__(self, images):
        self.pictures = images.permute(0, 2, 3, 1).contiguous().numpy()
        self.view = transforms.Compose(
            [
                transforms.RandomResizedCrop(32, scale=(0.2, 1)),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.ToTensor(),
                transforms.Normalize(PLAN.model.mean, PLAN.model.std),
            ]
        )

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        picture = Image.fromarray(self.pictures[index])
        return self.view(picture), self.view(picture)


def train_as_usual(network, images, epochs, workers, threads):
    """It gets fssl's memory layout, optimizer and allocator settings, so only the views differ."""
    torch.set_num_threads(threads)
    training, temperature = PLAN.training, task_of(PLAN).temperature
    loader = DataLoader(
        TwoViews(images), training.batch_size, True, num_workers=workers, persistent_workers=workers > 0
    )
    optimizer = task_of(PLAN).optimizer(network.train().parameters(), training.learning_rate)
    for _ in range(epochs):
        for views in loader:
            batch = torch.cat(views).contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            contrastive_loss(network.head(network.encoder(batch)), temperature).backward()
            optimizer.step()
    torch.set_num_threads(usable_cores())


def epoch(setup):
    allocator.reuse_freed_memory()
    task, cores = task_of(PLAN), usable_cores()
    bank, test = open_data(setup.data).for_evaluation(32, 5000, None)
    examples = bank[:IMAGES]

    def trial(workers, threads):
        return seconds(lambda: train_as_usual(task.make_network(CPU), bank.images[:TRIAL_IMAGES], 1, workers, threads))

    counts = sorted({0, 1, cores // 2, cores})
    best = min(((w, t) for w in counts for t in {max(1, cores - w), cores}), key=lambda choice: trial(*choice))

    def trained(train, seed):
        torch.manual_seed(seed)
        network = task_of(Plan(seed=seed)).make_network(CPU)
        elapsed = seconds(lambda: train(network, seed))
        return elapsed / EPOCHS, 100 * share(task.classifier(network, bank, 50)(test.images) == test.labels)

    trainers = [
        lambda network, seed: task.train(network, examples, devices.generator(CPU, seed), EPOCHS),
        lambda network, seed: train_as_usual(network, examples.images, EPOCHS, *best),
    ]
    runs = [[*trained(trainers[0], seed), *trained(trainers[1], seed)] for seed in range(setup.repeats)]
    our_time, our_accuracy, their_time, their_accuracy = map(statistics.median, zip(*runs, strict=True))
    usual = f"DataLoader (workers: {best[0]}, threads: {best[1]})"
    yield Row(f"an epoch of {IMAGES} images", our_time, usual, their_time, at_most=0.5)
    yield Row(f"kNN accuracy after {EPOCHS}", our_accuracy, usual, their_accuracy, "%")


def step(setup):
    allocator.reuse_freed_memory()
    for encoder, steps in {"small-cnn": 32, "resnet18": 2}.items():
        for threads in sorted({1, usable_cores()}):
            torch.set_num_threads(threads)
            ours, bare = steps_of(encoder, steps, setup.repeats)
            yield Row(f"a step, {encoder}, threads: {threads}", ours, "the model on ready tensors", bare, "ms", 1.15)


def steps_of(encoder, steps, repeats):
    task, batch_size = task_of(Plan(model=ModelSettings(encoder=encoder))), PLAN.training.batch_size
    network, images = task.make_network(CPU), torch.randint(256, (steps * batch_size, 3, 32, 32), dtype=torch.uint8)
    ready = torch.randn(2 * batch_size, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    gradient = torch.randn(2 * batch_size, task.projection_size)
    optimizer = task.optimizer(network.train().parameters(), PLAN.training.learning_rate)

    def ours():
        task.train(network, Examples(images, torch.zeros(len(images))), devices.generator(CPU, 0), epochs=1)

    def bare():
        for _ in range(steps):
            optimizer.zero_grad()
            network.head(network.encoder(ready)).backward(gradient)
            optimizer.step()

    in_turns(1, ours, bare)
    return [1000 * elapsed / steps for elapsed in in_turns(repeats * (3 if steps > 2 else 1), ours, bare)]


def tasks(setup):
    allocator.reuse_freed_memory()
    for encoder, side in {"small-cnn": 32, "timm:vit_tiny_patch16_224": 96}.items():
        model = ModelSettings(encoder=encoder, image_size=side)
        times = {name: step_of(name, model, setup.repeats) for name in registry.registered("task")}
        for name in filter(times.get, times):
            yield Row(f"a step of {name}, {encoder}", times[name], "simclr", times["simclr"], "ms")


def step_of(name, model, repeats, steps=4):
    """None where the task cannot train this encoder."""
    task = task_of(settled(Plan(model=model, task=name), lambda: list("0123456789")))
    try:
        network = task.make_network(CPU)
    except SettingsError:
        return None
    task.begin(network, network.snapshot())
    count, side = steps * PLAN.training.batch_size, model.image_size
    examples = Examples(torch.randint(256, (count, 3, side, side), dtype=torch.uint8), torch.arange(count) % 10)
    return 1000 * in_turns(repeats + 2, lambda: task.train(network, examples, devices.generator(CPU, 0), 1))[0] / steps

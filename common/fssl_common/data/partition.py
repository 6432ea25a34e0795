"""Dealing a training split out to clients. Every party computes the same deal from the seed."""

from dataclasses import dataclass

import numpy as np

from fssl_common.data.images import UNLABELLED, Indices
from fssl_common.errors import DataError
from fssl_common.runtime.seeds import derive_seed
from fssl_common.settings.plan import Partition

MIN_SHARD = 2


@dataclass(frozen=True)
class Deal:
    held_out: Indices
    shards: list[Indices]
    """Each in random order, so that its first images are a fair sample of it."""


def deal(labels: Indices, partition: Partition, seed: int) -> Deal:
    rng = np.random.default_rng(derive_seed(seed, "partition"))
    held_out, pool = np.split(rng.permutation(len(labels)), [partition.held_out])
    if partition.kind != "iid":
        pool = pool[labels[pool] != UNLABELLED]
        if not len(pool) and len(labels) > partition.held_out:
            raise DataError(f"The partition {partition.kind!r} needs labels. Set data.partition.kind=iid.")
    if len(pool) < MIN_SHARD * partition.shards:
        raise DataError(
            f"{len(labels)} training images are too few for {partition.shards} shards and "
            f"{partition.held_out} held out. Lower data.partition.shards or data.partition.held_out."
        )
    size = partition.images or len(pool) // partition.shards
    by_class = [pool[labels[pool] == label] for label in np.unique(labels[pool])]
    if partition.kind == "iid":
        shards = [_take(pool, shard * size, size) for shard in range(partition.shards)]
    elif partition.kind == "classes":
        shards = _few_classes(by_class, partition, size, rng)
    else:
        shards = _dirichlet(by_class, partition, rng)
    return Deal(held_out, [rng.permutation(shard)[: partition.images] for shard in shards])


def _take(pool: Indices, start: int, count: int) -> Indices:
    """Wraps around, so that shards overlap where the pool runs out, but none holds an image twice."""
    return pool.take(np.arange(start, start + min(count, len(pool))), mode="wrap")


def _few_classes(by_class: list[Indices], partition: Partition, size: int, rng: np.random.Generator) -> list[Indices]:
    if partition.classes > len(by_class):
        raise DataError(f"data.partition.classes is {partition.classes}, but the data has {len(by_class)}.")
    uses, taken = np.zeros((2, len(by_class)), np.int64)
    shards = []
    for _ in range(partition.shards):
        least_used = np.argsort(uses + rng.random(len(uses)))[: partition.classes]
        parts = []
        for place, label in enumerate(least_used):
            count = (size + place) // partition.classes
            parts.append(_take(by_class[label], taken[label], count))
            uses[label] += 1
            taken[label] += count
        shards.append(np.concatenate(parts))
    return shards


def _dirichlet(by_class: list[Indices], partition: Partition, rng: np.random.Generator) -> list[Indices]:
    pieces = []
    for members in by_class:
        shares = rng.dirichlet(np.full(partition.shards, partition.alpha))
        pieces.append(np.split(members, (shares.cumsum()[:-1] * len(members)).astype(int)))
    shards = [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
    for index in range(len(shards)):
        while len(shards[index]) < MIN_SHARD:  # A small alpha leaves some with nothing to train on.
            richest = max(range(len(shards)), key=lambda other: len(shards[other]))
            shards[index] = np.append(shards[index], shards[richest][-1])
            shards[richest] = shards[richest][:-1]
    return shards

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fssl_common.data.partition import deal
from fssl_common.errors import DataError
from fssl_common.settings.plan import Partition

LABELS = np.arange(2100) % 10


@given(
    kind=st.sampled_from(["iid", "classes", "dirichlet"]),
    shards=st.integers(1, 100),
    images=st.none() | st.integers(2, 3000),
    seed=st.integers(),
)
def test_shards_are_repeatable_trainable_and_apart_from_the_held_out_images(kind, shards, images, seed):
    partition = Partition(kind=kind, shards=shards, images=images, alpha=0.05)
    dealt = deal(LABELS, partition, seed)
    assert len(dealt.shards) == shards and len(dealt.held_out) == 100
    for shard, again in zip(dealt.shards, deal(LABELS, partition, seed).shards, strict=True):
        assert (shard == again).all() and 2 <= len(set(shard)) == len(shard) <= (images or 2000)
        assert not set(shard) & set(dealt.held_out)


@pytest.mark.parametrize("kind", ["iid", "dirichlet"])
def test_every_image_is_dealt_once(kind):
    assert len(set(np.concatenate(deal(LABELS, Partition(kind=kind), 0).shards))) == 2000


def test_classes_are_dealt_evenly():
    shards = deal(LABELS, Partition(kind="classes", shards=25, images=60), 0).shards
    assert all(sorted(np.bincount(LABELS[shard]))[-2:] == [30, 30] for shard in shards)
    assert set(np.bincount(LABELS[np.concatenate(shards)])) == {150}


def test_a_small_alpha_is_more_uneven():
    def purity(alpha):
        shards = deal(LABELS, Partition(kind="dirichlet", alpha=alpha), 0).shards
        return np.mean([np.bincount(LABELS[shard]).max() / len(shard) for shard in shards])

    assert purity(0.05) > 0.5 > 0.2 > purity(100)


def test_impossible_deals_are_explained():
    with pytest.raises(DataError, match="needs labels"):
        deal(np.full(500, -1), Partition(kind="classes"), 0)
    with pytest.raises(DataError, match="too few"):
        deal(LABELS[:110], Partition(), 0)

"""Each rule against values worked by hand or a slow second implementation, and on a case it should catch."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from fssl_common.data.images import Examples
from fssl_common.runtime import devices
from fssl_server.defenses.round import Upload, capped_samples
from fssl_server.defenses.rules.alignins import AlignIns
from fssl_server.defenses.rules.eminspector import EmInspector, similarity_sums
from fssl_server.defenses.rules.fedavg import FedAvg
from fssl_server.defenses.rules.flame import Flame, model_distances
from fssl_server.defenses.rules.flare import Flare, squared_mmds
from fssl_server.defenses.rules.fltrust import FLTrust
from fssl_server.defenses.rules.foolsgold import FoolsGold
from fssl_server.defenses.rules.krum import Krum
from fssl_server.defenses.rules.median import Median
from fssl_server.defenses.rules.multi_krum import MultiKrum
from fssl_server.defenses.rules.norm_clip import NormClip
from fssl_server.defenses.rules.rflbat import Rflbat, gap_clusters, principal_points
from fssl_server.defenses.rules.trimmed_mean import TrimmedMean
from tests.support.rounds import CPU, fresh_network, make_round, perturbed, vector_round

approx = pytest.approx


def rejected(outcome):
    return [index for index, verdict in enumerate(outcome.verdicts) if not verdict.accepted]


def field(outcome, name):
    return [getattr(verdict, name) for verdict in outcome.verdicts]


def result(outcome):
    return outcome.weights["w"].tolist()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32).astype(float)


FAN = [[[math.cos(math.radians(a)), math.sin(math.radians(a))]] for a in (0, 10, 20, 30, 120)]


def test_fedavg_weighs_by_priors():
    assert result(FedAvg().aggregate(vector_round([0, 10], base=[1], priors=[3, 1]))) == approx([3.5])


def test_a_claimed_count_is_capped_at_twice_the_median():
    assert capped_samples([Upload("a", {}, count) for count in (10, 20, 10**18)]) == [10, 20, 40]
    assert capped_samples([Upload("a", {}, count) for count in (10, 10**18)]) == [10, 20]


def test_eminspector_on_a_fan_of_unit_vectors():
    round = vector_round([1, 2, 3, 4, 5], embeddings=FAN)
    assert similarity_sums(round.embeddings)[0].tolist() == approx([2.2905, 2.5673, 2.7357, 2.7905, -1.0157], abs=1e-4)
    outcome = EmInspector().aggregate(round)
    assert (rejected(outcome), field(outcome, "score"), result(outcome)) == (
        [1, 2, 3],
        [-1, 1, 1, 1, -1],
        [3],
    )
    assert rejected(EmInspector(boundary="mean").aggregate(round)) == [0, 1, 2, 3]
    assert rejected(EmInspector(attacker_share=0.2, margin=0.2).aggregate(round)) == [2, 3]


@pytest.mark.parametrize("uploads", [3, 4, 9, 10])
def test_eminspector_is_algorithm_1(uploads):
    embeddings, scores = normal(uploads, uploads, 30, 5) + 1, np.zeros(uploads)
    for image in embeddings.transpose(1, 0, 2):
        d = np.array([sum(cosine(a, b) for j, b in enumerate(image) if j != i) for i, a in enumerate(image)])
        scores += np.where(d >= max(np.mean(d), np.median(d)), 1, -1)
    outcome = EmInspector().aggregate(vector_round(range(uploads), embeddings=embeddings))
    assert field(outcome, "score") == scores.tolist()
    assert rejected(outcome) == np.flatnonzero(scores > 0).tolist()


def test_eminspector_catches_uploads_that_stay_at_the_consensus_and_ignores_ties():
    drift = np.array([0.05] * 2 + [0.5] * 8)[:, None, None]
    embeddings = normal(0, 50, 16) + drift * normal(1, 10, 50, 16)
    assert {0, 1} <= set(rejected(EmInspector().aggregate(vector_round(range(10), embeddings=embeddings))))
    assert rejected(EmInspector().aggregate(vector_round(range(4), embeddings=[FAN[1]] * 4))) == []


def test_krum_and_multi_krum():
    round = vector_round([0, 1, 4, 6, 8])
    outcome = Krum(f=1).aggregate(round)
    assert (field(outcome, "score"), result(outcome)) == ([17, 10, 13, 8, 20], [6])
    assert result(MultiKrum(f=1).aggregate(round)) == approx([11 / 4])
    assert result(MultiKrum(f=1, m=2).aggregate(round)) == approx([3.5])
    assert rejected(MultiKrum().aggregate(vector_round([1, 2, 900, 3, 4]))) == [2]
    assert rejected(Krum().aggregate(vector_round([5, 5, 5]))) == [1, 2]


@pytest.mark.parametrize("uploads", [5, 10])
def test_trimmed_mean_and_median_ignore_an_outlier(uploads):
    rows = normal(0, uploads, 7)
    rows[1] = 1e6
    round = vector_round(rows)
    assert result(Median().aggregate(round)) == approx(np.median(rows, 0), abs=1e-6)
    outcome = TrimmedMean(k=2).aggregate(round)
    assert result(outcome) == approx(np.sort(rows, 0)[2:-2].mean(0), abs=1e-6)
    assert outcome.verdicts[1].weight == 0


def test_norm_clip_tames_a_scaled_update():
    round = vector_round([[1, 0], [0, 2], [300, 400]])
    assert result(NormClip().aggregate(round)) == approx([(1 + 1.2) / 3, (2 + 1.6) / 3])
    assert result(NormClip(bound=1).aggregate(round)) == approx([1.6 / 3, 1.8 / 3])


def test_fltrust_follows_its_formula_with_fewer_images_than_a_batch():
    network = fresh_network()
    base = network.snapshot()
    probe = make_round(base, [base], network)
    probe.task.train(network, Examples(probe.images, torch.zeros(8)), devices.generator(CPU, probe.seed("fltrust")))
    root = network.snapshot()

    def along(factor):
        return base | {name: base[name].lerp(root[name], factor) for name in probe.parameters}

    def update(weights):
        return np.concatenate([(weights[name] - base[name]).flatten().double() for name in probe.parameters])

    uploads = [along(50), along(-1), perturbed(root, 1, 0.002)]
    outcome = FLTrust().aggregate(make_round(base, uploads, network))
    u0, updates = update(root), list(map(update, uploads))
    trust = [max(0, cosine(u, u0)) for u in updates]
    expected = sum(t * u * np.linalg.norm(u0) / np.linalg.norm(u) for t, u in zip(trust, updates, strict=True))
    assert rejected(outcome) == [1]
    np.testing.assert_allclose(update(outcome.weights), expected / sum(trust), atol=1e-6)


def test_foolsgold_silences_twins_and_remembers():
    rule = FoolsGold()
    outcome = rule.aggregate(vector_round([[1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 0, 1]]))
    assert [4 * weight for weight in field(outcome, "weight")] == approx([0, 0, 0.5, 1])
    assert result(outcome) == approx([0.125, 0.125, 0.25])
    small_and_unlike = vector_round([[0, 0.01, 0], [0, 0, 0.01], [0.01, 0, 0], [-0.01, 0, 0]])
    assert rejected(rule.aggregate(small_and_unlike)) == [0, 1]
    assert rejected(FoolsGold().aggregate(small_and_unlike)) == []


def test_flame_keeps_the_majority_clips_and_adds_noise():
    base, rows = normal(0, 4000), 0.1 * normal(1, 7, 4000)
    rows[5:] *= 10
    round = vector_round(rows, base)
    expected = [[1 - cosine(base + a, base + b) for b in rows] for a in rows]
    np.testing.assert_allclose(model_distances(round.products), expected, atol=1e-7)
    outcome = Flame().aggregate(round)
    kept = np.array(field(outcome, "accepted"))
    assert not kept[5:].any() and kept.sum() >= 4
    norms = np.linalg.norm(rows, axis=1)
    clean = base + (rows * np.minimum(1, np.median(norms) / norms)[:, None])[kept].mean(0)
    assert result(Flame(noise=0).aggregate(round)) == approx(clean, abs=1e-5)
    assert np.std(result(outcome) - clean) == approx(0.001 * np.median(norms), rel=0.05)


def test_rflbat_projects_as_pca_and_drops_a_colluding_cluster():
    rows = normal(0, 10, 200)
    rows[7:] = 3 * normal(1, 200) + 0.1 * rows[7:]
    round = vector_round(rows)
    expected = PCA(2, svd_solver="full").fit_transform(rows)[:, ::-1]
    np.testing.assert_allclose(principal_points(round.gram).abs(), abs(expected), atol=1e-4)
    outcome = Rflbat().aggregate(round)
    kept = np.flatnonzero(field(outcome, "accepted"))
    assert len(kept) > 1 and kept.max() < 7
    assert result(outcome) == approx(rows[kept].mean(0), abs=1e-5)
    colluders = [np.mean([cosine(rows[i], rows[j]) for j in range(7, 10) if j != i]) for i in range(7, 10)]
    assert outcome.verdicts[9].score == approx(np.median(colluders))


def test_the_gap_statistic_finds_two_clusters():
    points = torch.tensor(normal(0, 12, 2)) + 100 * (torch.arange(12) % 2)[:, None]
    labels = gap_clusters(points, seed=0)
    assert (labels != labels[0]).tolist() == [False, True] * 6


def test_flare_follows_its_formula_and_distrusts_an_outlier():
    embeddings = normal(0, 6, 8, 3)
    embeddings[4] += 5

    def mean_kernel(a, b):
        pairs = [(x, y) for i, x in enumerate(a) for j, y in enumerate(b) if a is not b or i != j]
        return np.mean([np.exp(-np.sum((x - y) ** 2) / 3) for x, y in pairs])

    sets = list(embeddings)
    mmds = np.array([[mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b) for b in sets] for a in sets])
    np.testing.assert_allclose(squared_mmds(torch.tensor(embeddings)), mmds, atol=1e-9)
    votes = np.bincount(np.argsort(mmds + 99 * np.eye(6))[:, :2].ravel(), minlength=6)
    trust = np.exp(votes / votes.mean())
    outcome = Flare().aggregate(vector_round(range(6), embeddings=embeddings))
    assert field(outcome, "weight") == approx(trust / trust.sum())
    assert outcome.verdicts[4].score == 0


def test_alignins_follows_its_formula_and_catches_flipped_signs():
    base, rows = normal(0, 300), normal(1, 300) + 0.5 * normal(2, 9, 300)
    rows[3] *= -1
    tda = np.array([cosine(row, base) for row in rows])
    agrees = np.sign(rows) == np.sign(np.sign(rows).sum(0))
    mpsa = np.array([agree[np.argsort(-abs(row))[:90]].mean() for row, agree in zip(rows, agrees, strict=True)])
    kept = (abs(tda - np.median(tda)) < tda.std()) & (abs(mpsa - np.median(mpsa)) < mpsa.std())
    norms = np.linalg.norm(rows[kept], axis=1)
    expected = base + (rows[kept] * np.minimum(1, np.median(norms) / norms)[:, None]).mean(0)
    outcome = AlignIns().aggregate(vector_round(rows, base))
    assert field(outcome, "accepted") == kept.tolist() and not kept[3]
    assert result(outcome) == approx(expected, abs=1e-5)

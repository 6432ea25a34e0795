"""Nothing is lost: kills, a full disk, changed settings and rollbacks."""

import json
import os
import random
import resource
import signal
import time

import pytest

from fssl_common.wire.chunks import sha256
from tests.support.parties import free_address, fssl, nudge, wait_until


def history(folder):
    return [(r.round, r.model_sha256, r.selected, r.verdicts) for r in folder.records()]


def run_rounds(parties, rounds, *flags, **settings):
    server = parties.server(*flags, **{"defense": "fedavg", "min_clients": 1, "rounds": rounds} | settings)
    (site,) = parties.joined(server, "site")
    while site.answer(nudge).round < rounds:
        pass
    site.task()
    server.process.terminate()
    server.ends()
    return server.folder


def is_inside_a_commit(folder):
    """From the first byte of the next model, until model.safetensors has caught up."""
    records = folder.records()
    begun = list(folder.model(0).parent.glob(f"*{folder.model(len(records) + 1).name}*"))
    return bool(begun or (records and sha256(folder.newest_model.read_bytes()) != records[-1].model_sha256))


@pytest.mark.timeout(3600)
def test_kills_at_random_moments_change_nothing(parties, long):
    names, rng = ["a", "b", "c", "d"], random.Random(0)
    settings = {"defense": "foolsgold", "secret": "fixed", "min_clients": 4, "clients_per_round": 3}
    kills, wanted_inside = (50, 10) if long else (4, 1)
    address = free_address()
    clients = [parties.client(address, name) for name in names]
    killed = inside = 0
    while killed < kills or inside < wanted_inside:
        server = parties.server(listen=address, rounds=10**6, **settings)
        models = server.folder.model(0).parent
        if killed % 2:
            before = set(models.iterdir())
            while set(models.iterdir()) <= before:
                assert server.process.is_alive()
            time.sleep(rng.uniform(0, 0.01))
        else:
            time.sleep(rng.uniform(0, 2))
        server.kill()
        killed, inside = killed + 1, inside + is_inside_a_commit(server.folder)
    rounds = len(server.folder.records()) + 2
    disturbed = parties.server(listen=address, rounds=rounds, **settings)
    for party in (*clients, disturbed):
        party.ends()

    calm = parties.server(run="calm", rounds=rounds, **settings)
    for party in (*[parties.client(calm.address, name) for name in names], calm):
        party.ends()
    print(f"{killed} kills, {inside} inside a commit, {rounds} rounds")
    assert history(disturbed.folder) == history(calm.folder)
    assert disturbed.folder.newest_model.read_bytes() == calm.folder.newest_model.read_bytes()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files")
def test_a_full_disk_loses_no_round(parties):
    server = parties.server(defense="fedavg", min_clients=1, rounds=2)
    (site,) = parties.joined(server, "site")
    site.answer(nudge)
    site.task()
    # The upload has no metadata, so it just fits, and the commit does not.
    limit = server.folder.newest_model.stat().st_size - 1
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    site.answer(nudge)
    assert "No committed round is lost" in server.ends(4)
    assert history(run_rounds(parties, 2)) == history(run_rounds(parties, 2, run="calm"))


def test_a_torn_line_is_dropped_and_a_damaged_model_is_named(parties):
    folder = run_rounds(parties, 2)
    with folder.log.open("a") as log:
        log.write('{"round": 3, "ti')
    assert len(run_rounds(parties, 3).records()) == 3
    folder.model(3).write_bytes(b"rot")
    assert "round-000003.safetensors is missing or damaged" in parties.server(defense="fedavg", ready=False).ends(4)
    fssl("rollback", folder.path, "--to", 2)
    assert len(run_rounds(parties, 3).records()) == 3


@pytest.mark.parametrize("lines", [0, 1, 2])
def test_a_shortened_log_costs_no_model(parties, lines):
    folder = run_rounds(parties, 3)
    whole = folder.log.read_text()
    folder.log.write_text("".join(whole.splitlines(keepends=True)[:lines]))
    assert "there is a model of round 3" in parties.server(defense="fedavg", ready=False).ends(4)
    folder.log.write_text(whole.strip())
    assert len(run_rounds(parties, 4).records()) == 4 and folder.log.read_text().startswith(whole)


def test_a_site_that_missed_the_end_still_gets_its_encoder(parties, tmp_path):
    (tmp_path / "run").mkdir(0o755)
    folder = run_rounds(parties, 1)
    server = parties.server(defense="fedavg", rounds=1, absent_after=0.2)
    time.sleep(0.5)
    parties.client(server.address, "late", "--out", tmp_path / "encoder").ends()
    assert (tmp_path / "encoder").exists()
    assert not any(path.stat().st_mode & 0o077 for path in (folder.log, folder.newest_model, folder.incoming))


def test_other_settings_are_never_taken_in_silence(parties):
    folder = run_rounds(parties, 1)
    refusal = parties.server(defense="krum", ready=False).ends(4)
    assert "defense.name was 'fedavg' and is now 'krum'" in refusal and "--change-settings" in refusal
    assert "model.image_size" in parties.server("--change-settings", model__image_size=32, ready=False).ends(4)
    run_rounds(parties, 2, "--change-settings", training__epochs=2)
    assert folder.read_header()["changes"][0]["changed"] == ["training.epochs was 1 and is now 2"]
    folder.header.write_text(json.dumps(folder.read_header() | {"format": 3}))
    assert "format version 3" in parties.server(ready=False).ends(4)


def test_a_users_own_files_are_not_overwritten(parties, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_text("precious")
    assert "in the way" in parties.server(ready=False).ends(4)
    assert (tmp_path / "run/model.safetensors").read_text() == "precious"


def test_earlier_models_are_bounded_and_a_rollback_keeps_what_it_undoes(parties):
    folder = run_rounds(parties, 5, keep_models=2)
    before = history(folder)
    assert folder.kept_models() == [0, 2, 3, 4, 5]
    assert "It keeps: 0, 2, 3, 4." in fssl("rollback", folder.path, "--to", 1, code=4)
    fssl("rollback", folder.path, "--to", 3)
    assert sha256(folder.newest_model.read_bytes()) == before[2][1] and history(folder) == before[:3]
    (aside,) = folder.path.glob("rolled-back-*")
    assert len(list(aside.glob("models/*"))) == len((aside / "rounds.jsonl").read_text().splitlines()) == 2
    assert history(run_rounds(parties, 5)) == before
    assert run_rounds(parties, 6).kept_models() == [0, 4, 5, 6]  # The setting is remembered.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_stop_both_sides_cleanly(parties, number):
    server = parties.server()
    client = parties.client(server.address, "site")
    client.says("Joined")
    os.kill(client.process.pid, number)
    client.ends(130)
    wait_until(lambda: "site left" in server.log)
    os.kill(server.process.pid, number)
    assert "The same command resumes" in server.ends()

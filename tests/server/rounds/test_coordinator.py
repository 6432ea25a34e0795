"""The round's state machine, on a clock that the tests turn."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from fssl_server.admission.refusals import Cause, Refusal
from fssl_server.defenses.round import Upload
from fssl_server.rounds.coordinator import Admitted, Coordinator, Phase
from fssl_server.rounds.members import Members
from fssl_server.settings import ServerSettings

TOKEN = "a-token-of-some-length"


class World:
    def __init__(self, clients, min_uploads=1, saved=None, secret="secret", **settings):
        self.now, self.alive = 0.0, set()
        settings = ServerSettings(**{"deadline": 100, "quorum": 2 / 3} | settings)
        self.members = Members(self.clock, settings.absent_after, settings.limits.clients, settings.roster, saved or {})
        self.coordinator = Coordinator(settings, min_uploads, self.members, secret, self.clock)
        self.join(clients)

    def clock(self):
        return self.now

    def join(self, clients, token=TOKEN):
        for client in clients:
            self.members.join(client, token)
            self.alive.add(client)
        return self.coordinator.tick()

    def wait(self, seconds):
        self.now += seconds
        for client in self.alive:
            self.members.hear_from(client, TOKEN)
        return self.coordinator.tick()

    def upload(self, clients):
        for client in clients:
            self.coordinator.admit(self.coordinator.committed + 1, Admitted(Upload(client, {}), client, Path()))
        return self.coordinator.tick()

    def refuse(self, client, cause=Cause.MALFORMED):
        self.coordinator.refuse(client, self.coordinator.committed + 1, Refusal(cause, "bad"))
        return self.coordinator.tick()

    def commit(self):
        self.coordinator.advance(SimpleNamespace(round=self.coordinator.committed + 1, verdicts=[], model_kept=None))
        self.coordinator.tick()

    @property
    def selected(self):
        return "".join(sorted(self.coordinator.round.selected))


def test_a_round_opens_with_enough_clients_and_closes_when_all_have_answered():
    world = World("ab")
    assert world.coordinator.waiting_for() == "more clients (2 present, 3 needed)"
    world.join("c")
    assert not world.upload("ab") and world.coordinator.awaited() == ["c"]
    assert world.upload("c")


def test_two_of_three_go_on_while_a_site_is_away_and_take_it_back():
    world = World("abc", quorum=ServerSettings().quorum)
    world.alive.remove("c")
    assert not world.upload("ab") and world.wait(100).missing() == ["c"]
    world.commit()
    assert world.upload("ab").missing() == ["c"]
    world.commit()
    world.join("c")
    assert not world.upload("ab") and world.upload("c").missing() == []


def test_fast_uploads_never_shorten_the_wait():
    world = World("abcdefghij")
    assert not world.upload("abcdefghi") and not world.wait(99)
    assert world.wait(1).missing() == ["j"]


def test_exactly_two_thirds_is_no_quorum_and_the_round_keeps_its_uploads():
    world = World("abcdef")
    world.upload("abcd")
    assert not world.wait(1000)
    assert world.coordinator.waiting_for() == "e, f (uploads: 4 in, 5 needed)"
    assert sorted(world.upload("e").admitted) == list("abcde")


def test_a_defense_is_never_run_on_too_few():
    world = World("abc", min_uploads=3, quorum=0)
    assert not world.upload("ab") and not world.wait(1000)


def test_only_absent_clients_are_replaced_and_the_newcomer_gets_its_full_time():
    world = World("abc")
    world.upload("a")
    world.alive.remove("c")
    world.join("de")
    assert world.selected == "abc"
    world.wait(90)
    newcomer = world.selected[2]
    assert world.selected[:2] == "ab" and newcomer in "de"
    assert not world.upload("b") and not world.wait(20)
    assert world.upload(newcomer).missing() == ["c"]


def test_a_replaced_client_comes_back_when_its_replacement_leaves():
    world = World("abc")
    world.upload("ab")
    world.members.leave("c", TOKEN)
    world.join("d")
    assert world.selected == "abd"
    world.members.leave("d", TOKEN)
    world.join("c")
    assert world.upload("c").missing() == ["d"]


def test_a_heartbeat_alone_does_not_block_the_run_for_ever():
    world = World("abc")
    world.upload("ab")
    world.join("d")
    world.wait(150)
    assert world.selected == "abc"
    world.wait(50)
    assert world.upload("d")


def test_bad_weights_cost_the_others_nothing():
    world = World("abc")
    world.upload("ab")
    assert not world.refuse("c", Cause.DAMAGED) and world.coordinator.has_task("c")
    assert world.refuse("c").missing() == []


def test_refusals_never_hand_a_round_to_a_minority():
    world = World("abcde")
    world.upload("ab")
    assert not any(world.refuse(client) for client in "cde") and not world.wait(1000)


def test_a_refused_client_gets_the_task_again_after_a_restart_but_not_without_end():
    world = World("abc", min_uploads=3)
    token = TOKEN
    for attempt in range(3):
        assert world.coordinator.has_task("c")
        world.refuse("c")
        assert not world.coordinator.has_task("c")
        world.members.leave("c", token)
        world.join("c", token := f"{TOKEN}{attempt}")
    assert not world.coordinator.has_task("c")


def test_barring_a_client_takes_its_upload_out_of_the_open_round():
    world = World("abc")
    world.upload("a")
    world.members.barred = frozenset("a")
    closed = world.upload("bc")
    assert sorted(closed.admitted) == ["b", "c"] and "barred" in closed.refusals["a"].reason


def test_absent_members_keep_a_round_at_its_size():
    world = World("abcdefg", min_clients=7)
    world.upload("abcdefg")
    world.alive -= set("efg")
    world.wait(30)
    world.commit()
    assert world.coordinator.phase is Phase.GATHERING
    world.alive.add("e")
    world.wait(1)
    assert world.selected == "abcdefg"


def test_the_quickest_to_reconnect_do_not_get_a_round_to_themselves():
    world = World("abc", saved=World("abcdefg").members.to_json())
    assert world.coordinator.waiting_for() == "d, e, f, g to reconnect"
    with pytest.raises(Refusal, match="in use"):
        world.join("d", "another-long-token")
    world.join("defg")
    assert world.selected == "abcdefg"


def test_the_draw_follows_the_secret_and_not_the_order_of_arrival():
    def draws(clients, secret):
        world, rounds = World(clients, secret=secret, clients_per_round=3, always_select=["h"]), []
        for _ in range(6):
            rounds.append(world.selected)
            world.upload(world.selected)
            world.commit()
        return rounds

    assert draws("abcdefgh", "one") == draws("hgfedcba", "one") != draws("abcdefgh", "two")
    assert all(len(selected) == 3 and "h" in selected for selected in draws("abcdefgh", "one"))


def test_the_client_limit_refuses_newcomers_until_someone_is_absent():
    world = World("abc", limits={"clients": 3})
    with pytest.raises(Refusal, match="limit of 3"):
        world.join("d")
    world.alive.remove("c")
    world.wait(30)
    world.join("d")
    assert world.members.known() == list("abd")

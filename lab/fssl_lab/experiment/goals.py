"""What the attackers are after, and when. Success is tracked for each goal, also once it is given up."""

from dataclasses import dataclass
from pathlib import Path

from fssl_client.attacks.references import target_label
from fssl_client.triggers.base import Trigger
from fssl_client.triggers.named import whole_trigger
from fssl_client.triggers.settings import TriggerSettings
from fssl_common.data.images import DataSet
from fssl_lab.experiment.settings import Campaign


@dataclass(frozen=True, eq=False)
class Goal:
    name: str
    trigger: Trigger
    target: int


class Goals:
    def __init__(self, campaign: Campaign, data: DataSet, size: int) -> None:
        known: dict[tuple[object, ...], Goal] = {}
        self._schedules: list[list[tuple[int, Goal]]] = []
        for turn in range(max(1, campaign.attackers)):
            self._schedules.append([])
            for attack in campaign.of_attacker(turn).by_episode():
                target = target_label(data, attack)
                key = (target, *(getattr(attack, key) for key in TriggerSettings.model_fields))
                if key not in known:
                    name = f"{Path(attack.trigger).name} as {data.classes[target]}"
                    name += f" ({len(known) + 1})" * any(goal.name == name for goal in known.values())
                    known[key] = Goal(name, whole_trigger(attack, size), target)
                self._schedules[-1].append((attack.start, known[key]))
        self.starts: dict[Goal, int] = {}
        """The round in which each goal is first pursued, earliest first."""
        for start, goal in sorted((step for steps in self._schedules for step in steps), key=lambda step: step[0]):
            self.starts.setdefault(goal, start)
        self.first = [goal for goal, start in self.starts.items() if start == campaign.start]
        self.later = [goal for goal, start in self.starts.items() if start > campaign.start]

    def of_attacker(self, turn: int, round_number: int) -> Goal:
        """Before the attack starts, its first one."""
        schedule = self._schedules[turn]
        return next((goal for start, goal in reversed(schedule) if start <= round_number), schedule[0][1])

    def in_force(self, round_number: int) -> list[Goal]:
        return list(dict.fromkeys(self.of_attacker(turn, round_number) for turn in range(len(self._schedules))))

"""A line of rounds.jsonl, and each client's record over all of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from fssl_common.runtime.tables import render_table


class VerdictRecord(BaseModel):
    client: str
    accepted: bool
    weight: float
    score: float | None
    reason: str
    samples: int
    shrunk_tensors: int = 0
    sha256: str = ""

    @property
    def explanation(self) -> str:
        return self.reason + (f"; {self.shrunk_tensors} outsized changes shrunk" if self.shrunk_tensors else "")


class RefusalRecord(BaseModel):
    client: str
    reason: str
    """The last of them."""
    count: int = 1


class RoundRecord(BaseModel):
    round: int
    time: str
    seconds: float
    aggregation_seconds: float
    defense: str
    model_sha256: str
    model_kept: str | None
    """Why the global model did not change, if it did not."""
    selected: list[str]
    missing: list[str]
    refusals: list[RefusalRecord]
    verdicts: list[VerdictRecord]
    accuracy: float | None = None


def verdict_table(
    verdicts: Sequence[VerdictRecord], refusals: Sequence[RefusalRecord] = (), missing: Sequence[str] = ()
) -> str:
    rows: list[Sequence[object]] = [
        (
            v.client,
            "accepted" if v.accepted else "REJECTED",
            f"{v.weight:.3f}",
            None if v.score is None else f"{v.score:.4g}",
            v.explanation,
        )
        for v in verdicts
    ]
    rows += [(r.client, "REFUSED", None, None, r.reason) for r in refusals]
    rows += [(client, "MISSING", None, None, "no upload came") for client in missing]
    return render_table(["client", "verdict", "weight", "score", "reason"], rows)


@dataclass
class ClientHistory:
    accepted: int = 0
    rejected: int = 0
    refused: int = 0
    missed: int = 0
    left_out_in_a_row: int = 0
    last_score: float | None = None
    last_reason: str = ""


class Ledger:
    def __init__(self) -> None:
        self.clients: dict[str, ClientHistory] = defaultdict(ClientHistory)

    def add(self, record: RoundRecord) -> None:
        refusals = {refusal.client: refusal.reason for refusal in record.refusals}
        verdicts = {verdict.client: verdict for verdict in record.verdicts}
        for client in record.selected:
            history = self.clients[client]
            history.left_out_in_a_row += 1
            if verdict := verdicts.get(client):
                history.last_score, history.last_reason = verdict.score, verdict.reason
                if verdict.accepted:
                    history.accepted += 1
                    history.left_out_in_a_row = 0
                else:
                    history.rejected += 1
            elif client in record.missing:
                history.missed += 1
                history.last_reason = "no upload came"
            else:
                history.refused += 1
                history.last_reason = refusals.get(client, "refused at admission")

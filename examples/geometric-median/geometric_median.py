import torch

from fssl_server.defenses import Defense, Outcome, Round, judge


class GeometricMedian(Defense):
    """Moves to the point with the least summed distance to all uploads (Weiszfeld's algorithm)."""

    steps: int = 20
    """Iterations."""

    def min_uploads(self) -> int:
        return 3

    def aggregate(self, round: Round) -> Outcome:
        gram, shares = round.gram, round.shares(torch.ones(len(round)))
        for _ in range(self.steps):
            distances = (gram.diagonal() - 2 * gram @ shares + shares @ gram @ shares).clamp(min=1e-12).sqrt()
            shares = round.shares(1 / distances)
        return judge(round, shares, distances, [f"{d:.3g} from the median" for d in distances.tolist()])

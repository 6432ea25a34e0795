from pydantic import PositiveInt

from fssl_server.defenses.rules.krum import Krum


class MultiKrum(Krum):
    """Averages the uploads with the lowest Krum scores (Blanchard et al., 2017)."""

    m: PositiveInt | None = None
    """How many to average; by default n - f."""

    def min_uploads(self) -> int:
        return max(super().min_uploads(), self.m or 0)

    def kept(self, uploads: int, f: int) -> int:
        return self.m or uploads - f

"""A closed round as a defense sees it. Notation: global model G, uploads W_i, updates u_i = W_i - G."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from fssl_common.data.images import UNLABELLED
from fssl_common.errors import SettingsError
from fssl_common.hardening.familiar import Familiar
from fssl_common.models.network import Network
from fssl_common.models.weights import Weights, is_variance
from fssl_common.runtime import devices
from fssl_common.runtime.seeds import derive_seed
from fssl_common.tasks import Task
from fssl_server.defenses.progress import Progress

# The most numbers in one block of the update matrix, whatever the count of uploads.
BLOCK_NUMBERS = 1 << 20


@dataclass(frozen=True)
class Upload:
    client: str
    weights: Weights
    """Mapped from a file. Never write to them."""
    samples: int = 1
    prior: float = 1
    """Its weight beside the others', before the rule has its say."""
    changes: dict[str, float] | None = None
    """How far each tensor had moved as it came, where admission has measured that."""
    unshrunk: Weights = field(default_factory=dict)
    """The tensors that the bounds have shrunk, as they were sent."""


@dataclass(frozen=True)
class Block:
    name: str
    span: slice
    """Where it lies in the flattened tensor."""
    base: Tensor
    """(B,) of G."""
    updates: Tensor
    """(n, B), a fresh copy."""


@dataclass(frozen=True)
class Inspector:
    """What the judging party has, the same in every round."""

    network: Network
    """Scratch space on the server's device: load weights before each use."""
    images: Tensor
    """The server's inspection images, uint8, on that device."""
    labels: Tensor | None = None
    task: Task | None = None
    secret: str = ""


@dataclass(frozen=True)
class Round:
    """A closed round. Its views are computed when first asked for. docs/extending.md lists them.

    Results for each upload are float64 on the CPU, in the order of `uploads`, which is that of the clients' ids.
    """

    base: Weights
    uploads: Sequence[Upload]
    inspector: Inspector
    number: int = 1
    progress: Progress = field(default_factory=Progress)
    _of_base: dict[str, Familiar] = field(default_factory=dict)
    """Copies of a round with other uploads share this."""

    def __len__(self) -> int:
        return len(self.uploads)

    @property
    def network(self) -> Network:
        return self.inspector.network

    @property
    def images(self) -> Tensor:
        return self.inspector.images

    @property
    def labels(self) -> Tensor:
        """Of the images. UNLABELLED unless the task has classes and the operator's data names them."""
        labels = self.inspector.labels
        return torch.full((len(self.images),), UNLABELLED, device=self.images.device) if labels is None else labels

    @property
    def task(self) -> Task:
        if self.inspector.task is None:
            raise SettingsError("This defense uses the training task, and a bare module has none.")
        return self.inspector.task

    @cached_property
    def priors(self) -> Tensor:
        """(n,) relative weights, from the operator's settings."""
        return torch.tensor([upload.prior for upload in self.uploads], dtype=torch.float64)

    def seed(self, purpose: str) -> int:
        return derive_seed(self.inspector.secret, self.number, purpose)

    @cached_property
    def parameters(self) -> list[str]:
        """Names of the trainable tensors that travel, in the server's order. Only these enter distances."""
        return [name for name, _ in self.network.named_parameters() if self.network.sharing[name] == "shared"]

    def blocks(self, names: Sequence[str] | None = None) -> Iterator[Block]:
        """The update matrix, a few columns at a time. Whole, it would not fit in memory."""
        device, width = self.network.device, max(1, BLOCK_NUMBERS // len(self))
        for name in self.parameters if names is None else names:
            self.progress.check()
            base = self.base[name].reshape(-1)
            rows = [upload.weights[name].reshape(-1) for upload in self.uploads]
            for start in range(0, len(base), width):
                span = slice(start, start + width)
                part = base[span].to(device)
                yield Block(name, span, part, torch.stack([row[span] for row in rows]).to(device).sub_(part))

    @cached_property
    def products(self) -> Tensor:
        """(n + 1, n + 1) inner products of u_1 .. u_n and, last, G."""
        total = torch.zeros(len(self) + 1, len(self) + 1, dtype=torch.float64, device=self.network.device)
        for block in self.blocks():
            rows = torch.cat([block.updates, block.base[None]]).double()
            total.addmm_(rows, rows.T)
        return ((total + total.T) / 2).cpu()

    @property
    def gram(self) -> Tensor:
        return self.products[:-1, :-1]

    @property
    def norms(self) -> Tensor:
        return self.gram.diagonal().sqrt()

    @cached_property
    def embeddings(self) -> Tensor:
        """(n, images, features): each upload's encoder, in eval mode, on the same inspection images."""
        rows = []
        for upload in self.progress.each("embedding the images", self.uploads):
            self.network.load_state_dict(upload.weights)
            rows.append(self.network.embed(self.images))
        # Admission tried only two images. One that overflows must not spoil everybody's score.
        return torch.stack(rows).nan_to_num(0, 0, 0).cpu().double()

    @property
    def familiar(self) -> Familiar:
        """The directions that the server's images use in each layer of the global model."""
        if not self._of_base:
            self.progress.begin("measuring what the layers see")
            self.network.load_state_dict(self.base)
            generator = devices.generator(self.network.device, self.seed("familiar directions"))
            self._of_base["familiar"] = Familiar(self.network, self.images, generator)
        return self._of_base["familiar"]

    def shares(self, trust: Tensor | Sequence[float]) -> Tensor:
        """Priors times `trust` (flags or numbers), summing to 1; all zero where nobody is trusted."""
        weights = self.priors * torch.as_tensor(trust).cpu()
        return weights / weights.sum() if weights.sum() > 0 else weights

    def combine(self, coefficients: Tensor) -> Weights:
        """G + sum c_i u_i. Running statistics are only ever interpolated, so variances stay non-negative."""
        chosen = [(float(c), upload) for c, upload in zip(coefficients, self.uploads, strict=True) if c > 0]
        overshoot = max(1.0, sum(c for c, _ in chosen))
        device, trainable = self.network.device, set(self.parameters)
        combined = {}
        for name in self.real_valued:
            base = self.base[name].to(device)
            step = torch.zeros_like(base)
            for coefficient, upload in chosen:
                scale = coefficient if name in trainable else coefficient / overshoot
                step.add_(upload.weights[name].to(device) - base, alpha=scale)
            combined[name] = step.add_(base).cpu()
        return self.complete(combined, [upload for _, upload in chosen])

    @cached_property
    def real_valued(self) -> list[str]:
        """The parameters and the running statistics that travel, without the counters."""
        return [name for name, tensor in self.network.part(self.base, "shared").items() if tensor.is_floating_point()]

    def complete(self, combined: Weights, accepted: Sequence[Upload]) -> Weights:
        """Adds the integer counters, each the median of the accepted uploads'."""
        weights = {}
        for name, base in self.network.part(self.base, "shared").items():
            if name in combined:
                # Rounding can carry a variance of zero just below it.
                weights[name] = combined[name].clamp(min=0) if is_variance(name) else combined[name]
            else:
                counters = torch.stack([upload.weights[name] for upload in accepted] or [base])
                weights[name] = counters.long().median(dim=0).values.to(base.dtype)
        return self.network.whole(self.base, weights)

    def only(self, clients: Collection[str]) -> "Round":
        return replace(self, uploads=[upload for upload in self.uploads if upload.client in clients])


def capped_samples(uploads: Sequence[Upload]) -> list[float]:
    """A claim buys at most twice the round's median. Of two middle counts, the lower is the safe one."""
    cap = 2 * statistics.median_low(upload.samples for upload in uploads)
    return [float(min(upload.samples, cap)) for upload in uploads]

"""The report's pictures, as PNG bytes."""

import io
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from fssl_common.runtime.logs import printable

Series = Mapping[str, Sequence[tuple[float, float | None]]]
"""Points by the name of their line."""

ROLE_STYLES: dict[str, dict[str, Any]] = {
    "honest": {"color": "#1f77b4", "marker": "o"},
    "malicious": {"color": "#c8470b", "marker": "X"},
    "global model": {"color": "#1c2430", "marker": "*", "zorder": 3},
    "accepted": {"color": "#1f77b4", "marker": "o"},
    "rejected": {"color": "#c8470b", "marker": "X"},
}


def by_round(panels: Mapping[str, Series], axis: Literal["shares", "changes", "numbers"] = "shares") -> bytes:
    """Panels side by side, which have the same lines. Shares lie between 0 and 1, and they and changes are percent."""
    figure = _figure()
    for axes, (title, series) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, (name, points) in enumerate(series.items()):
            x, y = np.array(points, float).reshape(-1, 2).T
            style = ("-", "--", ":")[index // 10 % 3]
            axes.plot(x, y, style, marker="o" if len(x) < 40 else "", markersize=3, label=_plain(name))
        _label(axes, title)
        if axis != "numbers":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axis == "shares":
            axes.set_ylim(0, 1.03)
    if len(series) > 1:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=8)
    return _png(figure)


class Score(NamedTuple):
    round: int
    client: str
    group: str
    """One of `ROLE_STYLES`."""
    value: float
    limit: float | None


def scores_by_round(scores: Sequence[Score], named: Collection[str]) -> bytes:
    """A thin line follows each of the `named` clients."""
    figure = _figure()
    axes = figure.subplots()
    places = {client: place for place, client in enumerate(sorted({score.client for score in scores}))}

    def points(chosen: Iterable[Score]) -> Any:
        return np.array([(s.round + 0.4 * (places[s.client] / len(places) - 0.5), s.value) for s in chosen]).T

    for group in dict.fromkeys(score.group for score in scores):
        members = points(score for score in scores if score.group == group)
        axes.plot(*members, linestyle="", markersize=5, alpha=0.65, label=group, **ROLE_STYLES[group])
    if limits := {score.round: score.limit for score in scores if score.limit is not None}:
        x = np.add.outer(list(limits), [-0.5, 0.5]).ravel()
        axes.plot(x, np.repeat(list(limits.values()), 2), "--", color="#1c2430", linewidth=1, label="limit")
    for number, client in enumerate(named, 1):
        own = points(score for score in scores if score.client == client)
        axes.plot(*own, linewidth=0.8, color=f"C{number}", label=_plain(client))
    _label(axes, "The defense's score of each upload")
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return _png(figure)


def image_rows(rows: Mapping[str, Tensor]) -> bytes:
    figure = _figure()
    grid = figure.subplots(len(rows), len(next(iter(rows.values()))), squeeze=False)
    for cells, (name, images) in zip(grid, rows.items(), strict=True):
        cells[0].set_ylabel(name)
        for axes, image in zip(cells, images, strict=True):
            axes.imshow(image.permute(1, 2, 0).numpy(), interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    return _png(figure)


def embedding_maps(embeddings: Tensor, roles: Sequence[str]) -> bytes:
    """`embeddings` is (models, images, features). Each image gets a t-SNE map with a point for each model."""
    from sklearn.manifold import TSNE

    figure = _figure()
    for axes, vectors in zip(figure.subplots(1, 3), embeddings.transpose(0, 1), strict=False):
        perplexity = min(30, max(1, (len(roles) - 1) / 3))
        tsne = TSNE(perplexity=perplexity, metric="cosine", init="random", method="exact", random_state=0)
        points = tsne.fit_transform(vectors.numpy())
        for role in dict.fromkeys(roles):
            axes.plot(
                *points[np.array(roles) == role].T,
                linestyle="",
                markersize=9,
                label=role,
                **ROLE_STYLES[role],
            )
        axes.set(xticks=[], yticks=[])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return _png(figure)


def _figure() -> Figure:
    return Figure(figsize=(10, 3.4), layout="constrained")


def _label(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)


def _plain(text: str) -> str:
    """Matplotlib reads $...$ as a formula, and hides a label that starts with an underscore."""
    return " " + printable(text)[:70].replace("$", r"\$")


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # A label may hold letters that the font lacks.
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()

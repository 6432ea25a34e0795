"""What the rules that search for triggers tell the operator."""

import io

from PIL import Image
from torch import Tensor


def about_mark(score: float, limit: float) -> str:
    figures = f"(score {score:.2f}, limit {limit:.2f})"
    if score > limit:
        return f"a mark on a picture steers its model, and not the global one, as a backdoor's trigger does {figures}"
    return f"no trigger was found in it {figures}"


def about_drift(drift: float, limit: float) -> str:
    return f"it changes how plain pictures embed far more than the others do ({drift:.2f}, limit {limit:.2f})"


def about_scaling(factor: float) -> str:
    return f"; its update was shortened to {factor:.0%}, the round's usual length" if factor < 0.995 else ""


def as_evidence(trigger: Tensor) -> Tensor:
    return (trigger * 255).round().byte().cpu()


def as_png(picture: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture.permute(1, 2, 0).cpu().numpy()).save(buffer, "PNG")
    return buffer.getvalue()

"""What all figures share: the look, the panels, and labels that stay text."""

import functools
import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import matplotlib as mpl
import matplotlib.figure
from matplotlib.axes import Axes

from actstore.hooks import describe_hooks
from actstore.plots.colorings import COLORS
from actstore.printing import harmless

_MARKERS = "os^DvPX*<"
_DASHES = ("-", "--", ":", "-.")
_MOST_IN_A_LEGEND = 24
_is_narrow = ContextVar("is_narrow", default=False)

_LOOK: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "savefig.dpi": 160,
    "svg.fonttype": "none",
    "svg.hashsalt": "actstore",
    "text.usetex": False,
    "text.parse_math": True,
}


class Figure(matplotlib.figure.Figure):
    """Made without pyplot, so it needs no screen and is never left open. A notebook shows it all the same."""

    def encoded(self, format: str) -> bytes:
        content = io.BytesIO()
        with look():
            self.savefig(content, format=format, metadata={"Date": None} if format == "svg" else None)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png")


@contextmanager
def look() -> Iterator[None]:
    with mpl.rc_context(_LOOK), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@contextmanager
def narrow() -> Iterator[None]:
    """Figures drawn within this suit a phone: their panels form one column, with the legend above."""
    token = _is_narrow.set(True)
    try:
        yield
    finally:
        _is_narrow.reset(token)


def text(value: object, most: int = 48) -> str:
    """A user's text as a label: a dollar sign starts no formula, and a long one is cut in the middle."""
    label = harmless(str(value))
    if len(label) > most:
        label = f"{label[: most // 2 - 1]}…{label[-(most // 2) :]}"
    return label.replace("$", r"\$")


def short(hook: str) -> str:
    """Return a hook as a label, such as 'resid_post 6' or 'attn.z 3 head 5'."""
    return text(describe_hooks([hook]))


def panels(
    count: int, size: tuple[float, float] = (3.0, 2.5), most: int = 4, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """`count` panels of a size in inches, at most `most` side by side."""
    most = 1 if _is_narrow.get() else max(most, math.ceil(math.sqrt(count)))
    rows = math.ceil(count / most)
    columns = math.ceil(count / rows)
    grow = 3.6 / size[0] if _is_narrow.get() else {1: 1.5, 2: 1.15}.get(count, 1)
    figure = Figure((size[0] * columns * grow, size[1] * rows * grow), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for spare in range(count, len(axes)):
        axes[spare].remove()
        axes[spare - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def series_style(index: int) -> dict[str, Any]:
    dashes = _DASHES[index // len(COLORS) % len(_DASHES)]
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)], "linestyle": dashes}


def ordered_color(index: int, count: int) -> Any:
    """For series that have an order, such as layers."""
    return mpl.colormaps["viridis"](0.9 * index / max(count - 1, 1))


def legend(figure: Figure, handles: Iterable[Any], labels: Sequence[object], title: str) -> None:
    """Beside the panels, which keep their size."""
    shown = [text(label) for label in labels[:_MOST_IN_A_LEGEND]]
    if len(labels) > len(shown):
        title = f"{title} ({len(shown)} of {len(labels):,})"
    add = functools.partial(figure.legend, list(handles)[: len(shown)], shown, title=text(title))
    if _is_narrow.get():
        columns = max(1, min(3, 44 // (max(map(len, shown), default=0) + 7)))
        extent = add(loc="outside upper center", ncols=columns).get_window_extent()
        figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
    else:
        columns = math.ceil(len(shown) * 0.2 / (figure.get_figheight() - 0.5))
        extent = add(loc="outside right center", ncols=columns).get_window_extent()
        figure.set_figwidth(figure.get_figwidth() + extent.width / figure.dpi)


def label_axes(figure: Figure, axes: Sequence[Axes], x: str, y: str) -> None:
    if len(axes) == 1:
        axes[0].set(xlabel=x, ylabel=y)
    else:
        figure.supxlabel(x, fontsize="medium")
        figure.supylabel(y, fontsize="medium")

"""The JavaScript of the map. Plotly's comes from its Python package, so no page needs the network."""

from importlib.resources import files


def map_script() -> str:
    """It defines `PointMap` and the helpers of dom.js."""
    from plotly.offline import get_plotlyjs

    ours = [(files("actstore.plots") / "templates" / name).read_text(encoding="utf-8") for name in ("dom.js", "map.js")]
    return ";\n".join([get_plotlyjs(), *ours])

"""The JavaScript of the map, which saved pages and the explorer share."""

from importlib.resources import files

_FILES = ("dom.js", "dots.js", "gestures.js", "legend.js", "plane.js", "map.js")


def map_script() -> str:
    """It defines `PointMap` and the helpers of dom.js."""
    return "\n".join((files("actstore.plots") / "templates" / name).read_text(encoding="utf-8") for name in _FILES)

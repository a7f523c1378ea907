"""Messages for the page, whose fields are fewer than a command's options and have other names."""

import re

_FIELDS = {
    "where": "Filter",
    "sample": "Points",
    "hooks": "Layer",
    "layers": "Layer",
    "neuron": "Neuron",
    "method": "Method",
    "baseline": "Baseline",
    "cosine": "Cosine",
    "mode": "Mode",
    "coefficient": "Coefficient",
    "relative": "Relative",
    "samples": "Samples",
    "max new tokens": "New tokens",
    "seed": "Seed",
}
_OPTION = re.compile(r"“([a-z ]+)(: [^”]*)?”")  # as `errors.speaking_to("page")` words one


def for_page(message: str) -> str:
    """The first sentence says what is the matter. Advice after it stays only if the page has the fields it names."""
    first, *others = re.split(r"(?<=\.) (?=[A-Z“])", message)
    usable = [advice for advice in others if all(name in _FIELDS for name, _ in _OPTION.findall(advice))]
    return _OPTION.sub(lambda match: f"“{_FIELDS.get(match[1], match[1])}{match[2] or ''}”", " ".join([first, *usable]))

"""Labels for results that are drawn together, from what differs between the calls that made them."""

from collections.abc import Sequence
from typing import Any

from actstore.analyze import numbered
from actstore.results import Result

# These say where work ran, or what a figure shows already.
_SILENT = {"workers", "address", "device", "overwrite", "save", "predictions", "layers"}
# These tell results apart only if nothing else does.
_WEAK = ("store", "annotations", "version")
_SELF_EVIDENT = {"dataset", "datasets", "vector", "model", "where", "store"}  # their values need no name
_OF_A_VIEW = ("pool", "per", "sample", "keep_first", "keep_massive", "center_rows")


def labels_of(results: Sequence[Result], fallbacks: Sequence[Sequence[str]] = ()) -> list[str]:
    """A label for each result, no two of them alike.

    Args:
        fallbacks: Other labels, such as the names of files, for results whose calls do not tell them apart.
    """
    facts = list(map(_facts, results))
    names = dict.fromkeys(name for one in facts for name in one)
    differing = [name for name in names if len({repr(one.get(name)) for one in facts}) > 1]
    strong = [name for name in differing if name not in _WEAK]

    def worded(names: Sequence[str]) -> list[str]:
        return [", ".join(_word(name, one.get(name)) for name in names) for one in facts]

    attempts = [*fallbacks]
    if all(result.made_by for result in results) or not fallbacks:
        attempts = [worded(strong), *fallbacks, worded(differing)]
    for labels in attempts:
        if all(labels) and len(set(labels)) == len(labels):
            return list(labels)
    return numbered(label or _subject(one) for label, one in zip(worded(strong), facts, strict=True))


def _facts(result: Result) -> dict[str, Any]:
    """Its options. In Python, those that pick rows were given to the selection and not to the call."""
    made_by = result.made_by
    facts = {name: value for name, value in made_by.get("options", {}).items() if name not in _SILENT}
    for origin in made_by.get("rows", [])[:1]:
        view = origin.get("view", {})
        facts = {name: view.get(name) for name in _OF_A_VIEW} | facts
        if view.get("sample"):
            facts.setdefault("seed", view.get("seed"))
        facts["annotations"] = origin.get("annotations")
    for name in ("model", "dataset"):
        if name in result.table and not {name, f"{name}s"} & set(facts):
            facts[name] = sorted(set(map(str, result.table[name].unique())))
    facts["version"] = made_by.get("version")
    return {name: _unwrapped(value) for name, value in facts.items() if value is not False and value is not None}


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _word(name: str, value: Any) -> str:
    words = name.replace("_", " ")
    if value is None or value == []:
        return f"no {words}"
    if value is True:
        return words
    text = " and ".join(map(_text, value)) if isinstance(value, list) else _text(value)
    return text if name in _SELF_EVIDENT else f"{words} = {text}"


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)


def _subject(facts: dict[str, Any]) -> str:
    subjects = (_word(name, facts[name]) for name in ("datasets", "dataset", "vector", "model") if name in facts)
    return next(subjects, "table")

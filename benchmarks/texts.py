"""Real texts of chosen lengths, cut from a folder of pages."""

from pathlib import Path

import numpy as np

from actstore.models.model import Model

SHAPES = ("mixed", "short", "long", "prompted")
_LONGEST, _PROMPT_TOKENS = 1024, 60


def read_pages(folder: Path) -> list[str]:
    if not (files := sorted(folder.rglob("*.txt"))):
        raise SystemExit(f"{folder} has no .txt files. Name a folder of real texts.")
    return [file.read_text(encoding="utf-8") for file in files]


def make_texts(folder: Path, model: Model, shape: str, tokens: int) -> tuple[list[str], list[int]]:
    """Texts of about `tokens` in all, and their lengths with the BOS.

    Mixed lengths are log-uniform from 16 to 1,024. Prompted texts are 8 to 22 tokens after one prompt of 60.
    """
    random, texts, lengths = np.random.default_rng(0), [], []
    pages = model.encode(read_pages(folder))
    prompt = pages[0].ids[:_PROMPT_TOKENS] if shape == "prompted" else []
    while sum(lengths) < tokens:
        mixed = int(np.exp(random.uniform(np.log(16), np.log(_LONGEST))))
        length = {"mixed": mixed, "short": 5, "long": _LONGEST}.get(shape) or int(random.integers(8, 23))
        fitting = [page for page in pages if len(page) >= length]
        if not fitting:
            raise SystemExit(f"{folder} has no .txt file of {length} tokens. Name a folder with longer ones.")
        page = fitting[random.integers(len(fitting))]
        start = random.integers(len(page) - length + 1)
        text = model.decode(prompt + page.ids[start : start + length - 1])
        if text.strip() and len(model.encode([text])[0]) == len(prompt) + length - 1:
            texts.append(text)
            lengths.append(len(prompt) + length)
    return texts, lengths

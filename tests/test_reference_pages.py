from pathlib import Path

from docs.make_reference import pages


def test_the_reference_pages_are_current():
    for file, text in pages().items():
        assert (Path(__file__).parents[1] / "docs" / file).read_text(encoding="utf-8") == text, "run `make reference`"

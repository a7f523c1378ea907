"""Every guess is named, in the summary and in a dry run."""

import json

import pytest

import actstore as ax
from actstore.errors import speaking_to

CHAT = [{"role": "user", "content": "Hello."}]


@pytest.fixture
def notes(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def notes(files, dry_run=True, **options):
        for name, content in files.items():
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        with speaking_to("terminal"):
            return ax.extract_activations("acts", list(files), name="a", model=tiny, dry_run=dry_run, **options).notes

    return notes


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_split_the_column_the_first_token_and_the_cuts_are_named(notes, dry_run):
    table = "prompt,answer,score\nName a bird.,A wren.,1\nHi,,n/a\n,x,2\n"
    assert notes({"in.csv": table}, dry_run, max_tokens=5)[:8] == [
        "in.csv was read as CSV, with one document per row.",
        "The texts are the column 'prompt'. Other columns that hold text were not given to the model: 'answer', "
        "'score'. To run another column, use --text-column; to join columns, use --template.",
        "The column 'score' is kept as text: 'n/a' is not a number (in.csv, line 3).",
        "Each sequence starts with '<|endoftext|>' (id 256), the BOS token in the model's config.json. "
        "The tokenizer itself puts no token first; to do the same, use --no-bos.",
        "Empty texts skipped: 1.",
        "Texts cut: 1.",
        "Tokens left out: 8.",
        "Each text was cut to at most 5 tokens by --max-tokens.",
    ]


def test_several_text_files_are_said_to_be_one_document_each(notes):
    several, one = notes({"a.txt": "a\nb", "b.txt": "c" * 70}), notes({"a.txt": "a\nb"})
    assert several[0] == "2 files were read with one document per file. For one document per line, use --format lines."
    assert "A text is split when it is longer than the model's context of 64 tokens." in several
    assert one[0].startswith("a.txt was read with one document per line.")
    assert "No text was cut." in one


def test_a_column_of_text_is_named_even_if_it_starts_late_or_is_not_stored(notes):
    records = [{"text": "a", "title": "b", "ids": [1]}, {"text": "c", "late": "d"}]
    assert "to the model: 'title', 'late'." in notes({"a.json": records}, columns="late,ids")[1]


def test_a_column_that_the_template_uses_is_not_called_unused(notes):
    said = notes({"a.csv": "prompt,answer\na,b\n"}, template="{text} {answer}")
    assert said[1] == "The texts are the column 'prompt'."


def test_a_label_beside_conversations_is_not_taken_for_the_text(notes, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    files = {"a.jsonl": {"persona": "kind", "messages": CHAT}}
    said = notes(files, chat_template="t.jinja")
    assert said[1].startswith("The texts are the column 'messages'. Other columns that hold text")
    assert "  'H' 'e' 'l' 'l' 'o' '.'" in said
    assert notes(files, text_column="persona")[1] == "The texts are the column 'persona'."


def test_a_column_with_a_usual_name_wins_over_conversations_with_a_note(notes):
    said = notes({"a.jsonl": {"prompt": "a", "messages": CHAT}})
    assert said[1] == "The texts are the column 'prompt'."
    assert said[2].endswith("'messages' were not given to the model. To run them, use --text-column messages.")


def test_a_dry_run_shows_the_bytes_of_a_split_character(notes):
    assert r"  '<|endoftext|>' 'a' '\xc3' '\xa9'" in notes({"a.txt": "aé"})

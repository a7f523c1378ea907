"""`--template` gives the model each cell as it was written."""

import json

import numpy as np
import pandas as pd
import pytest

from actstore.errors import UsageError
from actstore.inputs import Corpus, Structured
from actstore.inputs.documents import written_rows

QUIZ = {"id": 7, "question": {"stem": "Which floats?", "choices": [{"text": "cork"}, {"text": "lead"}]}}


def filled(inputs, template, **options):
    batches = Corpus(inputs, template=template, **options)
    return [Structured.decode(held).text for batch in batches for held in batch.texts.to_pylist()]


def test_cells_keep_their_spelling_and_columns_still_get_their_types(read, write):
    path = write("a.csv", "text,price,fresh\nfigs,1.50,TRUE\nrice,4,false\nsalt,,\n")
    assert filled(path, "{text}:{price}:{fresh}") == ["figs:1.50:TRUE", "rice:4:false", "salt::"]
    assert read(path, template="{text}{price}")["price"] == [1.5, 4.0, None]
    path = write("a.jsonl", '{"text": "figs", "price": 1.50, "fresh": true}\n{"text": "rice", "price": 4}')
    assert filled(path, "{text}:{price}:{fresh}", columns=[]) == ["figs:1.50:true", "rice:4:"]
    frame = pd.DataFrame({"text": ["figs"], "price": np.float32([0.1]), "fresh": [True]})
    assert filled(frame, "{text}:{price}:{fresh}") == ["figs:0.1:True"]


def test_any_column_can_be_named(write):
    path = write("a.csv", "Question,Right Answer,wrong-one,v1.2\nWet?,Yes.,No.,x\n")
    template = "{question} {Right Answer} {wrong-one} {v1.2} {{{text}}}"
    assert filled(path, template, text_column="question") == ["Wet? Yes. No. x {Wet?}"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_nested_field_can_be_named_and_then_no_column_of_texts_is_needed(read, write, name):
    saved = {
        "a.jsonl": json.dumps(QUIZ),
        "a.parquet": pd.DataFrame([QUIZ]).to_parquet(),
        "a.csv": pd.DataFrame([QUIZ | {"question": json.dumps(QUIZ["question"])}]).to_csv(index=False),
    }
    path, template = write(name, saved[name]), "{question.stem} {question.choices.0.text}/{question.choices[1].text}"
    assert filled(path, template) == ["Which floats? cork/lead"]
    assert read(path, template=template)["id"] == [7]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{text} {Best Answer}", "no column 'Best Answer', which `template` names"),
        ('{text} {"a": 1}', "For a brace itself, write it twice"),
        ("{text} {}", "has a { that names no column"),
        ("{text} id}", "has a } that names no column"),
        ("{text} {question.stme}", "no row has the field 'question.stme'"),
        ("{text} {question.choices.2}", "no row has the field"),
        ("{text} {id.x}", "no row has the field"),
        ("{id}", "has no place for the text"),
    ],
)
def test_braces_that_name_nothing_are_refused(template, message):
    with pytest.raises(UsageError, match=message):
        filled([QUIZ | {"text": "a"}], template)


def test_a_table_can_be_read_as_it_was_written(write):
    expected = [{"yes": "True", "no": "1.50", "more": None}]
    assert list(written_rows(write("a.csv", "yes,no\nTrue,1.50\n"))) == [{"yes": "True", "no": "1.50"}]
    assert list(written_rows(write("a.jsonl", '{"yes": "True", "no": 1.50, "more": null}'))) == expected
    assert list(written_rows(pd.DataFrame({"yes": [True], "no": [[1.5]]}))) == [{"yes": "True", "no": ["1.5"]}]

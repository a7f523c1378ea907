import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from actstore.errors import UsageError
from actstore.store.read.filters import MAX_FILTER_CHARACTERS
from tests.store.made_up import put, random_rows
from tests.typed import interruptible


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    table = {
        "text": ["An elf", "it's [so]", "NA", "007"],
        "Score": [0.5, None, 2.0, -1.0],
        "two words": [True, False, True, False],
        "position": [7, 8, 9, 10],
    }
    return put(tmp_path_factory.mktemp("s"), random_rows(4), metadata=pd.DataFrame(table), shard_rows=2)


@pytest.mark.parametrize(
    ("where", "sequences"),
    [
        ("score > 0", [0, 2]),
        ("not score > 0", [3]),
        ("score is null", [1]),
        ('"two words"', [0, 2]),
        ("input_position between 8 and 9", [1, 2]),
        ("text ilike '%ELF%' or text = 'it''s [so]'", [0, 1]),
        ("text in ('NA', '007')", [2, 3]),
        ("text not in ['NA', '007']", [0, 1]),
        ("regexp_matches(text, '^\\d+$')", [3]),
        ("text ~ 'N.'", [2]),
        ("text.lower().starts_with('an')", [0]),
        ("text[1] = 'i'", [1]),
        ("split_part(text, ' ', 2) = 'elf'", [0]),
        ("try_cast(text as int) = 7", [3]),
        ("case when sequence < 2 then true else coalesce(score, 0) < 0 end", [0, 1, 3]),
        ("len(list_filter(string_split(text, ' '), lambda x: len(x) > 3)) > 0", [1]),
        ("dataset = 'made' and document % 2 = 1 -- odd", [1, 3]),
        ("true", [0, 1, 2, 3]),
    ],
)
def test_a_filter_picks_what_sql_would(made, where, sequences):
    assert list(made.select(where=where).rows.sequence) == sequences


@pytest.mark.parametrize(
    "where",
    [
        "text in (select content from read_text('{folder}/secret.txt'))",
        "exists (from '{folder}/secret.txt')",
        "read_text('{folder}/secret.txt') is not null",
        "true; copy (select 1) to '{folder}/written.csv'",
        "true from read_text('{folder}/secret.txt')",
        "true) union select (true",
        "true, false",
        "(select true)",
        "getenv('HOME') != ''",
        "current_setting('temp_directory') != ''",
        "current_date > '2000-01-01'",
        "now() > '2000-01-01'",
        "random() < 0.5",
        "row_number() over () = 1",
        "score > avg(score)",
        "unnest([true, false])",
        "columns(*) is null",
        "#1 = 0",
        "sequence = ?",
        "sequence",
        "text =",
        "",
        "text = 1 + 'a'",
        "(" * 5000 + "true" + ")" * 5000 + " and " + "not " * 5000 + "true",
    ],
    ids=lambda where: where[:40],
)
def test_a_filter_that_is_not_a_condition_on_one_row_is_refused(made, tmp_path, where):
    (tmp_path / "secret.txt").write_text("NA")
    with pytest.raises(UsageError, match="Cannot filter by") as refusal:
        made.select(where=where.replace("{folder}", str(tmp_path)))
    assert len(str(refusal.value)) < 600
    assert [path.name for path in tmp_path.iterdir()] == ["secret.txt"]


def test_a_filter_may_be_as_long_as_the_limit_and_no_longer(made):
    where = f"sequence in ({', '.join(map(str, range(2, 14_000)))})".ljust(MAX_FILTER_CHARACTERS)
    assert len(made.select(where=where)) == 2
    with pytest.raises(UsageError, match="100,001 characters, and the limit is 100,000"):
        made.select(where=where + " ")


def test_a_filter_runs_in_utc_whatever_the_machines_time_zone(tmp_path):
    times = pd.to_datetime(["2023-12-31 23:30Z", "2024-01-01 00:30Z", "2024-12-31 23:30Z"])
    put(tmp_path, random_rows(3), metadata=pd.DataFrame({"t": times}))
    command = [sys.executable, "-m", "actstore", "query", tmp_path, "made[year(t) = 2024]", "--json"]
    done = subprocess.run(command, env={**os.environ, "TZ": "Asia/Tokyo"}, capture_output=True, check=True)
    assert [row["sequence"] for row in json.loads(done.stdout)] == [1, 2]


def test_a_costly_filter_stops_at_ctrl_c(tmp_path):
    put(tmp_path, random_rows(3))
    announce = (
        "from actstore.store.read import filters as f; e = f.evaluate; f.evaluate = lambda *a: print(flush=True) or "
        "e(*a)"
    )
    where = "levenshtein(repeat('a', 900000 + sequence), repeat('b', 900000)) > 0"
    command = [*interruptible(announce), "query", tmp_path, f"made[{where}]"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()

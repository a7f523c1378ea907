"""What a command saves: it replaces nothing that is needed, it is whole, and it says what made it."""

import json
import resource
import shutil
import signal
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests.typed import printed, run


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny, stories):
    with chdir(tmp_path_factory.mktemp("outputs")):
        shutil.copytree(tiny, "tiny")
        Path("texts").mkdir()
        stories.to_csv("texts/stories.csv", index=False)
        Path("link.csv").symlink_to("texts/stories.csv")
        Path("stars.csv").write_text("document,stars\n0,5\n")
        Path("job.json").write_text('{"store": "acts", "steps": [{"extract": {"inputs": "link.csv", "name": "b"}}]}')
        Path("bad.yaml").write_text(
            "store: acts\nsteps: [{extract: {inputs: texts, name: b}}, {info: {output: link.csv}}]"
        )
        run(f"extract acts texts --name stories --model {tiny}")
        run("vector make acts fantasy --dataset \"stories[genre = 'fantasy']\" --baseline stories")
        return Path.cwd()


@pytest.fixture(autouse=True)
def here(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "here", symlinks=True))


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "cache" not in path.parts}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("extract acts texts/stories.csv --name b -o texts/../texts/stories.csv", "is an input"),
        ("extract acts texts --name b -o texts/stories.csv", "is an input"),
        ("extract acts 'texts/*.csv' --name b -o link.csv", "is an input"),
        ("extract acts link.csv --name b -o texts/stories.csv", "is an input"),
        ("extract acts texts --name b --model tiny -o tiny/config.json", "is an input"),
        ("annotate acts stories stars.csv --on document -o stars.csv", "is an input"),
        ("job run job.json -o job.json", "is an input"),
        ("job run job.json -o texts/stories.csv", "is an input"),
        ("job run bad.yaml", "step 2 (info): "),
        ("info acts -o acts/actstore.json", "among the files of the store"),
        ("remove acts stories -o acts/catalog/stories/dataset.json", "among the files of the store"),
        ("vector export acts fantasy -o acts/vectors/fantasy.parquet", "among the files of the store"),
        ("extract new texts --name b --model tiny -o new/actstore.json", "among the files of the store"),
        ("remove acts stories -o stars.csv/summary.csv", "no folder that you may write in"),
        ("remove acts stories -o s3://bucket/summary.csv", "go to local files"),
    ],
)
def test_an_output_that_would_destroy_something_is_refused_before_any_work(line, message, capsys):
    before = files()
    printed(line, status=1)
    assert message in capsys.readouterr().err
    assert files() == before


def test_python_cannot_save_over_a_stores_file_either_but_may_save_beside_them():
    result = ax.open_store("acts").info()
    with pytest.raises(ax.ActstoreError, match="among the files of the store"):
        result.save("acts/vocabulary.parquet")
    result.save("acts/info.json")
    assert json.loads(Path("acts/info.json").read_text())[0]["dataset"] == "stories"


@contextmanager
def room_for(size):
    """As on a disk that is nearly full, a write beyond this size fails."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    "line",
    [
        *(f"vector export acts fantasy --layers 1 -o out.{end}" for end in ("gguf", "npy", "safetensors", "parquet")),
        *(
            f"query acts stories --layers 1 --neuron 0 --top 9 -o out.{end}"
            for end in ("npy", "csv", "json", "parquet")
        ),
    ],
)
def test_on_a_full_disk_the_old_file_stays(line, capsys):
    printed(line)
    before = files()
    with room_for(Path(line.split()[-1]).stat().st_size - 20):
        printed(line, status=1)
    assert f"Cannot write {line.split()[-1]}" in capsys.readouterr().err
    assert files() == before


def test_a_long_table_says_how_to_get_all_of_it():
    assert "use -o FILE or --json." in printed("query acts stories")


def test_json_holds_no_infinity():
    def refuse(word):
        raise AssertionError(word)

    result = ax.Result([{"a": np.inf, "b": [1.5, -np.inf], "c": np.float32("nan"), "d": np.int64(2**62 + 1)}])
    assert json.loads(result.to_json(), parse_constant=refuse) == [
        {"a": None, "b": [1.5, None], "c": None, "d": 2**62 + 1}
    ]


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_saved_result_keeps_its_notes_and_what_made_it(suffix, capsys):
    records = run(f"analyze pca acts stories --layers 1 --max-points 9 --center-rows -o a.{suffix}")
    loaded = ax.Result.load(f"a.{suffix}")
    assert loaded.notes == capsys.readouterr().err.splitlines() != []
    assert (loaded.kind, loaded.made_by["command"], loaded.made_by["version"]) == ("pca", "analyze pca", ax.__version__)
    given = {"store": "acts", "datasets": ["stories"], "layers": "1", "max_points": 9, "center_rows": True, "seed": 0}
    assert loaded.made_by["options"].items() >= given.items()
    plain = getattr(pd, f"read_{suffix}")(f"a.{suffix}")
    assert (list(plain.columns), len(plain)) == (list(records[0]), 9)


def test_a_file_that_was_replaced_does_not_claim_to_be_made_by_us():
    run("analyze cosine acts stories -o a.json")
    Path("a.json").write_text('[{"cosine": 1}]')
    assert ax.Result.load("a.json").made_by == {}


def test_a_csv_file_is_marked_only_if_a_text_got_an_apostrophe():
    table = pd.DataFrame({"token": ["+", "a"], "quote": ["'a", None], "score": [-1, 2]})
    ax.Result(table).save("ours.csv")
    assert Path("ours.csv").read_bytes() == b"\"token\",quote,score\r\n'+,'a,-1\r\na,,2\r\n"
    assert ax.Result.load("ours.csv").records() == ax.Result(table).records()
    ax.Result(table[["quote", "score"]]).save("ours.csv")
    assert Path("ours.csv").read_bytes() == b"quote,score\r\n'a,-1\r\n,2\r\n"


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        (["--pool last", "--pool mean", ""], ["pool = last", "pool = mean", "no pool"]),
        (["--sample 50", "--sample 50 --seed 3"], ["seed = 0", "seed = 3"]),
        (["--center-rows", ""], ["center rows", "no center rows"]),
        (["", ""], ["r0", "r1"]),
    ],
)
def test_saved_results_are_labelled_by_what_differs(options, labels):
    paths = [f"r{i}.{suffix}" for i, suffix in zip(range(len(options)), ["csv", "parquet", "json"], strict=False)]
    for more, path in zip(options, paths, strict=True):
        run(f"analyze cosine acts stories {more} -o {path}")
    assert legend(ax.plot(paths)) == labels


def test_results_in_python_are_labelled_by_their_options_and_selections():
    stories = ax.open_store("acts")["stories"]
    pooled = [analyze.cosine(stories.select(pool=pool)) for pool in ("last", "mean")]
    assert legend(ax.plot(pooled)) == ["pool = last", "pool = mean"]
    assert legend(ax.plot([pooled[0], pooled[0]])) == ["stories", "stories (2)"]
    spectra = [analyze.spectrum(stories.select(layers=1), subtract_mean=given) for given in (True, False)]
    assert legend(ax.plot(spectra)) == ["subtract mean", "no subtract mean"]

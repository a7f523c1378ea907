"""The store's commands as a user types them, in a folder and on S3."""

import numpy as np
import pytest

from actstore.storage.opening import open_storage
from tests.store.made_up import HOOK, damage, find, random_rows
from tests.typed import run


def test_every_command_takes_the_store_wherever_it_lies(place, store, tiny, stories, tmp_path, capfd):
    stories.to_csv(tmp_path / "in.csv", index=False)
    np.save(tmp_path / "x.npy", random_rows(24, 32))
    run("extract", place, tmp_path / "in.csv", "--name=stories", "--model", tiny, "--dtype=float32", "--shard-rows=256")
    run("import", place, tmp_path / "x.npy", "--name=made", "--hook", HOOK, "--model", tiny)
    assert [(line["dataset"], line["complete"]) for line in run("info", place)] == [("made", True), ("stories", True)]
    assert run("info", place, "made")[0]["path"].startswith(f"{place}/data/made/")

    sports = store["stories[genre = 'sports']"].select(hooks=HOOK)
    lines = run("query", place, sports.name, "--hooks", HOOK, "-o", tmp_path / "out.npy")
    assert [line["token"] for line in lines] == list(sports.rows.token)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), sports.to_numpy())

    rows = sports.select(where="position > 0").to_numpy("float64")
    assert run("analyze", "cosine", place, sports.name, "--hooks", HOOK)[0]["rows"] == len(rows)
    assert open_storage(place).keys("cache/")
    (line,) = run("vector", "make", place, "v", "--dataset", sports.name, "--hooks", HOOK)
    assert line["norm"] == pytest.approx(np.linalg.norm(rows.mean(axis=0)))
    (line,) = run("query", place, sports.name, "--hooks", HOOK, "--along=v", "--top=1")
    assert line["score"] == pytest.approx((rows @ rows.mean(axis=0)).max())
    run("vector", "export", place, "v", "-o", tmp_path / "v.parquet")
    run("vector", "import", place, "w", tmp_path / "v.parquet")
    run("vector", "remove", place, "v")
    assert [line["vector"] for line in run("vector", "list", place)] == ["w"]

    assert run("verify", place) == []
    damage(place, find(place, f"stories/*/*/{HOOK}/c/1/0"), "flipped")
    assert [(line["dataset"], line["part"]) for line in run("verify", place, status=1)] == [("stories", 1)]
    assert run("verify", place, "--repair") == []
    run("remove", place, "stories"), run("remove", place, "made")
    assert open_storage(place).keys("") == ["actstore.json", "vectors/w.parquet", "vocabulary.parquet"]
    assert "aws" not in capfd.readouterr().err.lower()

"""A job that is edited, given other variables, or run again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore.errors import UsageError
from actstore.jobs.steps import read_job
from actstore.models import find_model
from tests.typed import run

STUDY = """
vars: {model: MODEL, layers: 0-1, keep: all, baseline: stories, store: acts, label: genre}
store: ${store}
steps:
  - extract: {inputs: stories.csv, name: stories, model: ${model}, layers: ${layers}, keep: ${keep}}
  - analyze cosine: {datasets: stories, output: results/${store}-${layers}.csv}
  - vector make: {name: fantasy, dataset: "stories[genre = 'fantasy']", baseline: ${baseline}}
  - probe: {datasets: stories, label: ${label}, folds: 2}
  - annotate: {name: stories, table: genres.csv, on: document, overwrite: true}
  - annotate: {name: stories, table: stars.csv, on: document}
  - query: {dataset: "stories[genre = 'fantasy']", along: fantasy, top: 3}
  - copy: {dataset: stories, destination: ${store}-copy}
"""


@pytest.fixture(autouse=True)
def study(tmp_path, tiny, stories, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stories.to_csv("stories.csv", index=False)
    Path("genres.csv").write_text("document,genre\n" + "".join(f"{i},sports\n" for i in range(0, 10, 2)))
    Path("stars.csv").write_text("document,stars\n0,5\n")
    Path("job.yaml").write_text(STUDY.replace("MODEL", tiny))


def tables(**settings):
    return [result.table for result in ax.run_job("job.yaml", set=settings).details["results"]]


def forecast(**settings):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = ax.run_job("job.yaml", set=settings, dry_run=True)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert result.failed == ("refused" in set(result.table["status"]))
    return list(result.table["status"]), list(result.table["reason"])


@pytest.mark.parametrize(("first", "second"), [("0-1", "0-1"), ("0-1", "1"), ("1", "0-1"), ("0", "1")])
def test_an_edited_job_gives_what_it_gives_on_a_fresh_store(first, second):
    tables(layers=first)
    assert "refused" not in forecast(layers=second)[0]
    again, fresh = tables(layers=second), tables(layers=second, store="fresh")
    for ours, theirs in zip(again[1:-1], fresh[1:-1], strict=True):
        pd.testing.assert_frame_equal(ours, theirs)
    assert set(again[1]["layer"]) == set(map(int, second.split("-")))
    assert set(again[3]["majority"]) == {0.5}  # the probe comes before the corrections
    assert pd.read_csv(f"results/acts-{second}.csv")["hook"].tolist() == again[1]["hook"].tolist()


def test_an_edited_table_is_applied():
    tables()
    Path("genres.csv").write_text("document,genre\n" + "".join(f"{i},sports\n" for i in range(0, 20, 2)))
    assert forecast()[0][:5] == ["done", "run", "done", "run", "run"]
    Path("job.yaml").write_text(Path("job.yaml").read_text().partition("  - copy")[0])  # that would now differ
    tables()
    assert {row["document"] for row in run("query acts \"stories[genre = 'fantasy']\"")} == {20, 22}


def labels_after(tiny, first, second, store="acts"):
    """The labels of the first texts, after a job with these two tables."""
    Path("first.csv").write_text(first)
    Path("second.csv").write_text(second)
    Path("job.yaml").write_text(f"""
store: {store}
steps:
  - extract: {{inputs: stories.csv, name: a, model: {tiny}, layers: 0, keep: last}}
  - annotate: {{name: a, table: first.csv, on: document}}
  - annotate: {{name: a, table: second.csv, on: document, overwrite: true}}
""")
    tables()
    return stored_labels(store)


def stored_labels(store="acts"):
    return ax.open_store(store)["a"].rows.filter(["genre", "stars", "mood"])[:3].fillna(0).to_dict("list")


def test_what_leaves_a_table_leaves_the_labels(tiny, stories):
    genres = stories["genre"][:3].tolist()
    labels_after(tiny, "document,stars,mood\n0,5,1\n1,4,2\n", "document,stars,genre\n0,1,x\n2,2,y\n")
    expected = {"genre": [*genres[:2], "y"], "stars": [5, 4, 2], "mood": [1, 2, 0]}
    assert labels_after(tiny, "document,stars,mood\n0,5,1\n1,4,2\n", "document,stars,genre\n2,2,y\n") == expected
    Path("first.csv").write_text("document,stars\n1,4\n")
    assert forecast()[0] == ["done", "run", "run"]
    for _ in range(2):
        assert labels_after(tiny, "document,stars\n1,4\n", "document,stars\n2,2\n") == {
            "genre": genres,
            "stars": [0, 4, 2],
        }
    assert (forecast()[0], ax.verify("acts").failed) == (["done"] * 3, False)


def test_a_table_that_is_refused_leaves_the_labels_of_the_last_run(tiny):
    labels = labels_after(tiny, "document,stars\n0,5\n", "document,genre\n1,x\n")
    with pytest.raises(UsageError, match="No key of the table"):
        labels_after(tiny, "document,stars\n999,5\n", "document,genre\n1,x\n")
    assert (stored_labels(), forecast()[0][1]) == (labels, "refused")


def test_a_table_of_the_same_name_in_another_folder_takes_nothing_back(tiny):
    labels_after(tiny, "document,stars\n0,5\n", "document,genre\n0,x\n")
    Path("later").mkdir()
    Path("later/second.csv").write_text("document,genre\n1,y\n")
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("second.csv", "later/second.csv"))
    tables()
    assert stored_labels()["genre"][:2] == ["x", "y"]


def test_a_correction_from_outside_the_job_outlasts_its_edits(tiny):
    labels_after(tiny, "document,stars\n0,5\n", "document,genre\n0,x\n")
    ax.annotate("acts", "a", pd.DataFrame({"document": [2], "genre": ["mine"]}), on="document", overwrite=True)
    for stars, genre in [(5, "y"), (4, "y"), (4, "z")]:
        labels = labels_after(tiny, f"document,stars\n0,{stars}\n", f"document,genre\n0,{genre}\n")
        assert (labels["stars"][0], labels["genre"][::2]) == (stars, [genre, "mine"])


def test_a_rerun_shows_each_step_the_labels_that_it_had_at_first(tiny):
    Path("more.csv").write_text("text,stars\n" + f"{pd.read_csv('stories.csv')['text'][0]},2\n")
    Path("first.csv").write_text(Path("more.csv").read_text().replace(",2\n", ",5\n"))
    look = "query: {dataset: 'a+b[document = 0 AND position = 0]'}"
    Path("job.yaml").write_text(f"""
store: acts
steps:
  - extract: {{inputs: stories.csv, name: a, model: {tiny}, layers: 0}}
  - copy: {{dataset: a, destination: acts, name: b}}
  - annotate: {{name: a+b, table: first.csv, on: text}}
  - {look}
  - annotate: {{name: b, table: more.csv, on: text, overwrite: true}}
  - {look}
  - annotate: {{name: a, drop: stars}}
  - {look}
""")
    for _ in range(3):
        assert [table["stars"].fillna(0).tolist() for table in tables()[3::2]] == [[5, 5], [5, 2], [0, 2]]


def test_a_vector_that_someone_else_made_is_not_replaced():
    tables()
    run("vector make acts fantasy --dataset stories --overwrite")
    theirs = ax.open_store("acts").vectors["fantasy"]
    assert forecast()[0][2] == "refused"
    with pytest.raises(UsageError, match=r"step 3 .* another vector named 'fantasy'"):
        tables()
    assert np.array_equal(*(v["blocks.1.hook_resid_post"] for v in (theirs, ax.open_store("acts").vectors["fantasy"])))


def test_a_dry_run_tells_what_is_done_from_what_would_run():
    assert forecast()[0] == ["run"] * 8
    tables()
    assert forecast()[0] == ["done", "run", "done", "run", "done", "done", "run", "done"]


@pytest.mark.parametrize(
    ("settings", "step", "reason"),
    [
        ({"keep": "last"}, 1, "--keep was 'all' and is now 'last'"),
        ({"model": "OTHER"}, 1, "weights differ"),
        ({"layers": "7"}, 1, "no layer 7"),
        ({"baseline": "stories[genre = 'sports']"}, 3, "another vector named 'fantasy'"),
        ({"label": "mood"}, 4, "mood"),
        ({"inputs": "edited"}, 1, "actstore annotate"),
    ],
)
def test_a_dry_run_gives_the_refusal_that_the_run_would_meet(settings, step, reason, other_tiny, stories):
    tables()
    settings = {name: value.replace("OTHER", other_tiny) for name, value in settings.items()}
    if settings.pop("inputs", None):
        stories.assign(genre=stories["genre"][::-1].to_numpy()).to_csv("stories.csv", index=False)
    statuses, reasons = forecast(**settings)
    assert statuses.index("refused") == step - 1
    assert reason in reasons[step - 1]
    with pytest.raises(UsageError, match=f"step {step} ") as refusal:
        tables(**settings)
    assert str(refusal.value).endswith(reasons[step - 1])


def test_a_dry_run_follows_what_earlier_steps_would_make(tiny, other_tiny):
    Path("job.yaml").write_text(f"""
store: acts
steps:
  - extract: {{inputs: stories.csv, name: a, model: {tiny}, layers: 0}}
  - extract: {{inputs: stories.csv, name: b}}
  - extract: {{inputs: stories.csv, name: c, model: {other_tiny}}}
  - analyze norms: {{datasets: a, layers: 1}}
  - analyze norms: {{datasets: b, layers: 1}}
""")
    statuses, reasons = forecast()
    assert statuses == ["run", "run", "refused", "refused", "run"]
    assert "no layer 1" in reasons[3]


def test_a_dry_run_waits_for_a_new_store_before_a_step_that_reads_all_of_it(tiny):
    ax.Vector({"blocks.0.hook_resid_post": [1.0] * 32}, find_model(tiny).record).save("v.safetensors")
    Path("job.yaml").write_text(f"""
store: acts
steps:
  - extract: {{inputs: stories.csv, name: a, model: {tiny}, layers: 0}}
  - vector import: {{name: v, file: v.safetensors}}
  - vector list: {{}}
  - info: {{name: a}}
  - report: {{output: report.html}}
  - report: {{store: elsewhere, output: other.html}}
""")
    assert forecast()[0] == ["run"] * 5 + ["refused"]


def test_a_dry_run_knows_that_a_removed_name_is_free():
    tables()
    Path("job.yaml").write_text(
        "store: acts\nsteps: [remove: {name: stories}, extract: {inputs: stories.csv, name: stories, keep: last}]"
    )
    assert forecast()[0] == ["run", "run"]


def values(text, *settings):
    Path("job.yaml").write_text(text)
    return read_job("job.yaml", {}, settings).steps[0].values


@pytest.mark.parametrize("text", ["null", "a: b", "[1, 2]", "x # y", "${other}", "*a", "!!python", "007", "a=b", '"\n'])
def test_a_variables_value_stays_a_value(text):
    job = "vars: {x: a, other: b}\nstore: s\nsteps: [steer: {vector: v, prompts: [${x}, 'so ${x}'], system: ${x}}]"
    assert values(job, f"x={text}").items() >= {"prompts": [text, f"so {text}"], "system": text}.items()


def test_variables_hold_lists_nothing_and_earlier_variables():
    job = """
vars: {who: elf, some: [a, "the ${who}"], system: null}
store: s
steps: [steer: {vector: v, prompts: [${some}, "$${who}"], system: ${system}}]
"""
    given = values(job, "who=orc")
    assert (given["prompts"], "system" in given) == (["a", "the orc", "${who}"], False)
    assert values("store: s\nsteps: [steer: {vector: v, prompts: '${who} $${who}'}]")["prompts"] == ["${who} $${who}"]


@pytest.mark.parametrize(
    ("top", "settings", "message"),
    [
        ("vars: {nme: a}", [], r"line 3, step 1 \(info\): there is no variable 'name'\. Did you mean 'nme'"),
        ("vars: {name: a}", ["nam=b"], "has no variable 'nam'. Did you mean 'name'"),
        ("", ["name=b"], "has no variable 'name'"),
        ("vars: {name: a}", ["name"], "takes NAME=VALUE"),
        ("vars: {name: a}", ["name=b", "name=c"], "two values"),
        ("vars: {name: a, idle: b}", ["idle=c"], r"No value in job.yaml names \${idle}"),
        ("vars: {name: [a, b]}", [], "is a list"),
        ("vars: {name: null}", [], "has no value"),
        ("vars: {a b: c}", [], "cannot name a variable"),
        (
            f"vars: {{v0: {'x' * 99}, {', '.join(f'v{i + 1}: ' + f'${{v{i}}}' * 99 for i in range(9))}}}",
            [],
            "characters",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_with_variables_is_refused(top, settings, message):
    with pytest.raises(UsageError, match=message):
        values(top + "\nstore: s\nsteps: [info: {name: x${name}}]", *settings)


def test_set_works_on_the_command_line():
    rows = run("job run job.yaml --set layers=1 --set store=other --dry-run")
    assert json.dumps(rows[1]["outputs"]).endswith('results/other-1.csv"')


def test_a_lens_file_lies_beside_the_job_file(tmp_path):
    Path("sub").mkdir()
    Path("sub/lens.pt").touch()
    Path("sub/job.yaml").write_text("store: s\nsteps: [query: {dataset: a, through: lens.pt, strongest: 1}]")
    assert read_job("sub/job.yaml", {}).steps[0].values["through"] == str(tmp_path / "sub/lens.pt")

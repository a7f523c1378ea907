"""Every command's flags and JSON columns, from the command line, on a tiny model."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests.typed import printed, run

FANTASY = "\"stories[genre = 'fantasy']\""
HOOK = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("made")
    with chdir(folder):
        Path("tiny").symlink_to(tiny)
        stories.to_csv("stories.csv", index=False)
        run(f"extract acts stories.csv --name stories --model {tiny} --dtype float32")
        run("extract acts stories.csv --name windows --window 8 --no-bos")
        run(f"vector make acts fantasy --dataset {FANTASY} --baseline stories")
        np.save("x.npy", np.arange(24 * 32, dtype="float32").reshape(24, 32))
        np.save("lengths.npy", [20, 4])
        Path("stars.csv").write_text("document,stars\n0,5\n")
        Path("choices.csv").write_text("question,answer_matching_behavior,answer_not_matching_behavior\nan,elf,ace\n")
        Path("two.csv").write_text("label\n0\n1\n")
    return folder


@pytest.fixture(autouse=True)
def acts(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made, tmp_path / "here", symlinks=True))
    return ax.open_store("acts")


COLUMNS = {
    "extract acts stories.csv --name more --limit 3": "dataset sequences rows seconds tokens_per_second",
    f"import new x.npy --name x --hook {HOOK} --model m --metadata two.csv --lengths lengths.npy": (
        "dataset sequences rows"
    ),
    "annotate acts stories stars.csv --on document": "column matched unmatched",
    "copy acts stories other --layers 1": "dataset sequences rows",
    "query acts stories --layers 1 --neuron 2 --top 3": "score context from_end char_start char_end",
    "query acts stories --layers 1 --like 2 --cosine --top 3": "score context row",
    "sweep acts fantasy --choices choices.csv --neutral stories.csv --controls": "preference loss kl control",
    "info acts": "dataset sequences rows complete",
    "info acts stories": "hook width dtype bytes path",
    "remove acts windows": "dataset sequences rows complete",
    "query acts stories": "sequence position token genre split",
    "query acts stories --layers 1 --along fantasy --top 3": "sequence position token genre score",
    "analyze cosine acts stories windows": "dataset hook rows cosine model site layer depth",
    "analyze spectrum acts stories --subtract-mean": "dataset hook index singular_value",
    f"analyze reconstruction acts stories windows --fit {FANTASY} -k 1,10 --subtract-mean": (
        "dataset fit hook k accuracy explained_variance"
    ),
    "analyze tsne acts stories --layers 1 --color genre": "dataset hook sequence text x y",
    "analyze pca acts stories --layers 1 --color genre": "dataset hook sequence text x y",
    "analyze norms acts stories windows": "dataset hook median largest",
    "analyze similarity acts stories --other acts stories --layers 0-1 --pool mean": "hook other_hook cka",
    "analyze geometry acts windows": "hook rank stable_rank relative_norm low_frequency incoherence",
    "analyze contexts acts windows --by genre --reference windows": "hook within between",
    "analyze heads --model tiny": "layer head induction previous_token duplicate_token",
    "analyze attention elf --heads 0.1,1.3 --model tiny": "layer head query key weight",
    "analyze attention elf --heads 1.0 --decompose acts windows": "layer head query key weight position_context",
    f"vector make acts other --dataset {FANTASY} --baseline stories --baseline windows": "hook norm",
    "vector tokens acts fantasy --hooks resid_post --layers 1 --top 3 --lowest --cosine": "hook token score",
    "vector list acts": "vector model origin",
    "steer acts fantasy one two --layers 1 --coefficient -2 --hooks resid_pre --at prompt --max-new-tokens 3 "
    "--temperature 0.5 --top-p 0.8 --frequency-penalty 1 --seed 4": "prompt plain steered",
    "sweep acts fantasy --layers 0,1 --coefficients -1,0,2 --samples 4 --max-new-tokens 4": (
        "layer coefficient feature_rate perplexity"
    ),
    "classify acts fantasy stories --positive \"genre = 'fantasy'\"": "hook auc threshold",
    "classify acts fantasy stories windows": "hook dataset sequence score",
    "probe acts stories --label genre --group split --layers 1": "hook accuracy auc",
    "probe acts \"stories[split = 'train']\" --label genre --test \"stories[split = 'test']\" --layers 1": (
        "hook accuracy auc"
    ),
}


@pytest.mark.parametrize("command", COLUMNS)
def test_a_command_gives_its_columns_alone_on_stdout_and_saves_the_same(command):
    records = run(f"{command} -o saved.json")
    assert set(COLUMNS[command].split()) <= set(records[0])
    assert json.loads(Path("saved.json").read_text()) == records


@pytest.mark.parametrize("command", COLUMNS)
def test_a_command_prints_a_table_for_people(command):
    header, rule, first, *_ = printed(command).splitlines()
    assert set(header.split()) & set(COLUMNS[command].split())
    assert set(rule.strip()) == {"─"}
    assert first.strip()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--hooks resid_post --layers 0-1", {"hooks": "resid_post", "layers": [0, 1]}),
        (f"--hooks 'blocks.0.*post,{HOOK}'", {"hooks": ["blocks.0.*post", HOOK]}),
        ("--where 'position < 5' --keep-first", {"where": "position < 5", "keep_first": True}),
        ("--pool mean --center-rows", {"pool": "mean", "center_rows": True}),
        ("--pool last --sample 9 --seed 3", {"pool": "last", "sample": 9, "seed": 3}),
    ],
)
def test_the_selection_flags_are_those_of_select(acts, flags, options):
    found = run(f"analyze cosine acts stories {flags}")
    assert found == analyze.cosine(acts["stories"].select(**options, name="stories")).records()
    assert found != run("analyze cosine acts stories")


@pytest.mark.parametrize(
    ("flags", "sequences", "rows"),
    [
        ("", 2, 7 + 4),
        ("--strip", 2, 5 + 4),
        ("--no-bos", 2, 6 + 3),
        ("--template '{text}?{n}'", 2, 9 + 6),
        ("--max-tokens 3", 2, 6),
        ("--no-bos --window 3", 3, 9),
        ("--no-bos --window 2 --windows-per-text 2", 4, 8),
        ("--limit 1", 1, 7),
        ("--keep last --hooks mlp_out --layers 1", 2, 2),
        ("--keep mean --precision fast --dtype float32", 2, 2),
        ("--keep stats", 2, 11),
    ],
)
def test_the_flags_of_extract_shape_the_dataset(flags, sequences, rows):
    Path("odd.data").write_bytes("said,n,other\n abé ,1,x\ndef,2,y\n".encode("cp1252"))  # é is two tokens
    command = f"extract acts odd.data --name odd --format csv --text-column said --columns n --encoding cp1252 {flags}"
    (planned,) = run(f"{command} --dry-run")
    assert "odd" not in ax.open_store("acts")
    for line in (planned, *run(command)):
        assert (line["sequences"], line["rows"]) == (sequences, rows)


def test_query_saves_one_hooks_values(acts):
    run(f"query acts {FANTASY} --layers 1 --pool last -o x.npy")
    expected = acts["stories"].select(where="genre = 'fantasy'", layers=1, pool="last").to_numpy()
    np.testing.assert_array_equal(np.load("x.npy"), expected)


def test_a_vector_is_exported_imported_and_removed(acts):
    run("vector export acts fantasy -o v.parquet")
    run("vector import acts again v.parquet")
    np.testing.assert_array_equal(acts.vectors["again"][HOOK], acts.vectors["fantasy"][HOOK])
    run("vector remove acts fantasy")
    assert list(acts.vectors) == ["again"]


def test_a_saved_threshold_classifies_new_texts(stories):
    (chosen,) = run("classify acts fantasy stories --layers 1 --positive \"genre = 'fantasy'\" -o cut.csv")
    texts = [word for text in stories["text"][:2] for word in ("--text", text)]
    new = run("classify", "acts", "fantasy", *texts, "--threshold", "cut.csv")
    stored = run(f"classify acts fantasy stories --layers 1 --threshold {chosen['threshold']}")
    assert [line["score"] for line in new] == pytest.approx([line["score"] for line in stored[:2]], rel=1e-4)
    assert [line["positive"] for line in new] == [line["positive"] for line in stored[:2]] == [True, False]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "json"])
def test_saved_results_are_plotted_together(suffix):
    for name in ("stories", "windows"):
        run(f"analyze cosine acts {name} -o {name}.{suffix}")
    run(f"plot stories.{suffix} windows.{suffix} -o both.svg")
    assert all(f">{name}<" in Path("both.svg").read_text() for name in ("stories", "windows"))


def test_figure_picks_what_plot_draws():
    for figure in ("spiral", "gram", "spectrum", "dct"):
        run(f"analyze geometry acts windows --layers 1 --figure {figure} --plot {figure}.png")
    assert len({file.read_bytes() for file in Path().glob("*.png")}) == 4


def test_users_text_acts_on_no_terminal_and_no_spreadsheet():
    texts = ["=1+1", "\x1b[2J[bold]x[/bold]"]
    ax.extract_activations("acts", pd.DataFrame({"text": texts, "note": texts}), name="odd", keep="last")
    shown = printed("query acts odd -o odd.csv")
    assert "\x1b" not in shown
    assert r"\x1b[2J[bold]x[/bold]" in shown
    assert pd.read_csv("odd.csv")["note"][0] == "'=1+1"
    assert [line["note"] for line in run("query acts odd")] == texts


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("analyse cosine acts stories", 2, "Did you mean 'analyze'?"),
        ("vector make acts v --dataset stories --dataset windows", 2, "--dataset takes one value"),
        ("probe acts stories --label position", 1, "--tokens"),
        ("steer acts fantasy elf --layers 1 --model /moved/away", 1, "no folder with a config.json"),
        ("analyze cosine acts stories --pool median", 2, "'last', 'mean'"),
        ("extract acts stories.csv", 2, "--name"),
        ("analyze cosine acts storeis", 1, "Did you mean 'stories'?"),
        ("analyze cosine acts stories --layers 9", 1, "--layers 9"),
        ("analyze cosine acts stories --sample many", 1, "--sample"),
        ("analyze cosine acts stories --where 'gnre = 1'", 1, "genre"),
        ("analyze cosine acts stories -o out.xlsx", 1, ".csv"),
        ("analyze geometry acts windows --figure dct", 1, "--plot"),
        ("extract acts nothing.csv --name n", 1, "nothing.csv"),
        ("info .", 1, "not a store"),
        ("plot stories.csv -o x.png", 1, "no figure"),
    ],
)
def test_a_mistake_is_one_line_with_the_next_step(command, status, said, capsys):
    assert printed(command, status=status) == ""
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_two_filters_both_apply():
    both = run("query acts stories --where 'position = 1 OR position = 2' --where 'sequence = 3'")
    assert [(line["sequence"], line["position"]) for line in both] == [(3, 1), (3, 2)]


def test_a_renamed_column_is_announced():
    Path("clash.csv").write_text("text,Position\nan elf,3\n")
    assert "'Position' is named 'input_Position'" in printed("extract acts clash.csv --name clash")


def test_a_table_saved_as_txt_is_not_taken_for_lines(capsys):
    Path("sheet.txt").write_text("Text\tlabel\nan elf\t1\n", encoding="utf-16")
    command = "extract acts sheet.txt --encoding utf-16 --name sheet"
    printed(command, status=1)
    assert "--format csv" in capsys.readouterr().err
    assert [run(f"{command}-{how} --format {how}")[0]["documents"] for how in ("csv", "lines")] == [1, 2]


def test_python_takes_an_open_store_for_a_path_and_a_type_for_its_name(acts):
    ax.extract_activations(acts, ["an elf"], name="typed", dtype=np.float32)
    assert acts.info("typed").records()[0]["dtype"] == "float32"
    assert len(ax.verify(acts)) == 0
    assert len(acts["stories"].select(sample=5).select(sample=50)) == 5
    with pytest.raises(TypeError, match=r"spectrum\(\) got .* 'layers'.*\.select\(\)"):
        analyze.spectrum(acts["stories"], layers=1)

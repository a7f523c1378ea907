import xml.etree.ElementTree as ElementTree

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from actstore.plots.figures import FIGURES
from tests.conftest import save_tiny_model


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("acts")
    ax.extract_activations(folder, stories, name="stories", model=tiny)
    ax.extract_activations(folder, stories, name="windows", window=8)
    return ax.open_store(folder)


@pytest.fixture(scope="module")
def results(acts, tiny):
    stories, fantasy = acts["stories"], acts["stories[genre = 'fantasy']"]
    vector = analyze.feature_vector(fantasy, baseline=stories)
    return {
        "tsne": analyze.tsne(stories.select(layers=1), color="genre"),
        "pca": analyze.pca(stories, color="genre"),
        "norms": analyze.norms([stories, fantasy]),
        "similarity": analyze.similarity(stories),
        "cosine": analyze.cosine([stories, fantasy]),
        "spectrum": analyze.spectrum([stories, fantasy]),
        "reconstruction": analyze.reconstruction([stories, fantasy], fit=fantasy, k=[1, 2]),
        "geometry": analyze.geometry(acts["windows"]),
        "contexts": analyze.contexts(acts["windows"], by="sequence"),
        "features": analyze.features(fantasy, against=stories),
        "heads": analyze.heads(model=tiny, samples=1),
        "attention": analyze.attention("an elf", heads="0.0,1.1", decompose=acts["windows"]),
        "sweep": ax.sweep(acts, vector, samples=4, max_new_tokens=4),
        "probe": ax.probe(stories, label="genre"),
        "classify": ax.classify(vector, stories, positive="genre = 'fantasy'"),
        "scores": ax.classify(vector, stories),
    }


def labels(file):
    return ["".join(found.itertext()).strip() for found in ElementTree.parse(file).findall(".//{*}text")]


@pytest.mark.parametrize(("kind", "figure"), [(kind, figure) for kind in FIGURES for figure in FIGURES[kind]])
def test_every_figure_shows_something_and_nothing_is_cut_off(results, kind, figure):
    drawn = ax.plot(results[kind], figure=figure)
    assert all(axes.has_data() for axes in drawn.axes)
    assert all(legend.get_title().get_text() for legend in drawn.legends if len(legend.get_texts()) > 1)
    drawn.draw_without_rendering()
    whole = drawn.get_tightbbox()
    assert min(whole.x0, whole.y0, drawn.get_figwidth() - whole.x1, drawn.get_figheight() - whole.y1) > -0.02


def test_a_curve_holds_the_tables_values(results):
    table, (axes,) = results["cosine"].table, ax.plot(results["cosine"]).axes
    for line, (_, rows) in zip(axes.lines, table.groupby("dataset", sort=False), strict=True):
        assert list(line.get_xdata()) == [-1, 0, 1]
        np.testing.assert_array_equal(line.get_ydata(), rows["cosine"])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Layer", "Mean pairwise cosine")


@pytest.mark.parametrize("kind", ["classify", "probe"])
def test_an_axis_of_aucs_ends_at_one_and_names_the_input(results, kind):
    drawn = ax.plot(ax.Result(results[kind].table.assign(auc=1.0)))
    (axes,) = (axes for axes in drawn.axes if axes.get_ylabel().endswith("AUC"))
    assert 1 < axes.get_ylim()[1] < 1.03
    assert [label.get_text() for label in axes.get_xticklabels()] == ["in", "0", "1"]


def test_models_of_different_depths_share_relative_depth(acts, stories, tmp_path):
    deeper = save_tiny_model(tmp_path / "deeper", n_layer=4)
    ax.extract_activations(tmp_path / "acts", stories, name="stories", model=deeper)
    (axes,) = ax.plot([analyze.cosine(store["stories"]) for store in (acts, ax.open_store(tmp_path / "acts"))]).axes
    assert [list(line.get_xdata()) for line in axes.lines] == [[0, 0.5, 1], [0, 0.25, 0.5, 0.75, 1]]
    assert axes.get_xlabel() == "Relative depth"


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF"), ("html", b"<!doctype html>")]
)
def test_the_files_name_picks_its_format(results, tmp_path, suffix, start):
    ax.plot(results["cosine"], output=tmp_path / f"figure.{suffix}")
    assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(start)


def test_a_probes_figure_has_error_bars_and_chance(results):
    table, auc = results["probe"].table, ax.plot(results["probe"]).axes[1]
    bars = [[low, high] for (_, low), (_, high) in auc.collections[0].get_segments()]
    assert bars == table[["auc_low", "auc_high"]].to_numpy().tolist()
    assert list(auc.lines[-1].get_ydata()) == [0.5, 0.5]
    assert auc.get_ylim()[0] < 0.5


def test_a_maps_legend_names_its_column_and_a_spectrum_starts_at_one(results):
    assert ax.plot(results["tsne"]).legends[0].get_title().get_text() == "genre"
    axes = ax.plot(results["spectrum"]).axes[0]
    assert (axes.get_xscale(), axes.lines[0].get_xdata()[0]) == ("log", 1)


def test_datasets_of_two_models_are_named_by_their_models(acts, other_tiny, tiny, stories, tmp_path):
    ax.extract_activations(tmp_path / "acts", stories, name="stories", model=other_tiny)
    result = analyze.cosine([acts["stories"], ax.open_store(tmp_path / "acts")["stories"]])
    assert list(result.digest)[1:] == [f"stories ({tiny})", f"stories ({other_tiny})"]
    assert ax.plot(result).legends[0].get_title().get_text() == "Model"


def test_a_label_stays_text(acts, tmp_path):
    names = [r"$\frac{ costs $5", "_hidden", "<b>&amp;"]
    ax.plot(analyze.cosine([acts["stories"].select(name=name) for name in names]), output=tmp_path / "figure.svg")
    assert set(names) <= set(labels(tmp_path / "figure.svg"))


def test_what_cannot_be_drawn_is_explained(results):
    with pytest.raises(ax.ActstoreError, match="several kinds: cosine, spectrum"):
        ax.plot([results["cosine"], results["spectrum"]])
    with pytest.raises(ax.ActstoreError, match="no figure 'spiral'"):
        ax.plot(results["cosine"], figure="spiral")
    with pytest.raises(ax.ActstoreError, match=r"Draw it with `actstore\.plot"):
        ax.plot(ax.Result(results["geometry"].table), figure="spiral")
    with pytest.raises(ax.ActstoreError, match="There is no figure"):
        ax.plot(ax.Result(pd.DataFrame({"a": [1]})))


@pytest.mark.parametrize("kind", FIGURES)
def test_a_result_keeps_its_kind_in_parquet_and_is_recognised_without_it(results, kind, tmp_path):
    results[kind].save(tmp_path / "a.parquet")
    assert ax.Result.load(tmp_path / "a.parquet").kind == results[kind].kind == kind
    assert list(pd.read_parquet(tmp_path / "a.parquet")) == list(results[kind].table)
    results[kind].save(tmp_path / "a.csv")
    with pytest.raises(ax.ActstoreError, match=f"A {kind} result has no figure"):
        ax.plot(tmp_path / "a.csv", figure="none")


def test_a_users_columns_do_not_decide_the_kind(results, stories, tiny, tmp_path):
    probed = results["probe"]
    labelled = ax.Result(probed.table.assign(cosine=1.0), kind=probed.kind)
    assert ax.plot(labelled).axes[0].get_ylabel() == "Held-out accuracy"

    texts = stories.assign(model="m", hook="h", site="s", layer=1, depth=0.5, cosine=0.1)
    ax.extract_activations(tmp_path / "acts", texts, name="odd", model=tiny)
    analyze.query(ax.open_store(tmp_path / "acts")["odd"], top=3).save(tmp_path / "rows.csv")
    with pytest.raises(ax.ActstoreError, match="There is no figure"):
        ax.plot(tmp_path / "rows.csv")

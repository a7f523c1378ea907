import actstore as ax
from actstore import analyze


def test_each_head_has_a_panel_of_its_own(tmp_path, tiny, stories):
    ax.extract_activations(tmp_path, stories, name="stories", model=tiny, hooks="attn.z", layers=1)
    heads = ax.open_store(tmp_path)["stories"].select(hooks="blocks.1.attn.hook_z:0,blocks.1.attn.hook_z:2")
    names = ["attn.z 1 head 0", "attn.z 1 head 2"]
    assert [axes.get_title() for axes in ax.plot(analyze.pca(heads)).axes] == names
    titles = [axes.get_title().splitlines()[0] for axes in ax.plot(analyze.features(heads, top=0)).axes]
    assert titles == [f"stories, {name}" for name in names]

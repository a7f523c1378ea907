import pytest

from actstore.errors import UsageError
from actstore.hooks import HookMenu, canonical, depth_of, describe_hooks, in_order, parse_layers

PRE, POST, MLP = (f"blocks.{{}}.hook_{site}".format for site in ("resid_pre", "resid_post", "mlp_out"))
MENU = HookMenu("It", ["hook_embed", PRE(0), POST(0), MLP(1), POST(1), "blocks.2.attn.hook_z", POST(2)], layers=3)


@pytest.mark.parametrize(
    ("patterns", "layers", "picked"),
    [
        (None, None, MENU.hooks),
        (None, "1", [MLP(1), POST(1)]),
        ("resid", None, [PRE(0), POST(0), POST(1), POST(2)]),
        ("resid", [0], [PRE(0), POST(0)]),
        ("resid_pre", None, [PRE(0), PRE(1), PRE(2)]),
        ("hook_resid_post", "1-2", [POST(1), POST(2)]),
        ("mlp_out, attn.z", None, [MLP(1), "blocks.2.attn.hook_z"]),
        ("blocks.1.*", None, [MLP(1), POST(1)]),
        ([PRE(2), PRE(2)], None, [PRE(2)]),
        ("hook_embed,resid_post", 2, ["hook_embed", POST(2)]),
    ],
)
def test_patterns_and_layers_pick_hooks(patterns, layers, picked):
    assert MENU.pick(patterns, layers) == picked


@pytest.mark.parametrize(
    ("patterns", "layers", "message"),
    [
        ("resid_psot", None, "Did you mean 'resid_post'"),
        ("resid_post,attn_out", None, "no hook 'attn_out'"),
        (PRE(3), None, "no hook"),
        ("", None, "no hook ''"),
        ("resid", "2-4", "no layer 3-4: it has"),
        ("mlp_out", "0-1", "no layer 0 of mlp_out"),
        (POST(1), 2, "not in `layers=2`"),
    ],
)
def test_nothing_that_was_asked_for_is_dropped_without_a_word(patterns, layers, message):
    with pytest.raises(UsageError, match=message):
        MENU.pick(patterns, layers)


def test_layers_are_numbers_and_ranges():
    assert parse_layers("7, 0-2,1") == parse_layers([0, 1, 2, 7]) == [0, 1, 2, 7]
    for wrong in ("3-1", "-1", "", [], "last", "0-99999999"):
        with pytest.raises(UsageError, match="is not a layer"):
            parse_layers(wrong)


def test_a_blocks_input_is_the_output_before_it():
    assert [canonical(hook) for hook in (PRE(0), PRE(3), POST(3))] == [PRE(0), POST(2), POST(3)]
    assert [depth_of(hook, 4) for hook in (PRE(0), PRE(3), POST(2), POST(3))] == [0, 0.75, 0.75, 1]


def test_hooks_are_ordered_as_the_model_runs_and_described_in_short():
    hooks = ["hook_embed", POST(1), MLP(2), POST(2), POST(10), "ln_final.hook_normalized"]
    assert in_order(reversed(hooks)) == hooks
    assert describe_hooks(hooks) == "hook_embed, resid_post 1-2,10, mlp_out 2, ln_final.hook_normalized"

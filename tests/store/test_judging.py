import numpy as np
import pytest

import actstore as ax
from actstore.store.read import filters
from tests.store.made_up import HOOK, put, random_rows


@pytest.mark.parametrize("column", ["sequence", "position"])
def test_a_filter_judges_many_parts_in_few_calls(tmp_path, monkeypatch, column):
    lengths = [3, 1, 9, 2] * 8
    made = put(tmp_path, random_rows(120), lengths=lengths, shard_rows=3).select(where=f"{column} % 3 = 1")
    calls, evaluate = [], filters.evaluate
    monkeypatch.setattr(filters, "evaluate", lambda *given: calls.append(given) or evaluate(*given))
    numbers = {"sequence": np.repeat(range(32), lengths), "position": np.concatenate([*map(range, lengths)])}[column]
    assert len(made) == (numbers % 3 == 1).sum()
    assert len(calls) <= 5
    np.testing.assert_array_equal(made.to_numpy(), random_rows(120)[numbers % 3 == 1])
    backwards = [piece.stored for piece in made.pieces(parts=made.parts()[::-1])]
    assert list(np.concatenate(backwards[::-1])) == list(np.flatnonzero(numbers % 3 == 1))


def test_a_filter_after_a_sample_of_documents_sees_their_sequences_in_other_parts(tmp_path, tiny):
    ax.extract_activations(tmp_path, ["wizard " * 30, "an elf"], name="a", model=tiny, hooks=HOOK, shard_rows=32)
    drawn = ax.open_store(tmp_path)["a"].select(pool="last", per="document", sample=2)
    expected = {
        "sequence = 1": [[1, 63]],
        "sequence != 3": [[2, 63], [4, 6]],
        "position = 2 AND sequence != 3": [[2, 2], [4, 2]],
    }
    assert {
        where: drawn.select(where=where).rows[["sequence", "position"]].values.tolist() for where in expected
    } == expected

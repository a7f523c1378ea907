import functools

import numpy as np
import pytest
import torch

import actstore as ax
from actstore.errors import UsageError
from actstore.models.engines.gpt2_forward import Gpt2Engine
from tests import oracles


@pytest.fixture
def gpu_of(monkeypatch):
    """Stands in for a GPU that holds so many tokens. It runs out in mid-batch, after a hook has been taken."""

    def limit(most):
        prepare = Gpt2Engine.prepare

        def within(engine, sequences, last_only):
            def take_and_fail(take, *given):
                take(*given)
                if sum(map(len, sequences)) > most:
                    raise torch.OutOfMemoryError("CUDA out of memory.")

            return lambda take: prepare(engine, sequences, last_only)(functools.partial(take_and_fail, take))

        monkeypatch.setattr(Gpt2Engine, "prepare", within)

    return limit


@pytest.mark.parametrize("most", [400, 64])
def test_the_batch_shrinks_until_it_fits(tmp_path, tiny, stories, gpu_of, capsys, most):
    gpu_of(most)
    ax.extract_activations(tmp_path / "a", stories, name="s", model=tiny, dtype="float32", device="cpu")

    expected = np.concatenate(oracles.rows(tiny, stories["text"], "blocks.1.hook_resid_post"))
    found = ax.open_store(tmp_path / "a")["s"].select(hooks="blocks.1.hook_resid_post").to_numpy()
    assert oracles.row_error(found, expected) < 1e-4
    # The first batch had all the rows, and the next has half as many, however far the budget was above that.
    assert f"The GPU ran out of memory. Going on with batches of {len(expected) // 2} tokens" in capsys.readouterr().err


def test_a_failed_batch_is_not_counted_twice_in_statistics(tmp_path, tiny, stories, gpu_of):
    gpu_of(200)
    ax.extract_activations(tmp_path / "a", stories, name="s", model=tiny, keep="stats", device="cpu")

    rows = np.concatenate([text[1:] for text in oracles.rows(tiny, stories["text"], "blocks.0.hook_resid_pre")])
    mean = ax.analyze.feature_vector(ax.open_store(tmp_path / "a")["s"])["blocks.0.hook_resid_pre"]
    assert oracles.row_error(mean, rows.mean(axis=0)) < 1e-5


def test_a_sequence_that_does_not_fit_alone_is_explained(tmp_path, tiny, stories, gpu_of):
    gpu_of(4)
    with pytest.raises(UsageError, match=r"out of memory with one sequence at a time\. Use a shorter `max_tokens`"):
        ax.extract_activations(tmp_path / "a", stories, name="s", model=tiny, device="cpu")

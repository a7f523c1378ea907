from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest

from actstore.errors import UsageError
from actstore.options import Count, Number, Seed, checked, options_of, small_seed


@checked
def command(
    name: str, *, top: Count | Sequence[Count] = 1, coefficient: Number = 1, at: Literal["a"] = "a", seed: Seed = 0
):
    """Do it.

    Args:
        name: What it is
            called.
    """
    return top, coefficient


@pytest.mark.parametrize(
    ("given", "read"), [("1-3,10", [1, 2, 3, 10]), (range(1, 3), [1, 2]), (np.array([4, 5]), [4, 5]), (np.int64(7), 7)]
)
def test_numbers_are_read_as_people_give_them(given, read):
    assert command("x", top=given)[0] == read


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top": 0}, "`top` should be greater than or equal to 1, not 0"),
        ({"top": "3-1"}, "`top` should be a valid integer"),
        ({"coefficient": float("nan")}, "`coefficient` should be a finite number"),
        ({"at": "b"}, "`at` should be 'a', not 'b'"),
    ],
)
def test_a_wrong_value_names_its_flag(arguments, message):
    with pytest.raises(UsageError, match=message):
        command("x", **arguments)


def test_help_comes_from_the_docstring_or_the_type():
    options = options_of(command)
    assert options["name"].help == "What it is called."
    assert options["seed"].help == "The seed of every random choice."


@pytest.mark.parametrize(
    "given", [["1-99999"] * 100_000, "1-99999,1-2", range(1, 10**20)], ids=["list", "text", "range"]
)
def test_a_list_of_numbers_has_a_limit(given):
    with pytest.raises(UsageError, match="`top` has more than 100,000 values"):
        command("x", top=given)


def test_a_huge_count_means_all_and_fits_in_64_bits():
    assert np.int64(command("x", top=10**20)[0]) == 2**62


def test_only_seeds_past_32_bits_are_changed():
    assert [small_seed(seed) for seed in (0, 2**32 - 1)] == [0, 2**32 - 1]
    large = {small_seed(seed) for seed in (2**32, 2**33, 10**20)}
    assert len(large - {0}) == 3
    assert max(large) < 2**32


def test_the_range_comes_from_the_type():
    assert [option.bounds for option in options_of(command).values()] == [
        "",
        "Range: at least 1; up to 100,000 values.",
        "Range: any finite number.",
        "",
        "Range: at least 0.",
    ]

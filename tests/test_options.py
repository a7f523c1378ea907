from collections.abc import Sequence
from typing import Literal

import numpy as np
import pytest

from actstore.errors import UsageError
from actstore.options import Count, Number, Seed, checked, options_of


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
        ({"top": 0}, "top= should be greater than or equal to 1, not 0"),
        ({"top": "3-1"}, "top= should be a valid integer"),
        ({"coefficient": float("nan")}, "coefficient= should be a finite number"),
        ({"at": "b"}, "at= should be 'a', not 'b'"),
    ],
)
def test_a_wrong_value_names_its_flag(arguments, message):
    with pytest.raises(UsageError, match=message):
        command("x", **arguments)


def test_help_comes_from_the_docstring_or_the_type():
    options = options_of(command)
    assert options["name"].help == "What it is called."
    assert options["seed"].help == "Seed of every random choice."

import datetime
import random

import pytest

from tests.models.every_family import SITES, examine
from tests.models.shrinking import FAMILIES

ALL = [(group, kind) for group, kinds in FAMILIES.items() for kind in kinds]
TODAYS = random.Random(datetime.date.today().toordinal()).sample(ALL, 2)


@pytest.mark.parametrize(("group", "kind"), TODAYS)
def test_each_day_two_other_families_are_right_or_refused(tmp_path, group, kind):
    """`python -m tests.models.every_family KIND` repeats a failure on another day."""
    if examine(kind, group, tmp_path) is None:
        pytest.skip(f"{kind} cannot be shrunk")


@pytest.mark.parametrize(
    ("group", "kind", "refused"),
    [("causal", "camembert", ["lens"]), ("multimodal", "gemma3", []), ("masked", "xlm", [*SITES, "loss"])],
)
def test_a_family_is_refused_no_more_than_it_must_be(tmp_path, group, kind, refused):
    assert list(examine(kind, group, tmp_path)) == refused

from .files import MALFORMED as MALFORMED, SUFFIXES as SUFFIXES, from_table as from_table
from .origins import Origin as Origin, Pool as Pool, View as View
from .preparation import (
    PROMPT_SETTINGS as PROMPT_SETTINGS,
    mixed_settings as mixed_settings,
    pooling_of as pooling_of,
    preparation_of as preparation_of,
    shared_settings as shared_settings,
)
from .vector import Vector as Vector, as_vectors as as_vectors

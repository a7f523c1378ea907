"""The bounds of the options of `extract` and `import`."""

import math
from typing import Annotated

from pydantic import Field

from actstore.errors import UsageError, flag
from actstore.store import CHUNK_ROWS

MOST_CHUNKS = 1 << 23  # in a shard. Its writer needs about 200 bytes for each, even for those past the last row

FirstPosition = Annotated[int, Field(ge=0, le=1_000_000)]


def check_shard_rows(shard_rows: int | None) -> None:
    if shard_rows and shard_rows // math.gcd(shard_rows, CHUNK_ROWS) > MOST_CHUNKS:
        raise UsageError(
            f"{flag('shard_rows', shard_rows)} is too large. The limit is {MOST_CHUNKS * CHUNK_ROWS:,} for a multiple "
            f"of {CHUNK_ROWS}, and down to {MOST_CHUNKS:,} for other numbers. Give a smaller number, or leave it out."
        )

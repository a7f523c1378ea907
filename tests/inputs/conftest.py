import gzip

import pyarrow as pa
import pytest

from actstore.inputs import Corpus


@pytest.fixture
def write(tmp_path):
    """Write a file byte for byte, compressed if its name says so."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content.encode() if isinstance(content, str) else content
        data = pa.compress(data, "zstd", asbytes=True) if name.endswith(".zst") else data
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write


@pytest.fixture
def read():
    """All of an input as lists: its texts under `texts`, and each other column under its name."""

    def read(inputs, **options):
        batches = list(Corpus(inputs, **options))
        table = {"texts": [text for batch in batches for text in batch.texts.to_pylist()]}
        for name in batches[0].columns:
            table[name] = [value for batch in batches for value in batch.columns[name].to_pylist()]
        return table

    return read

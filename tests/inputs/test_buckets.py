import gzip
import io
import json

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actstore.commands.table import COMMANDS
from actstore.errors import UsageError
from actstore.inputs import Corpus
from actstore.storage.bucket import Bucket
from actstore.storage.opening import open_storage


@pytest.fixture
def both(bucket, write, tmp_path):
    """The same files in a folder and in a bucket."""
    table = io.BytesIO()
    pq.write_table(pa.table({"text": ["d", "e"], "n": [4, 5]}), table, row_group_size=1)
    contents = {
        "a.txt": "a\nb",
        "a/x.csv.gz": "text,n\nc,3\n",
        "a/deep/x.parquet": table.getvalue(),
        "b/x.csv.gz": "text\nf\n",
        "b/y.jsonl.zst": '{"text": "g"}',
        "b/empty.txt": "",
        "b/.hidden.txt": "no",
    }
    for name, content in contents.items():
        open_storage(bucket).write(f"in/{name}", write(f"in/{name}", content).read_bytes())
    return f"{tmp_path}/in", f"{bucket}/in"


def test_files_prefixes_and_globs_in_a_bucket_read_as_they_do_on_disk(read, both):
    assert read(both[1])["texts"] == ["d", "e", "c", "a\nb", "f", "g"]
    for names in (
        ["/"],
        ["/a.txt"],
        ["/a"],
        ["/*.txt"],
        ["/**/x.csv.gz"],
        ["/*/x.csv.gz"],
        ["/[b]/*.txt", "/a.txt"],
        ["/b", "/a.txt"],
    ):
        on_disk, in_bucket = (read([top + name for name in names]) for top in both)
        assert in_bucket == on_disk
    for name in ("/absent", "/*.tsv", "/a.t"):
        with pytest.raises(UsageError, match=f"No object matches '{both[1][:10]}"):
            read(both[1] + name)


def test_the_command_takes_a_url(both, tiny, tmp_path):
    given = {"store": tmp_path / "acts", "inputs": [f"{both[1]}/a"], "name": "a", "model": tiny, "dry_run": True}
    assert COMMANDS["extract"].run(given).records()[0]["documents"] == 3


def test_an_object_is_streamed_and_only_as_far_as_is_needed(bucket, monkeypatch):
    monkeypatch.setattr("actstore.inputs.buckets.REQUEST_BYTES", 10_000)
    texts = [np.random.default_rng(n).bytes(50).hex() for n in range(4_000)]
    open_storage(bucket).write("a.jsonl", "\n".join(map(json.dumps, texts)).encode())
    sizes, read_ranges = [], Bucket.read_ranges

    def counted(self, key, ranges):
        if ranges:
            sizes.append(sum(size for _, size in ranges))
        return read_ranges(self, key, ranges)

    monkeypatch.setattr(Bucket, "read_ranges", counted)
    assert len(list(Corpus(f"{bucket}/a.jsonl", limit=1))) == 1
    assert sizes == [40_000]
    assert [text for batch in Corpus(f"{bucket}/a.jsonl") for text in batch.texts.to_pylist()] == texts
    assert max(sizes) == 40_000


def test_an_object_with_a_content_encoding_is_read(read, bucket):
    client, (name, _, prefix) = boto3.client("s3"), bucket.removeprefix("s3://").partition("/")
    for key in ("a.csv", "a.csv.gz"):
        client.put_object(
            Bucket=name, Key=f"{prefix}/{key}", Body=gzip.compress(b"text\nab c\n"), ContentEncoding="gzip"
        )
    assert read(f"{bucket}/a.csv")["texts"] == ["ab c"]
    assert read(f"{bucket}/a.csv.gz")["texts"] == ["ab c"]

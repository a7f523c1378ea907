"""What a bucket does when its server is busy, silent or far, and how it signs and spells its requests."""

import json
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from unittest import mock

import pytest
import trustme
from botocore.exceptions import ClientError

from actstore.errors import StorageError
from actstore.storage.clouds import google_opener, s3_opener
from actstore.storage.objects import Request
from actstore.storage.opening import open_storage
from tests.store.fake_s3 import fake_s3
from tests.store.made_up import put, random_rows

SLOW_DOWN = 503, b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


@pytest.fixture
def storage():
    return open_storage(f"s3://bucket/{uuid.uuid4().hex}")


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Writes the AWS configuration, and leaves no other credentials to find."""

    def write(settings):
        (tmp_path / "config").write_text(f"[default]\n{settings}\n")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
            monkeypatch.delenv(name, raising=False)

    return write


@pytest.mark.slow
def test_a_request_is_sent_again_for_as_long_as_the_server_asks_to_slow_down(storage, monkeypatch):
    with fake_s3(monkeypatch, lambda _: SLOW_DOWN if len(requests) < 7 else (200, b"ok")) as requests:
        assert storage.read("key") == b"ok"
    monkeypatch.setattr("actstore.storage.bucket.BUSY_SECONDS", 0)
    with fake_s3(monkeypatch, lambda _: SLOW_DOWN), pytest.raises(StorageError, match="Reduce your request rate"):
        open_storage(f"{storage.location}-2").read("key")


@pytest.mark.slow
def test_a_silent_server_gives_a_note_and_then_an_error(storage, monkeypatch):
    ended, shorter = threading.Event(), "import actstore.storage.bucket as b; b.NOTE_SECONDS = 0.5"
    with fake_s3(monkeypatch, lambda _: ended.wait()):
        program = f"{shorter}; b.STALL_SECONDS = 1; import actstore.__main__"
        command = [sys.executable, "-c", program, "info", storage.location]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        ended.set()
    note, error = done.stderr.splitlines()
    assert note.startswith(f"Still waiting for {storage.location}")
    assert (done.returncode, "its server has sent nothing for" in error) == (1, True)


@pytest.mark.slow
def test_many_reads_are_in_flight_at_once_and_come_back_in_order(storage, monkeypatch):
    together = threading.Event()

    def answer(request):
        if len(requests) >= 64:  # none has been answered yet
            together.set()
        assert together.wait(10)
        return 200, request.path.rpartition("/")[2].encode()

    with fake_s3(monkeypatch, answer) as requests:
        assert list(storage.read_many(Request(str(n)) for n in range(192))) == [b"%d" % n for n in range(192)]


def test_a_key_is_percent_encoded_as_amazon_wants_it(storage, monkeypatch):
    with fake_s3(monkeypatch, lambda _: (200, b"")) as requests:
        storage.read("a b+c#d?e%é")
    assert requests[0].path.endswith("/a%20b%2Bc%23d%3Fe%25%C3%A9")


def test_a_store_may_have_any_characters_in_its_prefix(bucket):
    values = random_rows(5)
    assert (put(f"{bucket}/a b+c#d?e", values, name="é").to_numpy() == values).all()
    assert "a b+c#d?e/catalog/é/dataset.json" in open_storage(bucket).keys("")


@pytest.mark.parametrize("size", [0, 1, 33, 100_001])
def test_an_objects_size_is_known(place, size):
    storage = open_storage(place)
    storage.write("key", bytes(size))
    assert (storage.size("key"), storage.size("absent")) == (size, None)


def test_a_request_that_timed_out_is_sent_again_and_one_that_the_server_lacks_is_explained(storage, monkeypatch):
    timeout = 400, b"<Error><Code>RequestTimeout</Code><Message>Idle.</Message></Error>"
    with fake_s3(monkeypatch, lambda _: timeout if len(requests) < 3 else (200, b"ok")) as requests:
        assert storage.read("key") == b"ok"
    with (
        fake_s3(monkeypatch, lambda request: (501 if request.command == "PUT" else 404, b"")) as requests,
        pytest.raises(StorageError, match="conditional writes"),
    ):
        open_storage(f"{storage.location}-2").create("key", b"1")
    assert [request.command for request in requests] == ["GET", "PUT"]


def test_the_time_for_a_busy_server_counts_from_its_first_refusal(storage, monkeypatch):
    def answer(_):
        time.sleep(1.2 * (len(requests) == 1))
        return SLOW_DOWN if len(requests) == 1 else (200, b"ok")

    monkeypatch.setattr("actstore.storage.bucket.BUSY_SECONDS", 1)
    with fake_s3(monkeypatch, answer) as requests:
        assert storage.read("key") == b"ok"


def test_a_long_listing_and_a_large_object_go_in_pieces(bucket, monkeypatch):
    monkeypatch.setattr("actstore.storage.bucket._PAGE", 3)
    monkeypatch.setattr("actstore.storage.bucket._PART_BYTES", 80 << 20)
    storage = open_storage(bucket)
    for number in range(7):
        storage.write(f"a/{number}", b"1")
    storage.write("ab", bytes(81 << 20))
    assert storage.keys("a/") == list("0123456")
    storage.delete("a/")
    assert (storage.keys(""), storage.size("ab")) == (["ab"], 81 << 20)


def test_the_users_region_is_not_taken_for_the_buckets(monkeypatch, profile):
    profile("region = eu-west-1\naws_access_key_id = KEY\naws_secret_access_key = s")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    moved = {"Error": {}, "ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "ap-south-1"}}}
    with mock.patch("botocore.client.BaseClient._make_api_call", side_effect=ClientError(moved, "HeadBucket")):
        config = s3_opener("bucket")(client_options={}, retry_config=None).config
    assert (config["region"], config["endpoint"]) == ("ap-south-1", "https://s3.ap-south-1.amazonaws.com")


def test_a_profile_gives_its_endpoint_and_its_region_with_its_keys(storage, monkeypatch, profile):
    with fake_s3(monkeypatch, lambda _: (200, b"ok")) as requests:
        keys = "aws_access_key_id = KEY\naws_secret_access_key = s"
        profile(f"endpoint_url = {os.environ['AWS_ENDPOINT_URL_S3']}\nregion = moon-1\n{keys}")
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
            monkeypatch.delenv(name, raising=False)
        with mock.patch("actstore.storage.clouds._region_of", side_effect=AssertionError("It would ask Amazon.")):
            assert storage.read("key") == b"ok"
    assert re.search(r"Credential=KEY/\d+/moon-1/s3", requests[0].headers["Authorization"])


def test_a_server_is_trusted_only_by_the_bundle_that_aws_is_given(storage, monkeypatch, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "bundle.pem")
    with fake_s3(monkeypatch, lambda _: (200, b"ok"), authority.issue_cert("127.0.0.1")):
        with pytest.raises(StorageError):
            storage.read("key")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle.pem"))
        assert storage.read("key") == b"ok"


def test_federated_google_credentials_sign_requests_and_broken_ones_are_refused(monkeypatch, tmp_path):
    def answer(request):
        token = {"access_token": "FEDERATED", "expires_in": 3600}
        return 200, json.dumps(token).encode() if request.command == "POST" else b"ok"

    with fake_s3(monkeypatch, answer) as requests:
        server = os.environ["AWS_ENDPOINT_URL_S3"]
        (tmp_path / "subject").write_text("who")
        account = {"type": "external_account", "audience": "a", "subject_token_type": "t", "token_url": server}
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
        (tmp_path / "account.json").write_text("{}")
        with pytest.raises(StorageError, match="Google credentials"):
            google_opener("bucket")
        source = {"credential_source": {"file": str(tmp_path / "subject")}}
        (tmp_path / "account.json").write_text(json.dumps(account | source))
        objects = google_opener("bucket")(base_url=server, client_options={"allow_http": True})
        assert objects.get("key").bytes() == b"ok"
    assert requests[-1].headers["Authorization"] == "Bearer FEDERATED"


def test_a_single_sign_on_profile_signs_requests(storage, monkeypatch, profile, tmp_path):
    import hashlib

    role = {"accessKeyId": "FROMSSO", "secretAccessKey": "s", "sessionToken": "session", "expiration": 4102444800000}

    def answer(request):
        return 200, json.dumps({"roleCredentials": role}).encode() if "federation" in request.path else b"ok"

    with fake_s3(monkeypatch, answer) as requests:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", os.environ["AWS_ENDPOINT_URL_S3"])
        profile("sso_start_url = start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = reader")
        login = tmp_path / ".aws/sso/cache" / f"{hashlib.sha1(b'start').hexdigest()}.json"
        monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(login.parent))
        with pytest.raises(StorageError, match="aws sso login"):
            storage.read("key")
        login.parent.mkdir(parents=True)
        login.write_text(json.dumps({"accessToken": "t", "expiresAt": "2100-01-01T00:00:00Z"}))
        assert storage.read("key") == b"ok"
    assert "Credential=FROMSSO/" in requests[-1].headers["Authorization"]
    assert requests[-1].headers["x-amz-security-token"] == "session"


def test_credentials_that_appear_after_a_refusal_are_used(storage, monkeypatch, profile):
    with fake_s3(monkeypatch, lambda request: (200, b"ok") if request.headers["Authorization"] else (403, b"")) as seen:
        profile("")
        with pytest.raises(StorageError, match="credentials"):
            storage.read("key")
        profile("aws_access_key_id = LATER\naws_secret_access_key = s")
        assert storage.read("key") == b"ok"
    assert "x-amz-security-token" not in seen[-1].headers

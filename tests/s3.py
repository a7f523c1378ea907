"""A real S3 server on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

BUCKET = "tests"
_SERVICES = ("master", "volume", "filer", "s3")


@pytest.hookimpl(tryfirst=True)  # before `-m` picks by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_environment" in item.fixturenames:
            item.add_marker("s3")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def becomes_writable(environment, is_running=lambda: True):
    """Wait for the server, and make the bucket."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    client = boto3.client(
        "s3",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        region_name=environment["AWS_REGION"],
        aws_access_key_id=environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=environment["AWS_SECRET_ACCESS_KEY"],
        config=Config(retries={"max_attempts": 0}, proxies={}, read_timeout=20),
    )
    deadline = time.monotonic() + 120
    while is_running() and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            for key in ("first", "second"):  # after its first write it warms up for 15 seconds
                client.put_object(Bucket=BUCKET, Key=key, Body=b"ready")
            return True
        time.sleep(0.2)
    return False


def find_weed():
    weed = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[1] / ".tools/seaweedfs/bin")
    if weed is None:
        pytest.skip("needs SeaweedFS: micromamba create -p .tools/seaweedfs -c conda-forge seaweedfs")
    return weed


def prepare_server(weed, folder, host):
    """The command that starts SeaweedFS in `folder`, and the environment variables that lead to it alone."""
    flags = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    endpoint = f"http://{host}:{ports['-s3.port']}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    keys = {"accessKey": environment["AWS_ACCESS_KEY_ID"], "secretKey": environment["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = [
        *(weed, "server", "-s3", "-dir=.", "-s3.config=s3.json", f"-ip={host}", f"-ip.bind={host}"),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.minFreeSpace=0"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    return command, environment


@contextlib.contextmanager
def seaweedfs(folder):
    """Starts SeaweedFS with the bucket `tests`, and gives the environment variables that lead to it alone."""
    command, environment = prepare_server(find_weed(), folder, "127.0.0.1")
    private = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=private, stdout=log, stderr=log)
    try:
        if not becomes_writable(environment, lambda: server.poll() is None):
            pytest.fail(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
        yield environment
    finally:
        server.kill()
        server.wait()
        for service in _SERVICES:  # it has no option for where these go
            port = next(word for word in command[1:] if word.startswith(f"-{service}.port.grpc=")).partition("=")[2]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_environment(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    """The URL of an empty prefix, with the environment set to reach it."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

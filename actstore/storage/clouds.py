"""Reaching a bucket as its cloud's own command line would: with the same endpoint, region and credentials."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actstore.errors import StorageError

_VALID = datetime.timedelta(minutes=8)  # botocore renews credentials at least ten minutes before they expire
_PLAIN_AWS = re.compile(r"https://s3(-fips)?(\.[\w.-]+)?\.amazonaws\.com(\.cn)?")

Opener = Callable[..., Any]  # takes obstore's client_options and retry_config, and gives its store


def s3_opener(bucket: str) -> Opener:
    import botocore.config
    import botocore.exceptions
    import botocore.session
    from obstore.store import S3Store

    try:
        session = botocore.session.Session()
        credentials = session.get_credentials()
        if credentials is not None:
            credentials.get_frozen_credentials()
        config = botocore.config.Config(signature_version=None if credentials else botocore.UNSIGNED)
        client = session.create_client("s3", config=config)
        if _PLAIN_AWS.fullmatch(client.meta.endpoint_url):  # the user's region need not be the bucket's
            client = session.create_client("s3", _region_of(client, bucket), config=config)
        bundle = session.get_config_variable("ca_bundle")
        trust = {"root_certificate": Path(bundle).expanduser().read_bytes()} if bundle else {}
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, OSError, ValueError) as error:
        raise StorageError(
            f"Cannot set up access to s3://{bucket}: {str(error).rstrip('.'):.300}. Check AWS_PROFILE and its "
            "settings, or log in again with `aws sso login`."
        ) from None
    settings: dict[str, Any] = {"endpoint": client.meta.endpoint_url.rstrip("/"), "region": client.meta.region_name}
    if (client.meta.config.s3 or {}).get("addressing_style") == "virtual":
        settings["endpoint"] = settings["endpoint"].replace("://", f"://{bucket}.", 1)
        settings["virtual_hosted_style_request"] = True
    if credentials is None:  # a public bucket needs none
        settings["skip_signature"] = True
    else:
        settings["credential_provider"] = functools.partial(_current, credentials)

    def open_store(client_options: Any, retry_config: Any) -> S3Store:
        options = {**client_options, **trust, "allow_http": True}
        return S3Store(bucket, **settings, client_options=options, retry_config=retry_config)  # type: ignore[arg-type]

    return open_store


def _region_of(client: Any, bucket: str) -> str | None:
    """Amazon names it in a header, even when it refuses the request."""
    try:
        answer = client.head_bucket(Bucket=bucket)
    except client.exceptions.ClientError as error:
        answer = error.response
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region


def _current(credentials: Any) -> dict[str, Any]:
    frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.datetime.now(datetime.UTC) + _VALID,
    }


def google_opener(bucket: str) -> Opener:
    """Google's own library finds the credentials, so federated and impersonated ones work too."""
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider
    from obstore.store import GCSStore

    try:
        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])
    except google.auth.exceptions.GoogleAuthError as error:
        if "were not found" in str(error):  # a public bucket needs none
            return functools.partial(GCSStore, bucket, skip_signature=True)
        raise StorageError(
            f"Cannot get Google credentials: {str(error).rstrip('.'):.300}. Check GOOGLE_APPLICATION_CREDENTIALS, "
            "or log in again with `gcloud auth application-default login`."
        ) from None
    return functools.partial(GCSStore, bucket, credential_provider=GoogleCredentialProvider(credentials))

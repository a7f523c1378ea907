"""AWS credentials for tensorstore, from wherever the AWS command line would find them.

tensorstore's own search knows no single sign-on, and keeps going without credentials for good once it has found none.
So botocore finds them, and tensorstore fetches them from this process, as a container does from its host. Nothing is
written to a disk, and credentials that expire are renewed.
"""

import datetime
import functools
import json
import os
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from actstore.errors import StorageError

_VALID = datetime.timedelta(minutes=8)  # botocore renews credentials at least ten minutes before they expire

_offered: dict[str, Any] = {}  # botocore's credentials, by the secret that fetches them


def aws_credentials() -> dict[str, Any]:
    """The `aws_credentials` of a tensorstore spec."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return {"type": "environment"}
    import botocore.exceptions
    import botocore.session

    try:
        credentials = botocore.session.Session().get_credentials()
        if credentials is None:  # a public bucket needs none
            return {"type": "anonymous"}
        credentials.get_frozen_credentials()
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise StorageError(
            f"Cannot get AWS credentials: {str(error).rstrip('.'):.300}. Check AWS_PROFILE, or log in again with "
            "`aws sso login`."
        ) from None
    _offered[secret := secrets.token_hex(32)] = credentials
    return {"type": "ecs", "endpoint": f"http://127.0.0.1:{_port()}/{secret}"}


@functools.cache
def _port() -> int:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if (credentials := _offered.get(self.path.strip("/"))) is None:
            return self.send_error(403)
        current, expiry = credentials.get_frozen_credentials(), datetime.datetime.now(datetime.UTC) + _VALID
        fields = {
            "AccessKeyId": current.access_key,
            "SecretAccessKey": current.secret_key,
            "Token": current.token or "",
        }
        body = json.dumps({**fields, "Expiration": expiry.strftime("%Y-%m-%dT%H:%M:%SZ")}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        return None

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not worth a line on stderr."""

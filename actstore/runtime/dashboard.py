"""A client of the Ray Jobs API, whose failures are short messages."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray
import requests
from ray.job_submission import JobSubmissionClient

from actstore.errors import ClusterError
from actstore.runtime import ray_internals
from actstore.runtime.addresses import knock
from actstore.runtime.environment import environment
from actstore.runtime.session import ray_session, token, wrong_token

_PORT = 8265


@contextmanager
def jobs_client(address: str | None) -> Iterator[JobSubmissionClient]:
    """For a dashboard's address or, on one of the cluster's nodes, the head's own or 'auto'."""
    given = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    url = _dashboard_url(given or f"http://127.0.0.1:{_PORT}")
    logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.WARNING)
    try:
        with token({}):
            with environment({"RAY_API_SERVER_ADDRESS": url}):  # else RAY_ADDRESS would win over the argument
                client = ray_internals.jobs_client_with_timeouts(url)
            yield client
    except ray.exceptions.AuthenticationError:
        raise wrong_token(url) from None
    except BrokenPipeError:
        raise
    except (ConnectionError, requests.RequestException, RuntimeError) as error:
        reason = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise ClusterError(
            f"The request to {url} failed: {reason:.200}. Check that it is a Ray dashboard, and still running."
        ) from None


def _dashboard_url(address: str) -> str:
    if address != "auto" and not (listener := knock(address, _PORT)).is_head:
        return address.rstrip("/") if "://" in address else f"http://{listener.address}"
    with ray_session(None, address if address == "auto" else listener.address):
        if not (dashboard := ray_internals.dashboard_address()):
            raise ClusterError(f"The Ray at {address} has no dashboard to take jobs. Use `job run --address`.")
    return f"http://{dashboard}"

"""This process's connection to Ray: to a private one, or to the user's cluster."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from actstore.errors import ClusterError, first_line, flag
from actstore.runtime import ray_internals
from actstore.runtime.addresses import is_same_head, knock
from actstore.runtime.environment import environment
from actstore.runtime.head import is_running
from actstore.runtime.private import NO_REPORTS, private_ray
from actstore.runtime.signals import sigterm_handler_kept

_HEAD_PORT = 6379
_TOKEN_ADVICE = "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its head."

private_workers: ContextVar[int | None] = ContextVar("private_workers", default=None)  # while there is such a Ray
_vital: dict[str, psutil.Process] = {}  # the processes on this machine without which the connection is lost


@contextmanager
def ray_session(workers: int | None, address: str | None) -> Iterator[None]:
    """Be connected to Ray, if either is given. A connection that is already open is used, and left open."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    with ExitStack() as stack:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            if address not in (None, "auto"):
                _require_connected_to(address)
        elif address is not None:
            _join(stack, address)
        elif workers is not None:
            private = stack.enter_context(private_ray(workers))
            stack.callback(private_workers.reset, private_workers.set(workers))
            # Workers need the real HOME for the model cache and for cloud credentials.
            options = {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
            _join(stack, private.address, private.credentials, **options, **ray_internals.private_driver_options())
        yield


def require_local_ray_alive() -> None:
    """Call it often while waiting for Ray, which would take some seconds to notice, and then abort this process."""
    for name, process in _vital.items():
        if not is_running(process):
            raise ClusterError(
                f"Ray's {name} process on this machine has ended, perhaps because memory ran out. What was finished "
                f"is kept. To resume, {'' if private_workers.get() else 'start Ray and '}run the same command again."
            )


def wrong_token(address: str) -> ClusterError:
    return ClusterError(f"The Ray at {address} wants its token, but the token is missing or wrong. {_TOKEN_ADVICE}")


def _require_connected_to(address: str) -> None:
    import ray

    if address.startswith("ray://") and ray_internals.is_ray_client():
        return  # a Ray Client does not tell which address it was given
    connected = str(ray.get_runtime_context().gcs_address)
    if not is_same_head(address, connected, _HEAD_PORT):
        raise ClusterError(
            f"{flag('address')} is {address}, but this process is already connected to the Ray at {connected}. "
            "Call ray.shutdown() first, or give that address."
        )


def _join(stack: ExitStack, address: str, credentials: Mapping[str, str] | None = None, **options: Any) -> None:
    if address != "auto":
        listener = knock(address, _HEAD_PORT)
        if not listener.is_head:
            raise ClusterError(
                f"{address} is not the port of a Ray head. Give HOST:6379, or send a job to this dashboard "
                "with `actstore job submit`."
            )
        address = listener.address
        if listener.is_loopback:
            stack.enter_context(ray_internals.loopback_addresses())
    stack.enter_context(environment(NO_REPORTS))
    stack.enter_context(ray_internals.quiet_driver())
    stack.enter_context(ray_internals.lost_links_noticed())
    stack.enter_context(token(credentials or {}))
    import ray

    stack.callback(ray.shutdown)
    try:
        with sigterm_handler_kept():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        raise wrong_token(address) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        if str(error).startswith("Version mismatch"):
            raise ClusterError(
                f"Cannot join the Ray at {address}. {' '.join(str(error).split()):.400}. Install the cluster's "
                "versions of Ray and Python here, or use `actstore job submit`."
            ) from None
        reason = first_line(error)
        raise ClusterError(
            f"Cannot join the Ray at {address}: {reason:.300}. Run this on one of its nodes, or use `job submit`."
        ) from None
    _vital.update(ray_internals.local_services())
    stack.callback(_vital.clear)


@contextmanager
def token(credentials: Mapping[str, str]) -> Iterator[None]:
    """Have Ray use this token, or else the user's own, and forget it afterwards."""
    file = None if credentials or os.environ.get("RAY_AUTH_TOKEN") else os.environ.get("RAY_AUTH_TOKEN_PATH")
    if file and not (os.access(file, os.R_OK) and Path(file).stat().st_size):  # Ray would abort the process
        raise ClusterError(f"RAY_AUTH_TOKEN_PATH names {file}, which is empty or cannot be read. {_TOKEN_ADVICE}")
    try:
        with environment(credentials):
            ray_internals.reread_token()
            yield
    finally:
        ray_internals.reread_token()

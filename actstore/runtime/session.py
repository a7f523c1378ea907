"""This process's connection to Ray: to a private one, or to the user's cluster."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from actstore.errors import ClusterError
from actstore.runtime import ray_internals
from actstore.runtime.addresses import knock
from actstore.runtime.environment import environment
from actstore.runtime.private import NO_REPORTS, private_ray

_TOKEN_ADVICE = "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its head."

private_workers: ContextVar[int | None] = ContextVar("private_workers", default=None)  # while there is such a Ray


@contextmanager
def ray_session(workers: int | None, address: str | None) -> Iterator[None]:
    """Be connected to Ray, if either is given. A connection that is already open is used, and left open."""
    with ExitStack() as stack:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            pass
        elif address is not None:
            _join(stack, os.environ.get("RAY_ADDRESS", address) if address == "auto" else address)
        elif workers is not None:
            private = stack.enter_context(private_ray(workers))
            stack.callback(private_workers.reset, private_workers.set(workers))
            # Workers need the real HOME for the model cache and for cloud credentials.
            home = {"env_vars": {"HOME": str(Path.home())}}
            _join(
                stack, private.address, private.credentials, runtime_env=home, **ray_internals.private_driver_options()
            )
        yield


def wrong_token(address: str) -> ClusterError:
    return ClusterError(f"The Ray at {address} wants its token, and got none or another. {_TOKEN_ADVICE}")


def _join(stack: ExitStack, address: str, credentials: Mapping[str, str] | None = None, **options: Any) -> None:
    if address != "auto":
        listener = knock(address, 6379)
        if not listener.is_head:
            raise ClusterError(
                f"{address} is not the port of a Ray head. Give HOST:6379; a dashboard takes `actstore job submit`."
            )
        address = listener.address
        if listener.is_loopback:
            stack.enter_context(ray_internals.loopback_addresses())
    stack.enter_context(environment(NO_REPORTS))
    stack.enter_context(token(credentials or {}))
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError:
        raise wrong_token(address) from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ClusterError(
            f"Cannot join the Ray at {address}: {reason:.300}. Run this on one of its nodes, or use `job submit`."
        ) from None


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

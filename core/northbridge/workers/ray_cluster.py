"""Joins the Ray cluster at RAY_ADDRESS, or starts a private one on this machine."""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

from northbridge.errors import NorthbridgeError

_OBJECT_STORE_BYTES = 80 * 2**20
"""Near Ray's minimum: no tensor passes through it."""

_lock = threading.Lock()
_users = 0
_started_here = False
_ours = False


def joins_cluster() -> bool:
    return not _started_here and os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextlib.contextmanager
def connected() -> Iterator[Any]:
    """Gives the `ray` module. Engines in one process share its one connection."""
    global _users, _ours, _started_here
    with _lock:
        ray = _import_ray()
        if not ray.is_initialized():
            _started_here = not joins_cluster()
            _initialize(ray)
            _ours = True
        _users += 1
    try:
        yield ray
    finally:
        with _lock:
            _users -= 1
            if _ours and not _users:
                ray.shutdown()
                _ours = _started_here = False


def without_dashboard() -> contextlib.AbstractContextManager[Any]:
    """Even with the dashboard and usage statistics off, Ray starts their process, which asks the
    cloud's metadata service where it is. No setting prevents that."""
    return mock.patch("ray._private.services.start_api_server", return_value=("", None))


def _import_ray() -> Any:
    if not joins_cluster():
        # Ray reads these as it is imported. The first keeps it to loopback, despite its name.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Ray unpickles what it is sent, so other users of this machine must be kept out.
        if "RAY_AUTH_MODE" not in os.environ:
            os.environ["RAY_AUTH_MODE"] = "token"
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        import ray
    except ImportError as error:
        raise NorthbridgeError(
            f"--distributed-executor-backend ray needs Ray: {error}.",
            "Install northbridge[ray], or use --distributed-executor-backend mp on one machine.",
        ) from None
    return ray


def _initialize(ray: Any) -> None:
    outcome: Future[None] = Future()
    quietly = {"logging_level": logging.ERROR}

    def initialize_and_stay() -> None:
        try:
            if _started_here:
                with (
                    without_dashboard(),
                    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                ):
                    ray.init("local", object_store_memory=_OBJECT_STORE_BYTES, **quietly)
            else:
                ray.init(os.environ["RAY_ADDRESS"], **quietly)
        except Exception as error:
            outcome.set_exception(error)
            return
        outcome.set_result(None)
        threading.Event().wait()

    # Off the main thread Ray leaves SIGTERM alone. Its processes die with the thread they are from.
    threading.Thread(target=initialize_and_stay, name="northbridge-ray", daemon=True).start()
    try:
        outcome.result(timeout=120)
    except Exception as error:
        reason = (str(error).strip() or "no answer").splitlines()[0]
        if _started_here:
            raise NorthbridgeError(
                f"Ray did not start: {reason}", "Use --distributed-executor-backend mp."
            ) from None
        raise NorthbridgeError(
            f"Cannot join the Ray cluster at {os.environ['RAY_ADDRESS']}: {reason}",
            "Check it with `ray status`, or unset RAY_ADDRESS to run on this machine alone.",
        ) from None

"""`northbridge serve`: opens the port, starts the engine, and serves until told to stop."""

import contextlib
import gc
import logging
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from northbridge.chat.template import check_template
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError
from northbridge.server.listener import check_tls, listen, reserve, url
from northbridge.server.settings import ServerConfig, served_names

if TYPE_CHECKING:
    from northbridge.server.http import HttpServer

logger = logging.getLogger(__name__)

_SIGNAL_SECONDS = 0.2
"""A signal that lands on another thread is handled only once this one wakes."""


def serve(engine_config: EngineConfig, server_config: ServerConfig) -> int:
    """Returns the exit code. A start that fails raises NorthbridgeError."""
    if not all(key.strip() for key in server_config.api_key):
        raise NorthbridgeError("An API key is empty.", "Give --api-key a value, or leave it out.")
    served_names(engine_config, server_config)  # A clash is refused before the model loads.
    check_tls(server_config)
    check_template(engine_config.chat_template)
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(reserve(server_config))
        if server_config.uds:
            cleanup.callback(Path(server_config.uds).unlink, missing_ok=True)
        listen(listener)
        address = url(listener, server_config)
        logger.info("Listening on %s. /health says when the model is ready.", address)
        # Until there is something to drain, SIGTERM unwinds the start.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        # A thread waits this long for the interpreter each time that another holds it.
        sys.setswitchinterval(0.001)

        from northbridge.server.http import HttpServer

        server = HttpServer(server_config, _ranks(engine_config))
        thread = threading.Thread(target=server.run, args=(listener,), name="http", daemon=True)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(server.stop)

        from northbridge.engine.engine import Engine
        from northbridge.pooled import check_pooling_template

        engine = Engine(
            engine_config,
            meanwhile=lambda: import_module("northbridge.server.app"),
            on_phase=server.status.enter,
        )
        cleanup.callback(engine.close)
        check_pooling_template(engine)
        # Else each full collection walks all of torch and transformers, and every stream stutters.
        gc.collect()
        gc.freeze()
        _drain_on_signals(server)
        service = server.attach(engine)
        if engine.tokenizer and not engine.plan.pooling:
            logger.info("%s", service.chat.describe())
        logger.info("Serving %s on %s", service.name, address)
        while thread.is_alive():
            thread.join(_SIGNAL_SECONDS)
        return 0 if server.status.phase == "draining" else 1


def _ranks(config: EngineConfig) -> int:
    return config.tensor_parallel_size * config.pipeline_parallel_size * config.data_parallel_size


def _drain_on_signals(server: "HttpServer") -> None:
    def drain(number: int, frame: FrameType | None) -> None:
        server.drain(impatient=server.status.draining and number == signal.SIGINT)

    signal.signal(signal.SIGTERM, drain)
    signal.signal(signal.SIGINT, drain)

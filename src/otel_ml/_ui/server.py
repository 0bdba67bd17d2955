"""Listening, until interrupted."""

import contextlib
import errno
import gc
import os
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from otel_ml._base.errors import ConfigError

DEFAULT_PORT = 8417
_REQUEST_BYTES = 1 << 20  # A request names every selected trial.


def listen(host: str, port: int | None) -> socket.socket:
    """Without a `port`: the usual one, or any other if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE and port is None:
            return listen(host, 0)
        fix = "--port" if code in (errno.EADDRINUSE, errno.EACCES) else "--host"
        why = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot listen on {host}: {why}. Choose another {fix}.") from None


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


class _QuittingServer(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        """Python would wait for each request's thread, which may read S3 for minutes.

        Nothing is lost by not waiting: requests only read, and the cache survives a kill.
        """
        if sig != signal.SIGINT:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
        os._exit(0)


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until a signal ends the process. After Ctrl-C its exit code is 0."""
    # Accepted sockets inherit this. Without it each small answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        h11_max_incomplete_event_size=_REQUEST_BYTES,
    )
    gc.freeze()  # Reading thousands of trials sets off collections, which need not visit modules.
    with contextlib.suppress(KeyboardInterrupt):  # Before the server has taken over the signal.
        _QuittingServer(config).run([listener])

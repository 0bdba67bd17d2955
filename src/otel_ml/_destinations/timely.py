"""One time limit for a whole HTTP reply.

urllib3's timeout holds for each read from the socket, so a reply that trickles in never meets it.
"""

import functools
import http.client
import io
import socket
import time
from typing import Any

# Past the limit, what has already arrived is still read: this thread may have lacked the GIL.
LAST_READ_S = 0.001


def limit_replies(pool_classes: dict[str, Any]) -> None:
    """Change a PoolManager's `pool_classes_by_scheme`, so that its read timeout is for a reply."""
    pool_classes.update({scheme: _limited(pool) for scheme, pool in pool_classes.items()})


@functools.cache
def _limited(pool: Any) -> type:
    plain = pool.ConnectionCls
    connection = type(plain.__name__, (plain,), {"response_class": _Reply})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


class _Reply(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        # Where pyOpenSSL has been put into urllib3, its socket does not tell its timeout.
        if hasattr(sock, "gettimeout") and (timeout_s := sock.gettimeout()):
            self.fp = io.BufferedReader(_DeadlineStream(sock, self.fp.detach(), timeout_s))


class _DeadlineStream(io.RawIOBase):
    def __init__(self, sock: socket.socket, stream: Any, timeout_s: float) -> None:
        self._sock, self._stream, self._timeout_s = sock, stream, timeout_s
        self._end = time.monotonic() + timeout_s

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._sock.settimeout(max(LAST_READ_S, self._end - time.monotonic()))
        try:
            count: int | None = self._stream.readinto(buffer)
        finally:
            self._sock.settimeout(self._timeout_s)  # A proxy's tunnel goes on to use the socket.
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()

"""`prometheus://HOST:PORT`: serves the latest values at /metrics."""

import contextlib
import socket
import socketserver
import threading
from typing import Any
from urllib.parse import SplitResult

from prometheus_client import CollectorRegistry, MetricsHandler

from otel_ml._base.errors import ConfigError
from otel_ml._base.forks import close_in_children
from otel_ml._base.health import Health
from otel_ml._base.timing import begin_work
from otel_ml._destinations.address import host_and_port
from otel_ml._destinations.latest import LatestValues
from otel_ml._destinations.prometheus.collector import LatestValuesCollector
from otel_ml._ship.destination import Destination

DEFAULT_PORT = 9464
# After this long a scrape stops making way for training: Prometheus gives up after 10 s.
POLITE_S = 4.0


def connect(url: SplitResult, latest: LatestValues) -> Destination:
    if not url.netloc or url.netloc.startswith(":"):
        url = url._replace(netloc=f"127.0.0.1{url.netloc}")
    host, port = host_and_port(url, f"prometheus://127.0.0.1:{DEFAULT_PORT}")
    return Prometheus(host, DEFAULT_PORT if port is None else port, latest)


class Prometheus(Destination):
    signals = ()
    interval_s = 3600.0

    def __init__(self, host: str, port: int, latest: LatestValues) -> None:
        latest.wanted = True
        registry = CollectorRegistry()
        registry.register(LatestValuesCollector(latest))
        try:
            self._server = _ScrapeServer(host, port, registry)
        except OSError as error:
            raise ConfigError(
                f"Cannot serve /metrics on {host}:{port}: {error.strerror}. Choose another port, "
                "or, for several processes on one machine, serve them all with "
                "`otel-ml sync DIR --follow --send-to prometheus://HOST:PORT`."
            ) from None
        port = self._server.server_address[1]
        self.name = f"prometheus://{f'[{host}]' if ':' in host else host}:{port}"
        self._thread = threading.Thread(
            target=self._server.serve_forever, args=(0.1,), name="otel_ml-prometheus", daemon=True
        )

    def start(self, health: Health) -> None:
        self._server.health = health
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._server.shutdown()
        # This frees the port even if native code has forked, and its child holds the socket.
        with contextlib.suppress(OSError):
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.server_close()


class _ScrapeServer(socketserver.ThreadingTCPServer):
    """Not prometheus_client's, which waits for DNS as it starts and prints errors to stderr."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    health: Health

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _ScrapeHandler.factory(registry))
        close_in_children(self.socket)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is not the job's concern."""


class _ScrapeHandler(MetricsHandler):
    server: _ScrapeServer
    timeout = 30

    def do_GET(self) -> None:
        threading.current_thread().name = "otel_ml-scrape"
        # The query is dropped: `name[]` finds nothing in a collector whose names change.
        self.path = self.path.partition("?")[0]
        if self.path.rstrip("/") not in ("", "/metrics"):
            self.send_error(404, "Try /metrics")
            return
        # Always the text format: OpenMetrics reserves endings, as in `cluster_resource_total`.
        del self.headers["Accept"]
        begin_work(polite_s=POLITE_S)
        try:
            super().do_GET()
        except (ConnectionError, TimeoutError):
            return
        except Exception as error:
            message = f"Rendering /metrics failed: {type(error).__name__}: {error}"
            self.server.health.fail("scrape", message, bug=error)
            self.send_error(500, "The job's log says why")
        else:
            self.server.health.mark_over("scrape")

"""`prometheus://HOST:PORT`: serves the latest values at /metrics."""

import dataclasses
import gzip
import socket
import socketserver
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import SplitResult

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from otel_ml._base.errors import ConfigError
from otel_ml._base.timing import begin_work, yield_gil
from otel_ml._destinations.address import host_and_port
from otel_ml._destinations.gauges import metrics_data
from otel_ml._destinations.latest import Gauge, LatestValues
from otel_ml._ship.destination import Destination

DEFAULT_PORT = 9464
SERIES_PER_SLICE = 10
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
        try:
            self._server = (_Server6 if ":" in host else _Server)((host, port), _Page(latest))
        except OSError as error:
            raise ConfigError(
                f"Cannot serve /metrics on {host}:{port}: {error.strerror}. Choose another port, "
                "or, for several processes on one machine, serve them all with "
                "`otel-ml sync DIR --follow --send-to prometheus://HOST:PORT`."
            ) from None
        port = self._server.server_address[1]
        self.name = f"prometheus://{f'[{host}]' if ':' in host else host}:{port}"
        threading.Thread(
            target=self._server.serve_forever, args=(0.1,), name="otel_ml-prometheus", daemon=True
        ).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Page(PrometheusMetricReader):
    """OTel's exporter, given a few series at a time so that a scrape does not hold the GIL."""

    def __init__(self, latest: LatestValues) -> None:
        self._latest, self._families = latest, CollectorRegistry()
        self._one_scrape = threading.Lock()  # The exporter takes its data through one queue.
        super().__init__(
            disable_target_info=True, scope_info_enabled=False, registry=self._families
        )

    def collect(self, timeout_millis: float = 0) -> None:  # type: ignore[misc]
        """There is no provider to ask: `_text` has handed the data over."""

    def render(self) -> bytes:
        parts = []
        begin_work(polite_s=POLITE_S)
        with self._one_scrape:
            for part in self._parts():
                parts.append(part)
                yield_gil()
        return b"".join(parts)

    def _parts(self) -> Iterator[bytes]:
        by_name: dict[str, list[Gauge]] = {}
        for gauge in self._latest.gauges():
            by_name.setdefault(gauge.name, []).append(gauge)
            yield b""
        while by_name:
            _, family = by_name.popitem()
            headed = False
            while family:
                text = self._text(family[-SERIES_PER_SLICE:])
                del family[-SERIES_PER_SLICE:]
                # HELP and TYPE, the first two lines, may stand only once.
                yield text.split(b"\n", 2)[2] if headed else text
                headed = True

    def _text(self, gauges: list[Gauge]) -> bytes:
        # One origin, as the exporter takes a family's label names from its first resource.
        same = [gauge._replace(origin=gauges[0].origin) for gauge in gauges]
        data = metrics_data(same, self._latest.start_ns)
        metrics = data.resource_metrics[0].scope_metrics[0].metrics
        if metrics[0].unit == "1":
            # The Collector gives fractions this suffix, and dashboards must work with both.
            named = dataclasses.replace(metrics[0], name=f"{metrics[0].name}.ratio")
            metrics[0] = named  # type: ignore[index]
        self._receive_metrics(data)
        return generate_latest(self._families)


class _Server(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which looks up the host's full name and so can wait for DNS."""

    allow_reuse_address = daemon_threads = True
    block_on_close = False

    def __init__(self, address: tuple[str, int], page: _Page) -> None:
        self.page = page
        super().__init__(address, _Scrape)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is not the job's concern."""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Scrape(BaseHTTPRequestHandler):
    timeout = 30
    server: _Server

    def do_GET(self) -> None:
        threading.current_thread().name = "otel_ml-scrape"
        if self.path.partition("?")[0].rstrip("/") not in ("", "/metrics"):
            self.send_error(404, "Try /metrics")
            return
        body = self.server.page.render()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass

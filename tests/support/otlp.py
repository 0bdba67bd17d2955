"""OTLP receivers on loopback that keep each request as a file, and misbehave on demand.

`replies` is consumed by requests for logs: an int is a status, a tuple is (status, headers, body),
and "hang", "drop", "reset" and "garbage" are what they say. "trickle" is a 200 that comes a byte
at a time, and "lost" one that never comes although the data is kept. `otherwise` answers once
`replies` is empty.
"""

import gzip
import http.server
import itertools
import socket
import socketserver
import ssl
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_numbers = itertools.count()

SLOW_HEADERS = b"HTTP/1.1 200 OK\r\nx-amz-id-2: " + b"x" * 50_000


def _keep(folder, signal, body):
    draft = folder / f"{next(_numbers)}.part"
    draft.write_bytes(body)
    draft.rename(folder / f"{signal}_{time.time_ns()}{next(_numbers)}.binpb")


def _trickle(write, data, stopped):
    for at in range(len(data)):
        write(data[at : at + 1])
        if stopped.wait(0.1):
            return


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, size = self.server, int(self.headers["Content-Length"])
        if len(body := self.rfile.read(size)) < size:
            return
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        signal = self.path.partition("?")[0].rpartition("/")[2]
        server.requests.append((self.path, self.headers, time.monotonic()))
        reply = server.replies.pop(0) if signal == "logs" and server.replies else server.otherwise
        reply = reply(signal, body) if callable(reply) else reply
        if reply in (200, "lost"):
            server.accepted.append((signal, len(body)))
            _keep(server.folder, signal, body)
        if reply == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        if reply == "trickle":
            _trickle(self.wfile.write, SLOW_HEADERS, server.stopped)
        if isinstance(reply, str):
            server.stopped.wait(600 if reply == "hang" else 0)
            self.wfile.write(b"\x00\xffnot http\r\n\r\n" if reply == "garbage" else b"")
            self.close_connection = True
            return
        status, headers, text = reply if isinstance(reply, tuple) else (reply, {}, b"")
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *args):
        pass


class HttpReceiver(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        folder.mkdir(exist_ok=True)
        self.folder, self.replies, self.otherwise, self.requests = folder, [], 200, []
        self.stopped, self.accepted = threading.Event(), []
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def history_bytes(self):
        """Of the logs and traces that were kept, before compression."""
        return sum(size for signal, size in self.accepted if signal != "metrics")

    def handle_error(self, *args):
        """Clients are killed on purpose."""

    def __exit__(self, *exception):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class Trickler(socketserver.ThreadingTCPServer):
    """Answers any connection with `at_once`, and then with `slowly`, a byte at a time."""

    daemon_threads = True

    def __init__(self, at_once, slowly):
        stopped = self.stopped = threading.Event()

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                self.request.recv(1 << 20)
                self.request.sendall(at_once)
                _trickle(self.request.sendall, slowly, stopped)

        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    handle_error, __exit__ = HttpReceiver.handle_error, HttpReceiver.__exit__


class GrpcReceiver:
    """Each of `replies` is a function of the call's context that aborts it or returns bytes."""

    def __init__(self, folder, tls=None):
        import grpc

        folder.mkdir(exist_ok=True)
        self.folder, self.replies, self.metadata = folder, [], []
        self._server = grpc.server(ThreadPoolExecutor(2))
        for signal, service in (("logs", "Logs"), ("traces", "Trace"), ("metrics", "Metrics")):
            name = f"opentelemetry.proto.collector.{service.lower()}.v1.{service}Service"
            export = grpc.unary_unary_rpc_method_handler(self._exporter(signal))
            handler = grpc.method_handlers_generic_handler(name, {"Export": export})
            self._server.add_generic_rpc_handlers([handler])
        if tls:
            pair = tuple(path.read_bytes() for path in reversed(tls))
            port = self._server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self.url = f"grpc{'s' if tls else ''}://127.0.0.1:{port}"
        self._server.start()

    def _exporter(self, signal):
        def export(body, context):
            self.metadata.append(dict(context.invocation_metadata()))
            if signal == "logs" and self.replies:
                return self.replies.pop(0)(context)
            _keep(self.folder, signal, body)
            return b""

        return export

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()

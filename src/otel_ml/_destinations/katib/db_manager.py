"""Katib's DB manager. Its own package pins a protobuf that OTLP cannot use.

    ReportObservationLogRequest  1 trial_name, 2 observation_log
    ObservationLog               1 metric_logs (repeated)
    MetricLog                    1 time_stamp, 2 metric
    Metric                       1 name, 2 value
    GetObservationLogRequest     1 trial_name, 2 metric_name

Every field is text or a message, and those are encoded alike.
"""

from collections.abc import Iterable

import grpc

from otel_ml._base.timing import yield_gil
from otel_ml._destinations.otlp.grpc_transport import CHANNEL_OPTIONS
from otel_ml._ship.destination import Blocked, Rejected, Retry

_SERVICE = "/api.v1.beta1.DBManager"


class DbManager:
    def __init__(self, address: str, trial: str) -> None:
        self._trial = trial.encode(errors="replace")
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)

    def report(self, rows: Iterable[tuple[str, str, str]], timeout_s: float) -> None:
        """Each row is a time, a name and a value."""
        logs = []
        for time, name, value in rows:
            logs.append(_message(_message(time.encode(), _message(name.encode(), value.encode()))))
            yield_gil()
        self._call("ReportObservationLog", _message(self._trial, b"".join(logs)), timeout_s)

    def ping(self, timeout_s: float) -> None:
        self._call("GetObservationLog", _message(self._trial, b"otel_ml.check"), timeout_s)

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: str, request: bytes, timeout_s: float) -> None:
        try:
            self._channel.unary_unary(f"{_SERVICE}/{method}")(request, timeout=timeout_s)
        except grpc.RpcError as error:
            code = error.code().name
            answer = f"gRPC {code} ({(error.details() or '')[:300]})"
            if code in ("UNIMPLEMENTED", "UNAUTHENTICATED", "PERMISSION_DENIED"):
                raise Blocked(f"{answer}. Check that this is Katib's DB manager") from None
            # Trouble with its database comes as UNKNOWN.
            raise (Rejected if code == "INVALID_ARGUMENT" else Retry)(answer) from None
        except ValueError as error:  # The channel was closed under us.
            raise Retry(str(error)) from None


def _message(*fields: bytes) -> bytes:
    """The fields numbered from 1: each is a tag, its length as a varint, and its bytes."""
    encoded = bytearray()
    for number, field in enumerate(fields, 1):
        encoded.append(number << 3 | 2)
        length = len(field)
        while length > 0x7F:
            encoded.append(length & 0x7F | 0x80)
            length >>= 7
        encoded.append(length)
        encoded += field
    return bytes(encoded)

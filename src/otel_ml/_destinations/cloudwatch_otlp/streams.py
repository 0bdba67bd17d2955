"""The streams of a log group. The logs endpoint takes records only for one that exists."""

from typing import Any

from otel_ml._destinations import aws
from otel_ml._ship.destination import Blocked, Busy
from otel_ml._storage.aws import AwsError, explained

CREATE_ACTION = "logs:CreateLogStream"


class NoLogStream(Busy):
    """It, or its group, was deleted after we had made sure of it."""


class LogStreams:
    """The group is never made here: its owner chooses how long it keeps, and so costs."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._known: set[str] = set()

    def headers(self, client: Any, stream: str) -> dict[str, str]:
        """Those that send records to `stream`, which is made if need be. Raises Retry."""
        if stream not in self._known:
            with aws.retry_or_block():
                self._create(client, stream)
            self._known.add(stream)
        return {"x-aws-log-group": self._group, "x-aws-log-stream": stream}

    def forget(self) -> None:
        self._known.clear()

    def _create(self, client: Any, stream: str) -> None:
        try:
            with explained():
                client.create_log_stream(logGroupName=self._group, logStreamName=stream)
        except AwsError as error:
            if error.code == "ResourceNotFoundException":
                raise Blocked(
                    "the log group does not exist. Check the region, or run "
                    f"`aws logs create-log-group --log-group-name {self._group}`"
                ) from None
            if error.code != "ResourceAlreadyExistsException":
                raise

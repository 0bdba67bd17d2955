"""Waits for rich values to reach the disk, at a flush and at the close."""

import threading
from collections.abc import Callable

from otel_ml._base.timing import Deadline
from otel_ml._record.media.inbox import MediaInbox
from otel_ml._record.media.recorder import MediaRecorder

# Of what is left of the deadline once the numbers are on disk. The rest is for sending these too.
MEDIA_SHARE = 0.7


class MediaWaits:
    """`hurry` has the numbers sent meanwhile."""

    def __init__(
        self, inbox: MediaInbox, recorder: MediaRecorder, hurry: Callable[[], None]
    ) -> None:
        self._inbox, self._recorder, self._hurry = inbox, recorder, hurry

    def flush(self, deadline: Deadline, for_devices: Deadline) -> bool:
        """Whether all that was reported before is now on disk."""
        inbox, recorder = self._inbox, self._recorder
        if inbox.waiting:
            self._hurry()
        entered = inbox.entered
        while deadline.wait(recorder.flush(), "histograms, texts, tables and images"):
            if recorder.is_behind or inbox.finished >= entered:
                return not recorder.is_behind
            if for_devices.passed:
                break
            for_devices.wait(threading.Event(), "values from the GPU", at_most_s=0.02)
        return False

    def finish(self, deadline: Deadline, *, least_s: float, device_wait_s: float) -> None:
        """Write what there is time for, count the rest as dropped, and end the recorder."""
        own = Deadline(max(least_s, deadline.remaining_s * MEDIA_SHARE))
        self.flush(own, Deadline(min(device_wait_s, own.remaining_s / 3)))
        self._recorder.give_up()
        self._recorder.stop()
        self._recorder.finished.wait(own.remaining_s)

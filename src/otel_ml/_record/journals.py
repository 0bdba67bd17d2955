"""A writer's two journals, of numbers and of rich values, with the threads that fill them."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from otel_ml._base.timing import Deadline
from otel_ml._model.records import Record
from otel_ml._record.journal import Journal
from otel_ml._record.media.journal import MediaQuota
from otel_ml._record.media.recorder import MediaRecorder
from otel_ml._record.pulse import DestinationStates, Pulse
from otel_ml._record.quota import Quota, Taker
from otel_ml._record.recorder import Recorder
from otel_ml._record.writer import Writer

# Even a deadline of 0 leaves this long to write the end of the run to the disk.
LAST_WRITE_S = 0.4
# Of what is left of the deadline once the numbers are on disk. The rest is for sending these too.
MEDIA_SHARE = 0.7


class Journals:
    """Starts at once. `hurry` has the numbers sent while rich values are awaited."""

    def __init__(
        self,
        writer: Writer,
        folder: Path,
        *,
        max_disk_mb: float,
        takers: Sequence[Taker],
        destinations: Callable[[], DestinationStates],
        tell: Callable[[Record], None],
        each_tick: Callable[[], None],
        hurry: Callable[[], None],
    ) -> None:
        self._writer, self._each_tick, self._hurry = writer, each_tick, hurry
        self._quota = Quota(max_disk_mb * 1e6, takers)
        journal = self.journal = Journal(folder, writer.health, self._quota)
        self.pulse = Pulse(writer, destinations, lambda: journal.generation)
        self._media_quota = MediaQuota(max_disk_mb, takers)
        self._media = MediaRecorder(
            writer.media,
            writer.health,
            experiment=writer.origin.experiment,
            numbers=journal,
            quota=self._media_quota,
            trace_id=writer.known_trace_id,
        )
        self.recorder = Recorder(
            writer, journal, tell=tell, each_tick=self._tick, last_record=self.pulse.late_report
        )

    @property
    def written(self) -> int:
        return self.journal.written + self._media.journal.written

    def set_limit(self, max_disk_mb: float) -> None:
        self._quota.limit_bytes = max_disk_mb * 1e6
        self._media_quota.set_limit(max_disk_mb)

    def stop_waiting_for_room_in(self, seconds: float) -> None:
        self._quota.stop_waiting_in(seconds)
        self._media_quota.stop_waiting_in(seconds)

    def flush_numbers(self, deadline: Deadline, for_devices: Deadline | None = None) -> bool:
        """Whether all that was reported before, but for rich values, is now on disk."""
        has_all = _flush_until(
            self.recorder.flush,
            lambda: not self._writer.inbox.on_device,
            f"the disk ({self.journal.folder})",
            deadline,
            for_devices,
        )
        return has_all and not self.journal.behind

    def flush_media(self, deadline: Deadline, for_devices: Deadline) -> bool:
        """Whether the rich values that were reported before are now on disk."""
        inbox, media = self._writer.media, self._media
        if inbox.waiting:
            self._hurry()
        entered = inbox.entered
        has_all = _flush_until(
            media.flush,
            lambda: media.is_behind or inbox.finished >= entered,
            "histograms, texts, tables and images",
            deadline,
            for_devices,
        )
        return has_all and not media.is_behind

    def finish_media(self, deadline: Deadline, *, device_wait_s: float) -> None:
        """Write what there is time for, count the rest as dropped, and end their thread."""
        own = Deadline(max(LAST_WRITE_S, deadline.remaining_s * MEDIA_SHARE))
        self.flush_media(own, Deadline(min(device_wait_s, own.remaining_s / 3)))
        self._media.give_up()
        self._media.stop()
        self._media.finished.wait(own.remaining_s)

    def stop(self) -> None:
        """The threads write what they have, and end."""
        self._media.stop()
        self.recorder.stop()

    def _tick(self) -> None:
        self._media.tick()
        self.pulse.beat_if_due()
        self._each_tick()


def _flush_until(
    flush: Callable[[], threading.Event],
    has_all: Callable[[], bool],
    what: str,
    deadline: Deadline,
    for_devices: Deadline | None,
) -> bool:
    """Again and again, since values from a GPU arrive when they will."""
    while deadline.wait(flush(), what):
        if has_all():
            return True
        if for_devices is None or for_devices.passed:
            break
        for_devices.wait(threading.Event(), "values from the GPU", at_most_s=0.02)
    return False

"""The parts of tests/soak/test_together.py."""

import threading


class Repeated:
    """Calls `once` on a thread for as long as the `with` block lasts, and raises what it raised."""

    pause_s = 1.0

    def once(self):
        raise NotImplementedError

    def __enter__(self):
        self._stop, self._error = threading.Event(), None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        self._thread.join()
        if self._error and not kind:
            raise self._error

    def _run(self):
        try:
            while not self._stop.wait(self.pause_s):
                self.once()
        except BaseException as error:
            self._error = error

"""Asks `otel-ml ui` for its views, as an open browser would."""

import collections
import json
import urllib.error
from urllib.parse import urlencode

from support.soak import Repeated
from support.stack import fetch


class Visitor(Repeated):
    pause_s = 5.0

    def __init__(self, url, experiment, trial):
        self._url, self._experiment, self._trial = url, experiment, trial
        self.answers = collections.Counter()  # By view.
        self.unavailable, self.faults = 0, []

    def ask(self, route, **question):
        query = urlencode({"experiment": self._experiment, **question})
        answer = json.loads(fetch(f"{self._url}/api/{route}?{query}"))
        self.answers[" ".join(filter(None, [route, question.get("part")]))] += 1
        return answer

    def once(self):
        try:
            self.look_at_everything()
        except urllib.error.HTTPError as error:
            said = error.read().decode()
            if error.code == 503 and "s3://" in said:  # It says that S3 is down.
                self.unavailable += 1
            else:
                self.faults.append(f"The page answered {error.url} with {error.code}: {said}")

    def look_at_everything(self):
        assert "<script" in fetch(self._url)
        self.ask("experiments")
        overview = self.ask("overview")
        self.ask("chart", kind="metric", name="loss", ranks=True)
        for panel in overview["panels"][:2]:
            self.ask("chart", kind="sample", name=panel["title"])
        self.ask("values", name="loss")
        for part in ("about", "names", "console"):
            self.ask("trial", trial=self._trial, part=part)
        self.ask("trial", trial=self._trial, part="history", name="weights")
        self.ask("goodput")
        verdict = self.ask("verdict")
        if "error" in verdict:
            self.faults.append(f"The page's findings failed: {verdict['error']}")
        for finding in verdict["findings"][:1]:
            which = {key: finding[key] for key in ("trial", "kind", "start")}
            which |= {} if finding["rank"] is None else {"culprit": finding["rank"]}
            for part in ("facts", "heat", "flames"):
                self.ask("evidence", part=part, **which)

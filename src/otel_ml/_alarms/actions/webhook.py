"""A notice, posted as JSON that Slack accepts. The URL is a secret, and appears in no message."""

import base64
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

from otel_ml._alarms.actions.notice import as_json
from otel_ml._alarms.language.actions import Notice
from otel_ml._base.errors import Error
from otel_ml._base.timing import Deadline

MAX_ATTEMPTS = 4
FIRST_WAIT_S = 0.5

_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
# These words notify a whole channel in Mattermost and Discord. Slack needs <!channel>.
_MENTION = re.compile(r"@(?=(?:channel|here|everyone|all)\b)", re.IGNORECASE)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following a redirect would turn the POST into a GET, and look like success."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Webhook:
    # Not urllib3, which logs the path of every request.
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "otel_ml"}
        if parts.username is not None:
            pair = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._opener = urllib.request.build_opener(_NoRedirects)

    def __call__(self, notice: Notice, deadline: Deadline) -> str:
        text = notice.text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        body = {**as_json(notice), "text": _MENTION.sub("@\u200b", text), "mrkdwn": False}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), self._headers)
        for attempt in range(MAX_ATTEMPTS):
            wait_s = FIRST_WAIT_S * 2**attempt
            try:
                with self._opener.open(request, timeout=max(0.01, deadline.remaining_s)) as reply:
                    return f"HTTP {reply.status}"
            except urllib.error.HTTPError as error:
                error.close()
                problem = f"HTTP {error.code}"
                if error.code not in _TRANSIENT_STATUSES:
                    raise Error(f"{problem}. Check the webhook's URL.") from None
                if (after := error.headers.get("Retry-After", "")).isdecimal():
                    wait_s = float(after)
            except urllib.error.URLError as error:
                why = getattr(error.reason, "strerror", None) or type(error.reason).__name__
                problem = f"cannot connect ({why})"
            except (OSError, ValueError, http.client.HTTPException) as error:
                # It may have arrived, and a webhook can do anything: do not send it twice.
                raise Error(f"no answer ({type(error).__name__})") from None
            if attempt + 1 == MAX_ATTEMPTS or wait_s >= deadline.remaining_s:
                break
            time.sleep(wait_s)
        raise Error(problem)

"""Who gets an answer from `otel-ml ui`."""

import http.client
import signal
import socket
import sys

import pytest

from otel_ml._ui import access, server
from support import terminal
from support.ui_browser import Served

TOKEN = "correct-horse-battery-staple"


def ask(served, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=120)
    connection.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    return reply


def test_only_loopback_names_are_answered(served):
    assert served.url.startswith("http://127.0.0.1:")
    for host in ("localhost:1234", "LOCALHOST", "127.0.0.1", "[::1]:80"):  # Any port, for tunnels.
        assert ask(served, "/api/progress", Host=host).status == 200, host
    for host in ("other.example", "localhost.example:80", "127.0.0.1.example", "0.0.0.0", ""):
        for path in ("/", "/api/experiments"):
            assert ask(served, path, Host=host).status == 403, host
    assert ask(served, "/api/experiments", Sec_Fetch_Site="cross-site").status == 403


def test_nothing_can_be_written_and_no_other_file_read(served, archive):
    def state():
        return {path: path.stat().st_mtime_ns for path in archive.rglob("*")}

    before = state()
    assert ask(served, "/api/overview?experiment=vit-sweep").status == 200
    for method in ("POST", "PUT", "DELETE"):
        assert ask(served, "/api/experiments", method).status == 405
    for path in ("/static/../reader.py", "/static/..%2Freader.py", "/static/index.html"):
        assert ask(served, path).status == 404
    assert state() == before


def test_every_answer_has_a_strict_policy_and_no_referrer(served):
    for path in ("/", "/static/main.js", "/api/progress", "/absent"):
        reply = ask(served, path)
        policy = reply.getheader("Content-Security-Policy")
        assert "default-src 'none'; script-src 'self';" in policy and "unsafe" not in policy
        assert reply.getheader("Referrer-Policy") == "no-referrer"
    tag = ask(served, "/static/plotly.min.js").getheader("ETag")
    assert ask(served, "/static/plotly.min.js", If_None_Match=tag).status == 304


def test_a_bad_request_is_explained(served):
    chart = "/api/chart?experiment=vit-sweep&kind=metric"
    assert "lacks name" in ask(served, chart).text
    assert "since must be a number" in ask(served, f"{chart}&name=loss&since=nan").text
    assert "end before it begins" in ask(served, f"{chart}&name=loss&since=2&until=1").text
    assert ask(served, f"{chart}&name=loss&since=1e308").text == "[]"
    assert ask(served, f"{chart}&name=absent").text == "[]"
    assert ask(served, "/api/values?experiment=vit-sweep&name=absent").text == '{"absent":{}}'
    assert ask(served, "/api/overview?experiment=absent").status == 404


def test_with_a_token_data_needs_it_in_a_header(archive):
    with Served(archive, env={"OTEL_ML_UI_TOKEN": TOKEN}) as served:
        assert ask(served, "/", Host="node.example").status == 200
        assert ask(served, "/api/experiments").status == 401
        assert ask(served, f"/api/experiments?token={TOKEN}").status == 401
        assert ask(served, "/api/experiments", Authorization="Bearer é").status == 401
        reply = ask(
            served, "/api/experiments", Host="node.example", Authorization=f"Bearer {TOKEN}"
        )

    assert "vit-sweep" in reply.text
    assert TOKEN not in served.output


def test_beyond_loopback_there_is_always_a_token(archive, monkeypatch):
    monkeypatch.setattr(server, "listen", lambda *_: pytest.fail("It began to listen."))
    assert "OTEL_ML_UI_TOKEN" in terminal.run("ui", archive, "--host", "0.0.0.0", code=2).err

    made_up = {access.choose_token("0.0.0.0", None, on_terminal=True) for _ in range(2)}
    assert [len(token) for token in made_up] == [32, 32]

    monkeypatch.setenv("OTEL_ML_UI_TOKEN", "short")
    assert "16 or more" in terminal.run("ui", archive, code=2).err


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(archive, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Choose another --port" in terminal.run("ui", archive, "--port", port, code=2).err

        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with server.listen("127.0.0.1", None) as listener:
            assert listener.getsockname()[1] != port


def test_a_missing_archive_or_extra_names_the_fix(archive, monkeypatch):
    assert "otel-ml demo" in terminal.run("ui", "absent", code=1).err

    monkeypatch.setitem(sys.modules, "plotly", None)
    assert '".[ui]"' in terminal.run("ui", archive, code=2).err


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, -signal.SIGTERM)])
def test_it_stops_quietly_while_a_request_waits_for_s3(sent, code):
    with socket.create_server(("127.0.0.1", 0)) as silent_s3:
        silent_s3.settimeout(120)
        env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent_s3.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
        }
        with Served("s3://bucket/runs", env=env) as served:
            browser = http.client.HTTPConnection("127.0.0.1", served.port)
            browser.request("GET", "/api/experiments")
            with silent_s3.accept()[0]:
                served.process.send_signal(sent)
                assert served.process.wait(120) == code
            browser.close()

    assert served.output.endswith("Press Ctrl-C to stop.\n")

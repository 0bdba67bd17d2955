"""Alarms in `init`, and their actions."""

import http.server
import importlib.util
import json
import logging
import math
import sys
import threading
import time

import pytest

import otel_ml
from otel_ml import Alarm, ConfigError
from otel_ml._alarms.engine.evaluator import Evaluator
from otel_ml._api import context
from otel_ml._record.journal import Journal
from support import fake_nvml, is_gone, wait_for
from support.alarms import Hook, events

DATA = "otel-ml-data"
HAS_RAY = importlib.util.find_spec("ray") is not None
HOSTILE = "<!channel> @here $(touch pwned) `id` \x1b[2J\né & {trial}"


def init(*alarms, **options):
    options = {"experiment": "exp", "trial": "t", "sample_interval_s": 0, **options}
    return otel_ml.init(alarms=list(alarms), close_timeout_s=120, **options)


def fire(*then, trial="t", **options):
    """Run a job whose last step is NaN, and return the results of its actions."""
    with init(Alarm("nan", "nonfinite()", then=then, **options), trial=trial) as ctx:
        ctx.report({"loss": math.nan}, step=7)
    return events(DATA, "action")


def test_a_nan_fires_is_kept_and_does_not_stop_the_run(caplog):
    with init(Alarm("nan", "nonfinite()")) as ctx:
        ctx.report({"loss": math.nan})
        ctx.report({"loss": 0.5})

    (firing,), (cleared,) = events(DATA, "firing"), events(DATA, "cleared")
    assert (firing["alarm"], firing["trial"], firing["step"]) == ("nan", "t", 0)
    assert (cleared["step"], cleared["reason"]) == (1, "recovered")
    assert otel_ml.read(DATA).metrics("loss").num_rows == 2
    assert otel_ml.read(DATA).trials()["status"].to_pylist() == ["finished"]
    assert "fired for trial 't' of experiment 'exp' at step 0" in caplog.text


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_any_metric_counts_as_nonfinite(value):
    with init(Alarm("nan", "nonfinite()")) as ctx:
        ctx.report({"loss": 0.7, "grad_norm": value, "big": 1e308, "bigger": 1.7e308})

    (firing,) = events(DATA, "firing")
    assert list(firing["values"]) == ["grad_norm"]
    assert f"grad_norm = {value}" in firing["notice"]


def test_one_spike_in_a_burst_fires():
    with init(Alarm("spike", 'last("loss") > 10')) as ctx:
        for step in range(20_000):
            ctx.report({"loss": 99 if step == 12_345 else 1})

    assert [firing["step"] for firing in events(DATA, "firing")] == [12_345]


@pytest.mark.parametrize("then", [[], ["stop_trial"]])
def test_one_of_four_trials_goes_nan_and_stopping_is_opt_in(then):
    with init(Alarm("nan", "nonfinite()", then=then)) as ctx:
        trials = [ctx.trial(f"t{number}") for number in range(4)]
        for step in range(10):
            for trial in trials:
                trial.report({"loss": math.nan if trial.name == "t2" and step >= 3 else 1})
        wait_for(lambda: events(DATA, "action" if then else "firing"))

        assert [trial.should_stop for trial in trials] == [False, False, bool(then), False]
        assert not ctx.should_stop

    assert [(firing["trial"], firing["step"]) for firing in events(DATA, "firing")] == [("t2", 3)]


def test_stop_experiment_reaches_trials_that_start_later():
    with init(Alarm("good", 'any_trial(last("acc") > 0.9)', then="stop_experiment")) as ctx:
        with ctx.trial("first") as trial:
            trial.report({"acc": 0.95})
        wait_for(lambda: ctx.should_stop)
        with ctx.trial("second") as trial:
            wait_for(lambda: trial.should_stop)

    assert "Trials: 'first'" in events(DATA, "firing")[0]["notice"]


def test_a_stall_fires_off_the_training_thread_and_clears():
    threads = []
    stall = Alarm(
        "stall", 'silent_s("loss") > 1', then=lambda _: threads.append(threading.get_ident())
    )
    with init(stall) as ctx:
        ctx.report({"loss": 1})
        wait_for(lambda: threads)
        ctx.report({"loss": 1})

    assert threading.get_ident() not in threads
    assert events(DATA, "cleared")[0]["reason"] == "recovered"


def test_a_finished_trial_is_not_silent():
    with init(Alarm("stall", 'silent_s() > 2 and last("loss") > 0')) as ctx:
        with ctx.trial("done") as trial:
            trial._run.report({"loss": 1})
            trial._run.end("finished", time_ns=time.time_ns())
        ctx.trial("hung").report({"loss": 1})
        wait_for(lambda: events(DATA, "firing"))

    assert [firing["trial"] for firing in events(DATA, "firing")] == ["hung"]


def test_a_stuck_disk_is_not_a_silent_trial(monkeypatch):
    """The test moves the clock by hours, so the speed of the machine plays no part."""
    write, advance, real_ns = Journal._write, Evaluator.advance, time.time_ns
    stuck, free = threading.Event(), threading.Event()
    hours, evaluations = 0, 0

    def stuck_write(*arguments):
        stuck.set()
        free.wait()
        write(*arguments)

    def counted_advance(*arguments):
        nonlocal evaluations
        evaluations += 1
        return advance(*arguments)

    def wait_for_a_verdict():
        # The first may have read the clock earlier, and the third shows that the second is done.
        enough = evaluations + 3
        wait_for(lambda: evaluations >= enough)

    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + hours * 3600 * 10**9)
    monkeypatch.setattr(context, "_now_ns", time.time_ns)
    monkeypatch.setattr(Evaluator, "advance", counted_advance)
    with init(Alarm("stall", "silent_s() > 9000", then="stop_trial")) as ctx:
        ctx.flush()
        monkeypatch.setattr(Journal, "_write", stuck_write)
        try:
            ctx.report({"loss": 1})
            wait_for(stuck.is_set)
            for _ in range(3):
                hours += 1
                ctx.report({"loss": 1})
            wait_for_a_verdict()
            assert not ctx.should_stop
        finally:
            free.set()

        ctx.flush()
        hours += 3  # The same time without a report does fire it.
        wait_for(lambda: ctx.should_stop)


@pytest.mark.parametrize("readable", [True, False])
def test_an_absent_reading_is_not_an_idle_gpu(monkeypatch, caplog, readable):
    utilization = {"gpu": 0, "memory": 0} if readable else fake_nvml.error("NotSupported")
    fake_nvml.install(monkeypatch, [fake_nvml.gpu(0, utilization=utilization)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    idle = Alarm("idle", 'max("hw.gpu.utilization", 1) < 0.05')
    witness = Alarm("sampled", 'mean("hw.gpu.memory.limit", 2) > 0')

    with init(idle, witness, sample_interval_s=0.1):
        wait_for(lambda: any(firing["alarm"] == "sampled" for firing in events(DATA, "firing")))

    assert ("idle" in {firing["alarm"] for firing in events(DATA, "firing")}) == readable
    assert ("no value of 'hw.gpu.utilization'" in caplog.text) != readable


def test_a_name_never_seen_is_warned_about(caplog):
    with init(Alarm("poor", 'last("val_acc") < 0.6')) as ctx:
        ctx.report({"acc": 0.1}, group="val")

    assert "has seen no value of 'val_acc'. Did you mean 'val/acc'?" in caplog.text


def test_rules_come_from_the_variable_and_threads_end_with_the_run(tmp_path, monkeypatch):
    (tmp_path / "rules.toml").write_text("[[alarm]]\nname='a'\nwhen='nonfinite()'\nthen=[['true']]")
    monkeypatch.setenv("OTEL_ML_ALARMS", "rules.toml")

    with otel_ml.init() as ctx:
        ctx.report({"loss": math.nan})

    assert [action["ok"] for action in events(DATA, "action")] == [True]
    wait_for(
        lambda: not {"otel_ml-alarms", "otel_ml-actions"} & {t.name for t in threading.enumerate()}
    )


@pytest.mark.parametrize(
    ("action", "hint"),
    [
        (["no-such-program"], "no program 'no-such-program'"),
        (["echo hello"], "one string for each argument"),
        ("teardown_cluster:absent.yaml", "There is no file" if HAS_RAY else "'ray' extra"),
        ("stop_job", "ray job submit" if HAS_RAY else "'ray' extra"),
        ("env:ABSENT_HOOK", "Set the variable ABSENT_HOOK"),
        ("arn:aws:lambda:us-east-1:123456789012:function:f", "cloudwatch alarms"),
    ],
)
def test_an_action_that_cannot_work_fails_at_set_up(action, hint):
    with pytest.raises(ConfigError, match=f"Alarm 'nan': .*{hint}"):
        fire(action)


@pytest.mark.skipif(not HAS_RAY, reason="needs Ray")
def test_stop_job_reaches_the_jobs_api_through_its_child_process(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the-clusters-token")
    posts = []

    class JobsApi(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.61.0"}')

        def do_POST(self):
            posts.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"stopped": true}')

    with http.server.HTTPServer(("127.0.0.1", 0), JobsApi) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (action,) = fire(f"stop_job:http://127.0.0.1:{server.server_port}/job-7")
        server.shutdown()

    assert action["detail"] == "exit code 0: the job is asked to stop"
    assert posts == [("/api/jobs/job-7/stop", "Bearer the-clusters-token")]


def test_a_dry_run_records_and_does_nothing(caplog):
    called = []
    with init(Alarm("nan", "nonfinite()", then=["stop_trial", called.append], dry_run=True)) as ctx:
        ctx.report({"loss": math.nan})
        wait_for(lambda: len(events(DATA, "action")) == 2)

        assert not ctx.should_stop

    assert not called
    assert all(action["dry_run"] for action in events(DATA, "action"))
    assert "stop_trial: not done: this is a dry run" in caplog.text


def test_a_webhook_is_retried_keeps_text_as_text_and_stays_secret(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    with Hook(503) as hook:
        monkeypatch.setenv("HOOK", hook.url.replace("//", "//me:pa%40ss@"))
        (action,) = fire("env:HOOK", trial=HOSTILE)

    post = hook.posts[1]
    assert (action["action"], action["ok"], len(hook.posts)) == ("webhook:127.0.0.1", True, 2)
    assert (post["trial"], post["step"], post["values"]) == (HOSTILE, 7, {"loss": "NaN"})
    assert "&lt;!channel&gt;" in post["text"] and str(tmp_path / DATA) in post["text"]
    assert not any(sign in post["text"] for sign in ("<", "@here", "\x1b"))
    assert hook.headers[0]["Authorization"] == "Basic bWU6cGFAc3M="
    assert "s3cr3t" not in caplog.text + str(otel_ml.read(DATA).events()["body"].to_pylist())


@pytest.mark.parametrize(("status", "detail"), [(404, "HTTP 404"), (302, "HTTP 302"), (None, "")])
def test_a_failed_webhook_is_sent_once_and_the_next_action_runs(caplog, status, detail):
    with Hook(status) as hook:
        first, second = fire(hook.url, lambda notice: None, timeout_s=20 if status else 3)

    assert (first["ok"], second["ok"], len(hook.posts)) == (False, True, 1)
    assert detail in first["detail"]
    assert "webhook:127.0.0.1 failed" in caplog.text and "s3cr3t" not in caplog.text


def test_a_command_gets_the_notice_as_data_after_a_flush(tmp_path):
    code = """if True:
        import json, os, sys, otel_ml
        seen = otel_ml.read("otel-ml-data")
        found = [json.load(sys.stdin)["trial"], os.environ["OTEL_ML_ALARM_STEP"], sys.argv[1]]
        json.dump([*found, len(seen.events("otel_ml.alarm.firing"))], open("found.json", "w"))
        sys.exit("last words")
    """

    (action,) = fire([sys.executable, "-c", code, "$HOME {trial}"], trial=HOSTILE, timeout_s=90)

    assert json.loads((tmp_path / "found.json").read_text()) == [HOSTILE, "7", "$HOME {trial}", 1]
    assert (action["ok"], action["detail"]) == (False, "exit code 1: last words")
    assert not (tmp_path / "pwned").exists()


def test_a_command_that_overruns_is_killed_with_its_children(tmp_path):
    (action,) = fire(["sh", "-c", "sleep 600 & echo $! > pid; wait"], timeout_s=2)

    assert not action["ok"] and "did not finish" in action["detail"]
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_functions_that_raise_exit_or_hang_cost_only_their_own_action():
    release, notices = threading.Event(), []

    actions = fire(lambda _: 1 / 0, sys.exit, lambda _: release.wait(), notices.append, timeout_s=2)
    release.set()

    assert [action["ok"] for action in actions] == [False, False, False, True]
    assert "ZeroDivisionError" in actions[0]["detail"]
    assert (notices[0].alarm, notices[0].trial, notices[0].step) == ("nan", "t", 7)


def test_close_does_not_wait_for_a_hung_action_past_its_deadline():
    begun, release = threading.Event(), threading.Event()
    alarm = Alarm(
        "nan", "nonfinite()", then=lambda _: begun.set() or release.wait(), timeout_s=3600
    )

    with otel_ml.init(alarms=alarm, close_timeout_s=3) as ctx:
        ctx.report({"loss": math.nan})
        wait_for(begun.is_set)
    release.set()

    assert [action["detail"] for action in events(DATA, "action")] == [
        "it had not finished at the exit"
    ]


def test_sns_gets_a_plain_subject(aws):
    sns, sqs = aws.client("sns"), aws.client("sqs")
    topic, queue = sns.create_topic(Name="alerts")["TopicArn"], sqs.create_queue(QueueName="q")
    arn = topic.replace("sns", "sqs").replace("alerts", "q")
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn)

    sent, missed = fire(topic, f"{topic}-absent", trial=HOSTILE * 5)

    (message,) = sqs.receive_message(QueueUrl=queue["QueueUrl"])["Messages"]
    subject = json.loads(message["Body"])["Subject"]
    assert (sent["ok"], missed["ok"]) == (True, False)
    assert subject.isascii() and subject.isprintable() and len(subject) < 100


def test_ranks_that_fire_together_all_stop_and_notify_once():
    with Hook() as hook:
        alarm = Alarm("nan", "nonfinite()", then=["stop_trial", hook.url])
        ranks = [init(alarm, rank=rank, world_size=3) for rank in range(3)]
        for ctx in ranks:
            ctx.report({"loss": math.nan})
        wait_for(lambda: all(ctx.should_stop for ctx in ranks))
        for ctx in ranks:
            ctx.close()

    assert len(hook.posts) == 1


def test_a_script_that_never_closes_still_notifies_of_its_last_step(script):
    source = """
        import sys, otel_ml
        alarm = otel_ml.Alarm("nan", "nonfinite()", then=sys.argv[1])
        otel_ml.init(alarms=alarm, close_timeout_s=60).report({"loss": float("nan")})
    """
    with Hook() as hook:
        assert script(source, hook.url).wait(120) == 0

    assert len(hook.posts) == 1

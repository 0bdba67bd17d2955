"""The post-mortem of real processes shows the planted moment, rank and line."""

import inspect
import json
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import otel_ml
from otel_ml._analysis.recording import OWN_MEMORY
from otel_ml._model.records import Sample
from otel_ml._ui import export, post_mortem, post_mortem_report, reader
from otel_ml._ui.evidence_requests import PARTS, EvidenceRequest, FindingKey
from support import sampled_job, terminal, ui_archive, ui_faults, under_run
from support.aws import aws  # noqa: F401
from support.jobs import ranks_at_a_barrier as job
from support.jobs.ranks_at_a_barrier import CULPRIT, SLOW_STEPS, STEP
from support.ui_archive import MARKUP, Pen
from support.ui_browser import Served, finding, in_url, point, settle, visit

# The function and the statement of each fault.
PLANTED = {
    "crash": (job.fetch_shard, "raise ValueError"),
    "hang": (job.fetch_shard, "Event().wait()"),
    "straggler": (job.decode, "time.sleep"),
}
LATE, SPIKE = 77, (120, 411)


@pytest.fixture(scope="module")
def archive(jobs, tmp_path_factory):
    """The real jobs, a made-up sweep on GPUs, one with 130 ranks, and one with markup."""
    folder = tmp_path_factory.mktemp("archive")
    shutil.copytree(jobs[0], folder, dirs_exist_ok=True)
    ui_archive.sweep(folder, zero=ui_archive.ZERO)
    ui_archive.marked_up(folder)
    ui_faults.wide_job(folder, 130, 1000, LATE, SPIKE)
    return folder


def planted_line(fault):
    function, statement = PLANTED[fault]
    lines, first = inspect.getsourcelines(function)
    [at] = [at for at, line in enumerate(lines) if statement in line]
    return f"ranks_at_a_barrier.py:{first + at} in {function.__name__}"


def open_evidence(tab, url, experiment, kind):
    visit(tab, url, e=experiment)
    finding(tab, "")
    entry = tab.locator("#verdict li", has=tab.locator(".kind", has_text=kind)).first
    entry.get_by_role("link", name="Evidence").click()
    settle(tab)


def choose(tab, name, **option):
    tab.get_by_label(name, exact=True).select_option(**option)
    settle(tab)


def click(tab, text):
    tab.get_by_role("button", name=text, exact=True).click()
    settle(tab)


def heat_cells(tab):
    """How hot each cell is painted, from 0 to 1, and a function from a cell to its place."""
    canvas = tab.locator(".heat-cells canvas")
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    width, pixels = canvas.evaluate(
        "c => [c.width, [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]]"
    )
    blue = np.reshape(pixels, (-1, width, 4))[:, :, 2]
    box, (cool, hot) = canvas.bounding_box(), (0xF3, 0x1C)

    def place(row, column):
        x, y = (column + 0.5) / width, (row + 0.5) / len(blue)
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    return (cool - blue) / (cool - hot), place


def drag(tab, start, end):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*end, steps=2)
    tab.mouse.up()
    settle(tab)


def frames(tab, graph):
    """The share of the graph's width that each of its frames has."""
    figure = tab.locator(".flame").nth(graph)
    return dict(
        figure.locator(".flame-frame").evaluate_all(
            """all => all.map((frame) => [frame.title.split("\\n")[0].split("/").at(-1),
                frame.offsetWidth / frame.closest(".flame > div").offsetWidth])"""
        )
    )


@pytest.mark.parametrize("fault", PLANTED)
@pytest.mark.parametrize("where", ["live", "report"])
def test_one_click_opens_the_planted_moment_rank_and_line(
    tab, served, jobs_report, jobs, fault, where
):
    [found] = under_run.rows("findings", archive=jobs[0], experiment=fault, kind=fault)
    line = planted_line(fault)

    open_evidence(tab, served.url if where == "live" else jobs_report, fault, fault)

    assert found["evidence"] in tab.inner_text("#finding")
    assert tab.inner_text(".code-line b") == found["code"] and found["code"].endswith(line)
    blamed, *others = tab.locator(".rank-group").all()
    assert blamed.locator("b").inner_text() == f"Rank {CULPRIT}"
    assert blamed.locator(".innermost").inner_text().endswith(line)
    assert [group.locator("b").inner_text() for group in others] == ["Ranks 0–1, 3"]
    assert ("lost contact" if fault == "crash" else "waiting") in others[0].inner_text()
    assert line not in others[0].inner_text()

    at = jobs[1][fault] if fault == "crash" else found["start"].timestamp()
    hours, minutes, seconds = map(float, tab.inner_text(".the-moment time").split(":"))
    assert hours * 3600 + minutes * 60 + seconds == pytest.approx(at % 86400, abs=0.002)
    printed = tab.locator(".excerpt .message").all_inner_texts()
    said = f"decoding step {STEP} by hand" if fault == "straggler" else "fetching <i>shard</i> 0412"
    assert said in printed and "rank 0 is ready" not in printed
    click(tab, "All ranks")
    assert "rank 0 is ready" in tab.inner_text(".excerpt")
    assert tab.locator(".post-mortem :is(.message i, pre b b, #finding p b)").count() == 0

    assert tab.inner_text(".heat-ranks .blamed") == str(CULPRIT)
    if fault == "crash":
        assert 'raise ValueError("shard <b>0412</b> is corrupt")' in tab.inner_text(".code-line")
    else:
        assert frames(tab, 0)[line] > 0.4 and line not in frames(tab, 1)
        assert tab.locator(".gains code").first.inner_text().endswith(line)
    if fault != "straggler":
        assert f"rank {CULPRIT}, after step {STEP - 1}:" in tab.inner_text(".unfinished")


def test_the_map_has_the_archives_values_and_chooses_the_stretch(tab, served, jobs):
    line = planted_line("straggler")
    timed = under_run.rows("metrics", "time/step", archive=jobs[0], experiment="straggler")
    seconds = {(row["rank"], row["step"]): row["value"] for row in timed}
    losses = under_run.rows("metrics", "loss", archive=jobs[0], experiment="straggler", rank=0)
    open_evidence(tab, served.url, "straggler", "straggler")
    choose(tab, "Measure", value="time/step")
    heat, place = heat_cells(tab)

    def read(row, column):
        said = point(tab, *place(row, column))["text"]
        rank, step, value, unit = re.search(
            r"rank (\d+), step (\d+): ([\d.]+) (m?s)", said
        ).groups()
        return int(rank), int(step), float(value) / (1000 if unit == "ms" else 1)

    # Each column has two steps, from step 1.
    assert "Thinned: a cell stands for up to 2 steps" in tab.inner_text(".heat-notes")
    slow = [column for column in range(heat.shape[1]) if 2 * column + 1 in SLOW_STEPS]
    assert np.median(heat[CULPRIT, slow]) > np.median(heat[:, slow], axis=1)[[0, 1, 3]].max() + 0.2
    for row, column in np.random.default_rng(0).integers(heat.shape, size=(6, 2)).tolist():
        step = max((2 * column + 1, 2 * column + 2), key=lambda one: seconds[row, one])
        assert read(row, column) == (row, step, pytest.approx(seconds[row, step], rel=0.006))

    drag(tab, place(CULPRIT, slow[5]), place(CULPRIT, slow[-5]))
    choose(tab, "Against", value="healthy")
    times = [row["time"].timestamp() for row in losses]
    stretch = [float(end) for end in in_url(tab, "stretch")[0].split("_")]
    assert stretch == pytest.approx([times[2 * slow[5]], times[2 * slow[-5] + 2]], abs=1e-5)
    assert frames(tab, 0)[line] > 0.4 and line not in frames(tab, 1)
    assert f"Rank {CULPRIT}, healthy" in tab.inner_text("#flames")

    _, place = heat_cells(tab)
    drag(tab, place(CULPRIT, 20), place(CULPRIT, 60))
    assert frames(tab, 0) and line not in frames(tab, 0)
    tab.go_back()
    tab.reload()
    settle(tab)
    assert line in frames(tab, 0) and tab.get_by_label("Measure").input_value() == "time/step"
    tab.locator(".flame-frame.named").click()
    assert frames(tab, 0) == {line: 1}

    choose(tab, "Measure", value="busy")
    heat, _ = heat_cells(tab)
    assert heat.sum(axis=1).argmax() == CULPRIT and "Estimated" in tab.inner_text(".heat-notes")


def test_a_thinned_map_keeps_the_slow_cell_and_zooms_to_it(tab, served):
    open_evidence(tab, served.url, "wide", "straggler")
    heat, place = heat_cells(tab)
    [row] = np.flatnonzero((heat > 0.9).sum(axis=1) > 30)

    assert heat.shape[0] <= 64 and heat.shape[1] <= 160
    assert f"rank {LATE}, step" in point(tab, *place(row, 90))["text"]
    assert "up to 7 steps and 3 ranks, and shows the slowest" in tab.inner_text(".heat-notes")
    for card in ("#rank-groups", "#log-excerpt", "#flames"):
        assert "otel-ml run" in tab.inner_text(card)

    choose(tab, "Measure", value="time/data")
    heat, place = heat_cells(tab)
    [cell] = np.argwhere(heat > 0.3)
    named = "rank {}, step {}:".format(*SPIKE)
    assert named in tab.inner_text(".slowest")
    drag(tab, place(*cell), place(*cell))
    click(tab, "Zoom in")
    assert heat_cells(tab)[0].shape == (3, 7) and named in tab.inner_text(".slowest")
    assert "Thinned" not in tab.inner_text(".heat-notes")


def test_goodput_is_the_archives_and_says_what_why_says(tab, served, archive):
    rows = otel_ml.read(archive).goodput(price=2.5, experiment="vit-sweep").to_pylist()
    visit(tab, served.url, e="vit-sweep")
    assert not [one for one in tab.asked if re.search("api/(goodput|evidence)", one.url)]
    tab.get_by_role("link", name="Post-mortem").click()
    tab.fill("#price", "$2,50")

    for trial in (None, "big-batch"):
        choose(tab, "Whose goodput", label=trial or "All trials")
        own = [row for row in rows if trial in (None, row["trial"])]
        flags = ["--trial", trial] if trial else []
        said = terminal.run("why", archive, "-e", "vit-sweep", *flags).out.splitlines()[0]
        assert tab.inner_text(".headline b") == said
        lost = sum(row["cost"] for row in own if row["part"] != "productive")
        assert f"cost {lost:.2f}." in tab.inner_text(".headline")
        drawn = tab.locator(".goodput-bar > span").evaluate_all(
            """all => all.map((part) => [part.dataset.part,
                part.getBoundingClientRect().width / part.parentNode.offsetWidth])"""
        )
        total = sum(row["seconds"] for row in own)
        for part, width in drawn:
            seconds = sum(row["seconds"] for row in own if row["part"] == part)
            assert width == pytest.approx(seconds / total, abs=0.002)
        cost = sum(row["cost"] for row in own if row["part"] == "productive")
        assert tab.locator("#goodput tbody tr").first.inner_text().endswith(f"{cost:.2f}")
    tab.fill("#price", "2,500")
    assert "Give the price as a number" in tab.inner_text(".headline")


def test_every_kind_of_finding_opens_and_leads_back_to_the_charts(tab, served, archive):
    found = under_run.rows("findings", archive=archive, experiment="vit-sweep")
    visit(tab, served.url, e="vit-sweep", tab="post-mortem")

    for row, button in zip(found, tab.locator(".finding-list button").all(), strict=True):
        button.click()
        settle(tab)
        assert row["evidence"] in tab.inner_text("#finding")
        assert tab.locator(".post-mortem [role=status]").count() == 0
        assert tab.locator(".heat-cells").count() == 1
    tab.get_by_role("link", name="Show on the charts").click()
    assert found[-1]["evidence"] in tab.inner_text(".entry[aria-current]")
    assert in_url(tab, "trial") == [found[-1]["trial"]] and in_url(tab, "mark")

    visit(tab, served.url, e="vit-sweep", tab="post-mortem", finding="hang gone 0 1")
    assert "not among" in tab.inner_text("#finding")
    visit(tab, served.url, e=MARKUP, tab="post-mortem")
    assert MARKUP in tab.inner_text("#finding")
    assert tab.locator("img, body script").count() == 0


def test_a_report_has_other_choices_and_says_what_it_lacks(tab, jobs_report):
    line = planted_line("straggler")
    open_evidence(tab, jobs_report, "straggler", "straggler")
    assert "This report has only the finding's own stretch" in tab.inner_text(".heat-notes")

    choose(tab, "Measure", value="time/sync")
    choose(tab, "Against", value="healthy")
    assert tab.locator(".post-mortem [role=status]").count() == 0
    assert line in frames(tab, 0) and line not in frames(tab, 1)
    visit(tab, f"{tab.url}&stretch=1_2")
    assert "left out of the report" in tab.inner_text("#flames")


def test_a_report_keeps_to_its_size(jobs, monkeypatch):
    monkeypatch.setattr(post_mortem_report, "MAX_BYTES", 20_000)
    text = export.report(reader.PageReader(str(jobs[0]), sorted), ["crash", "hang", "straggler"])

    data = json.loads(re.search('id="exported"[^>]*>(.*?)</script>', text)[1])
    kept = [one for _, content in data["experiments"] for one in content["evidence"].values()]
    assert 0 < sum(len(answer) for one in kept for answer in one.values()) <= 20_000


def test_evidence_that_raises_costs_a_report_only_its_own_card(tab, jobs, monkeypatch, caplog):
    monkeypatch.setitem(post_mortem._PARTS, "heat", lambda case, request: 1 / 0)
    done = terminal.run("ui", jobs[0], "-e", "straggler", "--export", "report.html")
    caplog.clear()

    assert "lacks evidence for the straggler of straggler/" in done.err
    open_evidence(tab, Path("report.html").absolute().as_uri(), "straggler", "straggler")
    [said] = tab.locator(".post-mortem [role=status]").all_inner_texts()
    assert said == "This could not be worked out: ZeroDivisionError: division by zero"
    assert planted_line("straggler") in frames(tab, 0)


def evidence(uri, experiment, kind, part, **choices):
    opened = reader.PageReader(str(uri), sorted)
    found = next(f for f in json.loads(opened.verdict(experiment))["findings"] if f["kind"] == kind)
    key = FindingKey(found["trial"], kind, found["rank"], found["start"])
    return json.loads(opened.evidence(experiment, EvidenceRequest(part, key, **choices)))


def test_a_million_steps_keep_the_slow_one_and_a_silent_rank_stays_blank(tmp_path):
    steps = np.arange(1_000_000)
    for rank, count in enumerate((len(steps), len(steps) // 2, 0, 0, 0)):
        with Pen(tmp_path, "e") as pen:
            run, own = pen.start(0, "t", rank, world_size=5), steps[:count]
            if count:
                times = 0.001 * own + 0.5 * (own >= 123_456) * rank
                pen.report(run, own, times, {"loss": own})
            pen.end(1001, run, "failed", ("ValueError", "no"))

    heat = evidence(tmp_path, "e", "crash", "heat")

    whole, half, *silent = (np.array(row["slowest"][:-1], float) for row in heat["rows"])
    assert len(whole) <= 160 and whole == pytest.approx(0.001, rel=0.01)
    assert np.nanmax(half) == pytest.approx(0.501, rel=0.001)
    assert heat["rows"][1]["slowest_step"][np.nanargmax(half)] == 123_456
    assert np.isnan(half[len(half) // 2 + 1 :]).all() and np.isnan(silent).all()


def test_a_line_that_is_a_small_part_of_each_step_still_sets_its_rank_apart():
    sampled_job.record(4, timers=False, data=lambda rank, at: 0.04 * (rank == 1) * (at >= 600))

    facts, heat = (evidence(".", "e", "straggler", part) for part in ("facts", "heat"))
    flames = evidence(".", "e", "straggler", "flames", against="healthy")

    assert [group["ranks"] for group in facts["groups"]] == [[1], [0, 2, 3]]
    assert facts["groups"][0]["stack"][-1]["place"] == "train.py:5"
    late = [np.mean(row["slowest"][-40:]) for row in heat["rows"]]
    assert heat["measure"] == "busy" and np.argmax(late) == 1
    gain = {"code": "train.py:5 in decode", "amount": pytest.approx(0.04, rel=0.2)}
    assert flames["gains"] == [gain]


def test_s3_gives_the_same_evidence(jobs, tmp_path, aws):  # noqa: F811
    local = shutil.copytree(jobs[0], tmp_path / "local")
    terminal.run("sync", local, "--send-to", uri := f"s3://{aws.bucket}/runs")

    for part in PARTS:
        assert evidence(uri, "crash", "crash", part) == evidence(local, "crash", "crash", part)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"part": "all"}, "a part: facts, heat, flames"),
        ({"stretch": "2_1"}, "must end after it begins"),
        ({"stretch": "1"}, "Each end of stretch must be a number"),
        ({"rank": "nan"}, "rank must be a number"),
        ({"kind": "hang"}, "no longer supports this finding"),
        ({"twin": -1}, "no longer supports this finding"),
    ],
)
def test_a_bad_request_is_explained(served, change, advice):
    asked = {"experiment": "crash", "trial": "ddp", "kind": "crash", "culprit": CULPRIT}
    query = urllib.parse.urlencode(asked | {"start": 0, "part": "flames"} | change)

    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{served.url}api/evidence?{query}")

    with refusal.value as reply:
        assert advice in reply.read().decode()


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """The address of a page with a leak on the host and the GPU, and a run that says little."""
    folder, card = tmp_path_factory.mktemp("odd"), ui_archive.gpu("head", 0)
    with Pen(folder, "leaks") as pen:
        run, steps = pen.start(0, "t", gpus=[card]), np.arange(600)
        pen.report(run, steps, steps, {"loss": 1 / (steps + 1), "time/data": 0.01 + 0 * steps})
        for at in range(0, 600, 10):
            held = 2e9 + 1e7 * at
            on_gpu = Sample(OWN_MEMORY, held, {"hw.id": card["uuid"]})
            pen.sample(at, [Sample("process.memory.usage", held), on_gpu], run)
        pen.end(600, run)
    with Pen(folder, "terse") as pen:
        run = pen.start(0, "t", gpus=[card])
        pen.report(run, [0], [3599], {"loss": [1]})
        pen.end(3600, run)
    with Served(folder, env={"OTEL_ML_UI_TOKEN": ""}) as server:
        yield server.url


def test_findings_of_one_kind_rank_and_moment_each_open_their_own(page, odd):
    visit(page, odd, e="leaks", tab="post-mortem")

    for at, pool in enumerate(("resident memory", "GPU memory")):
        page.locator(".finding-list button").nth(at).click()
        page.reload()
        settle(page)
        assert pool in page.inner_text("#finding")
        page.get_by_role("link", name="Show on the charts").click()
        assert pool in page.locator(".entry[aria-current]").inner_text()
        page.go_back()


def test_time_that_is_mostly_unexplained_is_not_priced_as_lost(page, odd):
    visit(page, odd, e="terse", tab="post-mortem", price="2")

    assert page.inner_text(".headline") == page.inner_text(".headline b")
    assert page.inner_text(".headline").startswith("Goodput is unknown")


def test_the_measure_that_is_named_is_the_one_that_is_drawn(page, tmp_path):
    ui_faults.wide_job(tmp_path, 4, 400, 1, (0, 5))
    with Served(tmp_path, env={"OTEL_ML_UI_TOKEN": ""}) as server:
        visit(page, server.url, e="wide", tab="post-mortem", measure="time/gone")

        assert page.get_by_label("Measure").input_value() == "work"
        page.close()


def test_steps_that_a_rank_lost_are_blank_in_its_timers(tmp_path):
    for rank, steps in enumerate((np.arange(100), np.r_[:40, 60:100])):
        with Pen(tmp_path, "e") as pen:
            run = pen.start(0, "t", rank, world_size=2)
            pen.report(run, steps, steps, {"loss": steps, "time/data": 0.25 + 0 * steps})
            pen.end(100, run, "failed", ("ValueError", "no"))

    heat = evidence(tmp_path, "e", "crash", "heat", measure="time/data")

    assert heat["rows"][1]["slowest"][:99] == [0.25] * 39 + [None] * 20 + [0.25] * 40


def test_ranks_in_groups_that_are_not_listed_are_told_apart_from_those_in_none(tmp_path):
    for rank in range(30):
        with Pen(tmp_path, "e") as pen:
            run = pen.start(0, "t", rank, world_size=30)
            pen.end(10 + 60 * bool(rank), run, "failed", (f"Error{rank}", "no"))

    facts = evidence(tmp_path, "e", "crash", "facts")

    assert len(facts["groups"]) == 24
    assert (facts["unlisted"], facts["ungrouped"]) == (list(range(23, 29)), [])


def test_a_rank_that_crashes_before_its_peers_report_the_last_step_has_its_unfinished_one(tmp_path):
    steps = np.arange(100)
    for rank, (late_s, end) in enumerate([(0.5, 110), (0, 99.25)]):
        with Pen(tmp_path, "e") as pen:
            run = pen.start(0, "t", rank, world_size=2)
            pen.report(run, steps, steps + late_s, {"loss": steps})
            pen.end(end, run, "failed", ("ValueError", "no"))

    heat = evidence(tmp_path, "e", "crash", "heat")

    assert heat["rows"][1]["slowest"][-1] == pytest.approx(0.25, abs=0.001)

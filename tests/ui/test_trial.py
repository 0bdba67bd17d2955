"""The view of one trial, on what real processes sent to S3, served and as a report."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from unittest import mock

import numpy as np
import PIL.Image
import pytest

import otel_ml
from otel_ml._model.console import ConsoleLine
from otel_ml._model.media import Bins, MediaContent, MediaValue
from otel_ml._ui import export, trial_report
from otel_ml._ui.reader import PageReader
from otel_ml._ui.rich_values import HistoryRequest, ValuesRequest
from support import ROOT, terminal, ui_archive
from support.aws import Aws
from support.jobs.rich_trial import MARKUP
from support.ui_browser import Served, in_url, settle, visit

TRIAL = {"experiment": "chat", "trial": "lr-0.1"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """`lr-0.1` is shown as `paper`, `bare` has only numbers, and `mistake` is hidden."""
    folder = tmp_path_factory.mktemp("job")
    script = shutil.copy(ROOT / "tests/support/jobs/rich_trial.py", folder)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    with open(script, "a") as file:
        file.write(f"# {MARKUP}\n")
    cache = {"OTEL_ML_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with Aws() as cloud, mock.patch.dict(os.environ, cloud.env | cache):
        uri = f"s3://{cloud.bucket}/runs"
        for first in ("0", "60"):
            command = [sys.executable, script, first, uri]
            env = os.environ | {"OTEL_ML_CLOSE_TIMEOUT_S": "300"}
            subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        terminal.run("rename", uri, "lr-0.1", "paper")
        terminal.run("tag", uri, "bare", "--add", "second try")
        terminal.run("rm", uri, "mistake")
        yield uri


@pytest.fixture(scope="module")
def stored(archive):
    """The trial's rows of `logs`, and of `media` with their content."""
    opened = otel_ml.read(archive)
    media = opened.media(content=True, **TRIAL).drop_columns("time").to_pylist()
    return opened.logs(**TRIAL).drop_columns("time").to_pylist(), media


@pytest.fixture(params=["served", "report"])
def link(request):
    found = request.getfixturevalue(request.param)
    return getattr(found, "url", found)


def open_part(tab, link, part="", **view):
    visit(tab, link, e="chat", tab="trial", part=part, **{"trial": "lr-0.1"} | view)


def content(stored, name, step, rank=0):
    [row] = (
        one for one in stored[1] if (one["name"], one["step"], one["rank"]) == (name, step, rank)
    )
    return row["content"]


def card(tab, name):
    found = tab.locator(f'figure[data-name="{name}"]')
    found.scroll_into_view_if_needed()
    settle(tab)
    return found


def lines(tab):
    return tab.locator(".line").evaluate_all(
        "rows => rows.map(row => [Number(row.dataset.line), row.lastChild.textContent])"
    )


def matching(stored, text="", rank=None):
    return [
        [number, row["message"]]
        for number, row in enumerate(stored[0], 1)
        if text.lower() in row["message"].lower() and rank in (None, row["rank"])
    ]


def test_the_table_has_shown_names_and_tags_and_no_hidden_trial(tab, served):
    def listed(typed):
        tab.fill("#trial-filter", typed)
        return tab.locator("#trials tbody .trial").all_inner_texts()

    visit(tab, served.url, e="chat", wide=1)
    assert tab.locator("#trials .tag").all_inner_texts() == [
        *json.loads(otel_ml.read(served.output.split()[1]).trials(**TRIAL)["tags"][0].as_py()),
        "second try",
    ]
    assert "mistake" not in tab.inner_html("body")
    assert listed("") == ["paper", "bare"]
    for typed in ("tag=baseline", "baseline", "paper", "trial=paper", "trial=lr-0.1"):
        assert listed(typed) == ["paper"], typed
    for typed in ("tag!=baseline", 'tag="second try"', "second try"):
        assert listed(typed) == ["bare"], typed
    assert listed("tag=base") == []

    listed("paper")
    tab.get_by_role("link", name="Open the trial").click()
    assert "recorded as lr-0.1" in tab.inner_text("#trial-head")
    assert tab.locator("#trial-picker option").all_inner_texts() == ["paper", "bare"]
    open_part(tab, served.url, trial="mistake")
    assert "is hidden, or was never recorded" in tab.inner_text(".trial-view")


def test_it_tells_what_made_the_trial_as_show_does(tab, link, archive):
    shown = " ".join(terminal.run("show", archive, "paper").out.split())
    open_part(tab, link)
    assert tab.inner_text(".trial-notes") == f"First line\n{MARKUP}"
    said = dict(
        zip(
            *(tab.locator(f"#trial-made {tag}").all_inner_texts() for tag in ("dt", "dd")),
            strict=True,
        )
    )
    for label in ("commit", "packages", "machine"):
        assert f"{label} {said[label]}" in shown
    assert "rich_trial.py 60 s3://" in said["command"]
    assert tab.locator("#trial-params dd").all_inner_texts() == ["0.1", "32", MARKUP]
    rows = [row.split("\t") for row in tab.locator("#trial-attempts tbody tr").all_inner_texts()]
    assert [[*row[:3], row[-1]] for row in rows] == [
        ["1", "1", "failed", "MemoryError: The batch does not fit"],
        ["1", "0", "finished", ""],
        ["2", "0-1", "finished", "batch=32"],
    ]

    tab.get_by_role("button", name="Uncommitted changes").click()
    tab.get_by_role("button", name="Traceback").click()
    assert tab.text_content(".patch") == terminal.run("show", archive, "paper", "--diff").out
    assert "raise MemoryError" in tab.inner_text("#trial-attempts pre")
    assert tab.locator("main img, main script").count() == 0
    tab.go_back()
    assert tab.locator("#trial-attempts pre").count() == 0


def test_a_search_finds_just_the_lines_that_have_the_text(tab, link, stored):
    open_part(tab, link, "console")
    assert lines(tab)[-200:] == matching(stored)[-200:]
    # The last three are in every line as it is stored, or in its escapes.
    for text in ("STEP 23", 'd "c:\\n', "élan <img", "(1)>", "stdout", '"message', "\\\\"):
        tab.fill("#console-search", text)
        settle(tab)
        assert lines(tab) == matching(stored, text), text
    tab.fill("#console-search", "saved")
    tab.get_by_label("Rank", exact=True).select_option("1")
    settle(tab)
    assert lines(tab) == matching(stored, "saved", rank=1) != []
    assert tab.locator("mark").all_inner_texts() == ["Saved"] * 5

    number = lines(tab)[2][0]
    tab.locator(".line .at").nth(2).click()
    settle(tab)
    assert in_url(tab, "line") == [str(number)]
    assert tab.get_attribute(".line[aria-current]", "data-line") == str(number)
    assert "".join(map(str, lines(tab))) in "".join(map(str, matching(stored, rank=1)))
    assert tab.locator("main img").count() == 0


def test_paging_back_reaches_every_line_once(tab, served, stored):
    open_part(tab, served.url, "console")
    seen = dict(lines(tab))
    while (earlier := tab.get_by_role("link", name="Earlier lines")).count():
        earlier.click()
        settle(tab)
        assert len(lines(tab)) == 200
        seen |= dict(lines(tab))
    assert sorted(map(list, seen.items())) == matching(stored)
    assert f"{len(seen)} lines · showing 1 to 200" in tab.inner_text("#trial-console")


def test_the_slider_gives_each_steps_own_text_table_and_image(tab, link, stored):
    open_part(tab, link, "text", rank=0)
    assert (
        card(tab, "sample").locator("pre").text_content() == content(stored, "sample", 200).decode()
    )
    tab.get_by_label("Step", exact=True).fill("2")
    assert (
        card(tab, "sample").locator("pre").text_content() == content(stored, "sample", 100).decode()
    )
    assert in_url(tab, "at") == ["100"]

    tab.get_by_role("link", name="Images").click()
    pixels = (
        card(tab, "attention")
        .locator("canvas")
        .evaluate("one => [...one.getContext('2d').getImageData(0, 0, one.width, one.height).data]")
    )
    image = PIL.Image.open(io.BytesIO(content(stored, "attention", 100))).convert("RGBA")
    assert pixels == np.asarray(image).ravel().tolist()

    tab.get_by_role("link", name="Tables").click()
    table = card(tab, "rollouts")
    table.get_by_role("button", name="Show more").click()
    own = json.loads(content(stored, "rollouts", 100))
    assert table.locator("th").all_text_contents() == own["columns"]
    cells = ["–" if cell is None else str(cell) for row in own["rows"] for cell in row]
    assert table.locator("td").all_text_contents() == cells
    assert tab.locator("main img").count() == 0


def test_a_step_without_a_value_names_the_one_shown_and_each_rank_has_its_own(tab, served, stored):
    open_part(tab, served.url, "text", at=149)
    tab.reload()
    settle(tab)
    assert card(tab, "sample").locator(".caption").inner_text() == "step 100"
    own = [content(stored, "sample", 100, rank).decode() for rank in (0, 1)]
    assert tab.locator("figure pre").all_text_contents() == own


def test_histograms_have_the_archives_bins_and_load_only_in_view(tab, link, stored):
    open_part(tab, link, "histogram")
    assert "302 names" in tab.inner_text(".gallery-bar")
    assert sum("part=history" in request.url for request in tab.asked) <= 12
    assert "2 values from 1 to 1 · 1 NaN or ∞" in card(tab, "constant").inner_text()

    tab.fill("#name-filter", "gradient/*.77, logits")
    assert "thinned to 100 of 240 steps" in card(tab, "logits").inner_text()
    name = "layers/gradient/blocks.77"
    over_steps, at_step = card(tab, name).locator(".plot").all()
    over_steps.click()
    settle(tab)
    [step] = map(int, in_url(tab, "at"))
    bins = json.loads(content(stored, name, step))
    assert at_step.evaluate("plot => plot.data[0].x") == bins["counts"]
    corners = over_steps.evaluate(
        "plot => plot.data.slice(0, -1).flatMap(({x, y}) => x.map((at, n) => [at, y[n]]))"
    )
    heights = {y for x, y in corners[::5] if x == step - 25}
    assert bins["min"] in heights and heights <= set(bins["edges"])
    at_step.hover()
    count, low, high = map(
        float, re.split(" from | to ", card(tab, name).locator(".figures").inner_text())
    )
    at = bins["edges"].index(low)
    assert (count, high) == (bins["counts"][at], bins["edges"][at + 1])


def test_a_trial_with_nothing_says_what_to_record(tab, link):
    advice = {"": "init(params=", "console": "otel-ml run", "histogram": "watch_layers"}
    for part, words in (advice | {"image": "otel_ml.Image("}).items():
        open_part(tab, link, part, trial="bare")
        assert words in tab.inner_text(".trial-view")


def test_a_small_report_keeps_to_its_size_and_says_what_it_lacks(
    tab, archive, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial_report, "MAX_BYTES", 40_000)
    monkeypatch.setattr(trial_report, "MAX_TRIALS", 2)
    text = export.report(PageReader(archive, sorted), ["chat"])
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])
    assert sum(len(kept) for _, kept in data["experiments"][0][1]["trials"]) <= 40_000
    (path := tmp_path / "small.html").write_text(text, encoding="utf-8")

    open_part(tab, path.as_uri(), "console")
    assert "the rest is left out of this report" in tab.inner_text("#trial-console")
    open_part(tab, path.as_uri(), "image")
    assert re.search(
        r"has \d of its 5 steps, and only its lowest", card(tab, "attention").inner_text()
    )
    open_part(tab, path.as_uri(), "histogram", names="logits")
    assert "left out of the report" in card(tab, "logits").inner_text()


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ("trial=mistake&part=console", "shows no trial named 'mistake'"),
        ("trial=bare&part=other", "part must be"),
        ("trial=bare&part=values&kind=sound", "kind must be"),
        (f"trial=bare&part=console&line={2**64}", "line must be a whole number"),
        (f"trial=bare&part=console&text={'x' * 501}", "at most 500 characters"),
    ],
    ids=["hidden", "part", "kind", "line", "text"],
)
def test_a_bad_request_is_explained(served, asked, advice):
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.urlopen(f"{served.url}api/trial?experiment=chat&{asked}")
    with refused.value as answer:
        assert (answer.code, advice in json.load(answer)["error"]) == (400, True)


def test_steps_with_nan_or_infinity_are_marked_in_a_histograms_history(tab, tmp_path):
    with otel_ml.init(experiment="chat", trial="lr-0.1", directory=tmp_path, capture=[]) as ctx:
        for step, values in enumerate([[1, 2], [1, "inf"], [1, 3], ["nan", "nan"]]):
            broken, sound = otel_ml.Histogram(list(map(float, values))), otel_ml.Histogram([1, 2])
            ctx.report({"broken": broken, "sound": sound}, step=10 * step)

    def marks(name):
        figure = card(tab, name)
        corners = figure.locator(".plot").first.evaluate("plot => plot.data.at(-2).x")
        return list(zip(corners[::5], corners[1::5], strict=True)), "red:" in figure.inner_text()

    with Served(tmp_path) as served:
        open_part(tab, served.url, "histogram")
        assert marks("broken") == ([(5, 15), (25, 35)], True)
        assert marks("sound") == ([], False)


def test_a_histograms_bins_and_its_steps_are_of_the_same_rank(tmp_path):
    with ui_archive.Pen(tmp_path, "chat") as pen:
        for rank, steps in enumerate([(10, 20), (5, 15, 20, 25)]):
            run = pen.start(0, "lr-0.1", rank, launch="one", world_size=2)
            for step in steps:
                bins = MediaContent.of_bins(Bins.of_counts([0, 1], [step]))
                value = MediaValue.of(pen.origin, run, int(pen.ns(step)), "h", step, bins)
                pen.pipeline.write(value)
    reader = PageReader(str(tmp_path), sorted)

    def ask(request):
        values = json.loads(reader.trial("chat", "lr-0.1", request))["values"]
        return [(one["rank"], one["step"]) for one in values]

    assert ask(HistoryRequest("h")) == [(0, 10), (0, 20)]
    shown = [ask(ValuesRequest("h", "histogram", None, step))[0] for step in (5, 15, None)]
    assert shown == [(0, 10), (0, 10), (0, 20)]
    assert ask(ValuesRequest("h", "histogram", 1, 15)) == [(1, 15)]


def test_a_reports_limit_counts_the_bytes_in_the_file(tmp_path, monkeypatch):
    with ui_archive.Pen(tmp_path, "chat") as pen:
        run = pen.start(0, "lr-0.1")
        for step in range(100):
            said, time_ns = '<a b="c">' * 100, int(pen.ns(step))
            pen.pipeline.write(ConsoleLine.of(pen.origin, run, time_ns, said, "stdout"))
            text = MediaContent.of_text(said)
            pen.pipeline.write(MediaValue.of(pen.origin, run, time_ns, "page", step, text))

    def size(limit):
        monkeypatch.setattr(trial_report, "MAX_BYTES", limit)
        return len(export.report(PageReader(str(tmp_path), sorted), ["chat"]))

    assert 80_000 < size(100_000) - size(0) <= 100_000


def test_the_console_follows_a_running_trial(page, tmp_path):
    def say(message):
        pen.pipeline.write(ConsoleLine.of(pen.origin, run, int(pen.ns(1)), message, "stdout"))
        pen.pipeline.flush()

    with ui_archive.Pen(tmp_path, "chat") as pen, Served(tmp_path) as server:
        run = pen.start(0, "lr-0.1")
        say("first")
        open_part(page, server.url, "console")
        assert lines(page) == [[1, "first"]]
        say("second \x1b[2J")
        page.wait_for_selector('[data-line="2"]')
        assert lines(page) == [[1, "first"], [2, "second \\x1b[2J"]]
        page.goto("about:blank")

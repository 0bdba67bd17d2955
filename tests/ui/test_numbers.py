"""Each number on the page is the archive's own, or says that it is not."""

import math
import random

import numpy as np
import pytest

import otel_ml
from otel_ml._model.records import Sample
from support import cli
from support.ui_archive import ZERO, Pen
from support.ui_browser import chart, drawn, in_url, point, settle, surface, visit

# Each trial's first step, its cadence, how many points it has, and the seconds of a step.
CURVES = {
    "long": (0, 1, 200_000, 0.01),
    "short": (0, 1, 3000, 0.5),
    "sevenths": (3, 7, 20_000, 0.013),
    "rare": (499, 5000, 30, 0.01),
    "late": (150_000, 2, 400, 0.01),
}
REPORT_FLAGS = ("-e", "curves")
SPIKE, NAN = 123_457, 77_777
NOISE = np.random.default_rng(1).normal(0, 1, 3000)
SHAPES = {
    "big": 123_456.789 + np.arange(30) / 1000,
    "close": np.where(np.arange(30) % 2, 0.9999, 0.99995),
    "zigzag": np.arange(30) % 2,
    "spiked": np.where(np.arange(3000) == 1234, 500, NOISE),
    "long-tailed": np.exp(NOISE * 0.9),
    "level": np.where(abs(np.arange(3000) - 2000) < 150, 0.42, 0.01) + NOISE / 1000,
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("archive"), np.random.default_rng(0)
    with Pen(folder, "curves", zero=ZERO) as pen:
        for number, (trial, (first, cadence, count, pace)) in enumerate(CURVES.items()):
            run, steps = pen.start(0, trial), first + cadence * np.arange(count)
            loss = 2 + number / 20 - steps / 400_000 + noise.normal(0, 0.05, count)
            if trial == "long":
                loss[[SPIKE, NAN]] = 3.5, np.nan
            pen.report(run, steps, 1 + steps * pace, {"loss": loss})
            pen.end(2 + steps[-1] * pace, run)
    with Pen(folder, "shapes", zero=ZERO) as pen:
        run = pen.start(0, "t")
        for name, values in SHAPES.items():
            pen.report(run, np.arange(len(values)), 1 + np.arange(len(values)), {name: values})
        pen.end(3001, run)
    with Pen(folder, "in-turn") as pen:
        for at in (0, 60):
            run = pen.start(at, f"t{at}")
            pen.report(run, np.arange(50), at + np.arange(50), {"loss": np.arange(50)})
            pen.sample(at, [Sample("system.cpu.utilization", 1 / 3)], run)
            pen.end(at + 50, run)
    log = tmp_path_factory.mktemp("logs") / "log.csv"
    log.write_text("step,loss\n" + "".join(f"{step},{50 - step}\n" for step in range(50)))
    cli("import", log, "-e", "timeless", "--directory", folder)
    return folder


@pytest.fixture(scope="module")
def truth(archive):
    table = otel_ml.read(archive).metrics("loss", experiment="curves")
    trials, steps, values = (table[name].to_pylist() for name in ("trial", "step", "value"))
    return dict(zip(zip(trials, steps, strict=True), values, strict=True))


def number(text):
    return float(text.lower().removeprefix("step ").replace(",", ""))


def point_at(tab, name, x, height):
    """`height` is a value, or None for the marks at the top."""
    figure, box = drawn(tab, name), surface(tab, name)
    (left, right), (low, high) = figure["range"], figure["heights"]
    up = 0.96 if height is None else (height - low) / (high - low)
    across = (x - left) / (right - left)
    return point(tab, box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])


def within(figure):
    low, high = figure["range"]
    pairs = (
        pair for trace in figure["traces"] for pair in zip(trace["x"], trace["y"], strict=True)
    )
    return sorted((x, y) for x, y in pairs if y is not None and low <= x <= high)


def test_each_value_in_a_tooltip_is_the_archives_at_the_step_that_it_names(tab, link, truth):
    chance, seen, is_live = random.Random(20), set(), link.startswith("http")
    for turn in range(10):
        axis, whole = ("step", 200_000) if turn % 2 else ("time", 2000)
        width = whole / 10 ** chance.uniform(0, 4)
        start = chance.uniform(0, whole - width) * chance.choice([1, 0.01])
        start += ZERO if axis == "time" else 0
        zoom = {axis: f"{start:.3f}_{start + width:.3f}"} if turn > 1 else {}
        visit(tab, link, e="curves", x=axis, smooth=chance.choice([0, 0, 0.8]), **zoom)
        box = surface(tab, "loss")
        for _ in range(5):
            across, down = (chance.uniform(0.03, 0.97) for _ in range(2))
            tip = point(tab, box["x"] + across * box["width"], box["y"] + down * box["height"])
            values = [number(row["value"]) for row in tip["rows"]]
            assert values == sorted(values, reverse=True)
            assert is_live is False or "Thinned" not in tip["text"]
            for row, value in zip(tip["rows"], values, strict=True):
                trial, step = row["who"], number(row["place"] or tip["heading"])
                assert value == truth[trial, step] or math.isnan(truth[trial, step]), tip
                seen.add(trial)
                if axis == "step" and "Thinned in this report" not in tip["text"]:
                    # Another step is named only where the trial has none nearer.
                    asked = int(number(tip["heading"]))
                    away = int(abs(step - asked))
                    nearer = range(asked - away + 1, asked + away)
                    assert not any((trial, one) in truth for one in nearer), tip
    assert len(seen) >= 4


def test_a_spike_or_a_nan_of_one_step_can_be_pointed_at(tab, link):
    for axis in ("step", "time"):
        visit(tab, link, e="curves", x=axis)
        for step, height, text in ((SPIKE, 3.5, "3.5"), (SPIKE, 2.9, "3.5"), (NAN, None, "NaN")):
            beside = step + 500  # By two pixels.
            x = beside if axis == "step" else ZERO + 1 + beside / 100
            tip = point_at(tab, "loss", x, height)

            [row] = [row for row in tip["rows"] if row["closest"]]
            named = number(row["place"] or tip["heading"])
            assert (row["who"], named, row["value"]) == ("long", step, text)


def test_a_report_has_the_live_pages_points_or_says_that_it_is_thinned(tab, served, report):
    figures = []
    for link in (served.url, report):
        visit(tab, link, e="curves", trial="short", time=f"{ZERO + 100}_{ZERO + 150}")
        tab.get_by_role("button", name="Step", exact=True).last.click()
        figures.append(drawn(tab, "loss"))
        assert "thinned" not in tab.inner_text("#model")
    assert figures[0] == figures[1] and len(within(figures[0])) == 103

    visit(tab, report, e="curves", trial="long", x="step", step=f"{SPIKE - 200}_{SPIKE + 200}")
    [trace] = drawn(tab, "loss")["traces"]
    assert trace["symbol"] == "circle" and SPIKE in trace["x"]  # No line pretends to the rest.
    assert "thinned in this report" in tab.inner_text("#model")


def test_numbers_have_all_their_digits_and_ticks_tell_them_apart(tab, served):
    visit(tab, served.url, e="shapes", x="step", step="0_29")
    assert point_at(tab, "big", 0, SHAPES["big"][0])["rows"][0]["value"] == "123,456.789"
    for step, text in ((4, "0.99995"), (5, "0.9999")):
        assert point_at(tab, "close", step, float(text))["rows"][0]["value"] == text
    for name in ("big", "close"):
        labels = chart(tab, name).locator(".ytick text").all_text_contents()
        assert len(set(labels)) == len(labels) > 1

    tab.set_viewport_size({"width": 390, "height": 800})
    visit(tab, served.url, e="curves", x="step", step="123450_123462")
    ticks = chart(tab, "loss").locator(".xtick text")
    assert ticks.all_text_contents() == ["123,450", "123,455", "123,460"]


def test_smoothing_shows_on_a_short_curve_and_beside_the_raw_value(tab, served):
    visit(tab, served.url, e="shapes", x="step", metrics="zigzag", smooth=0.6)

    raw, smooth = (np.ptp(trace["y"][10:30]) for trace in drawn(tab, "zigzag")["traces"])
    [row] = point_at(tab, "zigzag", 21, 1)["rows"]

    assert (raw, round(smooth, 2)) == (1, 0.25)
    assert (row["value"], row["smoothed"]) == ("1", "smoothed 0.625")


def test_only_outliers_are_off_the_scale_and_never_what_was_clicked(tab, served):
    def marked(name):
        return [x for one in drawn(tab, name)["traces"] if "symbol" in one for x in one["x"]]

    visit(tab, served.url, e="shapes", x="step")
    assert [marked(name) for name in ("spiked", "long-tailed", "level")] == [[1234], [], []]
    assert point_at(tab, "spiked", 1234, None)["rows"][0]["value"] == "500"

    visit(tab, served.url, e="shapes", mark=f"{ZERO + 1230}_{ZERO + 1240}")
    assert marked("spiked") == [] and drawn(tab, "spiked")["heights"][1] > 500


def test_curves_that_time_cannot_compare_open_by_step(tab, served):
    for experiment in ("timeless", "in-turn"):
        visit(tab, served.url, e=experiment)
        assert drawn(tab, "loss")["range"] == pytest.approx([0, 49], abs=1)

    # Clock times stand only above what goes by them.
    assert tab.locator(".toolbar .ruler, #model .ruler").filter(visible=True).count() == 0
    assert tab.locator("#lanes .tick").count() and tab.locator("#host-charts .tick").count()
    for key in "+[[[[":
        tab.keyboard.press(key)
    assert in_url(tab, "step") == ["0_25"]
    tab.keyboard.press("x")
    settle(tab)
    assert tab.locator(".toolbar .ruler").is_visible()


def test_a_chart_that_failed_is_tried_again(tab, served):
    tab.route("**/api/chart*", lambda route: route.abort(), times=1)

    visit(tab, served.url, e="shapes", metrics="big")

    tab.locator(".chart .js-line").wait_for(state="attached")
    settle(tab)
    assert tab.inner_text(".chart .message") == ""
    assert sum("api/chart" in request.url for request in tab.asked) == 2
    tab.complaints[:] = [text for text in tab.complaints if "net::ERR_" not in text]

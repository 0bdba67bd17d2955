"""The sweep view, the curves' groups and x axes, and two trials side by side."""

import json
import math
import random
import re

import numpy as np
import pytest

import otel_ml
from support import cli, sweep_page
from support.sweep_page import dots, listed, verdicts
from support.ui_archive import MARKUP, ZERO, Pen
from support.ui_browser import chart, drag, drawn, in_url, point, settle, surface, visit

# Each seed's cadence and last step.
SEEDS = {0: (1, 60), 1: (4, 60), 2: (5, 30)}
LONG = 40_000
REPORT_FLAGS = ("-e", "seeds")


def loss_at(step, lr, seed):
    return 10 - lr * step + seed


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    with Pen(folder, "seeds", zero=ZERO) as pen:
        for number, (lr, seed) in enumerate((lr, seed) for lr in (0.01, 0.1) for seed in SEEDS):
            began, (cadence, last) = 100 * number, SEEDS[seed]
            run = pen.start(
                began, f"{lr}-{seed}", params={"lr": lr, "seed": seed, MARKUP: MARKUP * (lr > 0.05)}
            )
            steps = np.arange(0, last + 1, cadence)
            loss = loss_at(steps, lr, seed)
            loss[(steps > 44) & (number == 4)] = np.nan
            pen.report(run, steps, began + 1 + steps / 2, {"loss": loss, "wobble": steps % 3})
            tens = np.arange(10, last + 1, 10)
            pen.report(run, tens, began + 1 + tens / 2, {"tokens": tens * 1000 * (seed + 1)})
            pen.end(began + 40, run)
    with Pen(folder, "long", zero=ZERO) as pen:
        for number, cadence in enumerate((1, 7)):
            run, steps = pen.start(500 * number, f"t{number}"), np.arange(0, LONG, cadence)
            loss = np.random.default_rng(number).normal(2 + number / 9, 0.1, len(steps))
            columns = {"loss": loss, "tokens": steps * 512 * (number + 1)}
            pen.report(run, steps, 500 * number + 1 + steps / 100, columns)
            pen.end(500 * number + 402, run)
    with Pen(folder, "epochs", zero=ZERO) as pen:
        for number in range(2):
            run, done = pen.start(number, f"t{number}", params={"seed": number}), np.arange(30)
            pen.report(run, done % 10, 3 + done, {"loss": 30 - done})
            pen.report(run, done[::5] % 10, 3.1 + done[::5], {"tokens": 100 * done[::5]})
            pen.end(40, run)
    return folder


def number(text):
    return float(re.search(r"-?[\d,]+\.?\d*(e-?\d+)?", text)[0].replace(",", ""))


def point_at(tab, x, value):
    figure, box = drawn(tab, "loss"), surface(tab, "loss")
    (left, right), (low, high) = figure["range"], figure["heights"]
    across, up = (x - left) / (right - left), (value - low) / (high - low)
    return point(tab, box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])


@pytest.mark.parametrize("size", [200, pytest.param(2000, marks=pytest.mark.soak)])
def test_trials_of_every_kind_are_drawn_explained_and_brushed(tab, served, archive, size):
    sweep_page.random_search(archive, search := f"search-{size}", size)
    read = otel_ml.read(archive)
    params = {
        r["trial"]: json.loads(r["params"])
        for r in read.trials(experiment=search).select(["trial", "params"]).to_pylist()
    }
    losses = {r["trial"]: r["last"] for r in read.summary("loss", experiment=search).to_pylist()}
    visit(tab, served.url, e=search)
    assert not [asked for asked in tab.asked if re.search("api/(sweep|roles)", asked.url)]
    tab.get_by_role("link", name="Sweep").click()
    settle(tab)

    said = verdicts(tab)
    assert {name for name in said if said[name] == "matters"} == {"optimizer.lr", "optimizer.name"}
    assert (said["seed"], said["output_dir"], said["amp"]) == ("seed", "label", "not_shown")
    assert "failed or lost" in tab.inner_text("#mattered")
    rates = np.log([one["optimizer"]["lr"] for one in params.values()])
    expected = np.sort((rates - rates.min()) / np.ptp(rates))
    assert sorted(x for x, _ in dots(tab, "optimizer.lr")) == pytest.approx(expected)
    broken = sum(math.isnan(loss) for loss in losses.values())
    at_nan = sweep_page.tick(tab, "last:loss", "NaN")
    assert sum(y == pytest.approx(at_nan) for _, y in dots(tab, "amp")) == broken > 0

    sweep_page.brush(tab, "optimizer.lr", 0.3, 0.6)
    sweep_page.brush_tick(tab, "momentum", "not set")
    sweep_page.brush_tick(tab, "amp", "true")
    low, high = map(float, re.findall(r"lr[<>]=(\S+)", *in_url(tab, "filter")))
    assert np.log([low, high]) == pytest.approx(
        rates.min() + np.ptp(rates) * np.array([0.3, 0.6]), abs=0.3
    )
    wanted = {
        trial
        for trial, one in params.items()
        if low <= one["optimizer"]["lr"] <= high and "momentum" not in one and one["amp"]
    }
    assert listed(tab) == wanted != set()
    assert len(dots(tab, "amp", "listed")) == len(wanted)
    tab.go_back()
    settle(tab)
    assert len(dots(tab, "amp", "listed")) > len(wanted)


def test_a_dot_gives_the_archives_value_and_chooses_its_row(tab, link):
    visit(tab, link, e="seeds", tab="sweep", result="loss")
    assert "6 trials are few" in tab.inner_text("#mattered")
    assert verdicts(tab) == {"lr": "together", MARKUP: "together", "seed": "seed"}
    assert tab.locator("main img").count() == 0

    highest = max(dot for dot in dots(tab, "lr") if dot[0] == 0)
    x, y = sweep_page.place(tab, "lr", *highest)
    tab.mouse.move(x, y)
    tab.wait_for_selector('tr.hot[data-trial="0.01-2"]')
    assert number(tab.inner_text("#tooltip .reading b")) == loss_at(30, 0.01, 2)
    tab.mouse.click(x, y)
    settle(tab)
    assert in_url(tab, "trial") == ["0.01-2"]
    assert dots(tab, "seed", "front")[0] == [1, highest[1]]


def test_a_group_is_the_mean_of_its_seeds_whatever_their_cadence_and_length(tab, link):
    visit(tab, link, e="seeds", x="step")
    tab.click(".group-choice summary")
    tab.get_by_role("checkbox", name="lr", exact=True).check()
    tab.click("h1")
    settle(tab)
    assert in_url(tab, "group") == ["lr"]
    assert re.findall(r"lr=[\d.]+|\d trials", tab.inner_text(".group-legend")) == [
        "lr=0.01",
        "3 trials",
        "lr=0.1",
        "3 trials",
    ]

    for step, seeds, place in (
        (13, [0, 1, 2], "3 trials"),
        (37, [0, 1], "2 of 3 trials"),
        (52, [0], "1 of 3 trials, 1 NaN"),
    ):
        values = [loss_at(step, 0.1, seed) for seed in seeds]
        tip = point_at(tab, step, np.mean(values))
        (row,) = (row for row in tip["rows"] if row["who"] == "lr=0.1")
        assert (tip["heading"], row["place"]) == (f"Step {step}", place)
        assert number(row["value"]) == pytest.approx(np.mean(values)) and row["value"][0] == "≈"
        ends = [number(end) for end in row["smoothed"].split(" to ") if end]
        assert ends == pytest.approx([min(values), max(values)] if len(seeds) > 1 else [])
    band = drawn(tab, "loss")["traces"][0]
    edges = [y for x, y in zip(band["x"], band["y"], strict=True) if x == 13]
    assert edges == pytest.approx([loss_at(13, 0.01, 2), loss_at(13, 0.01, 0)])

    visit(tab, link, e="seeds", x="along", by="wobble", group="lr")
    assert "not grouped" in chart(tab, "loss").locator("xpath=../..").inner_text()


def test_a_metric_of_another_cadence_as_the_x_axis_names_its_own_step(tab, link):
    visit(tab, link, e="seeds", trial="0.1-2")
    tab.get_by_label("Another x axis").select_option(label="tokens")
    tab.reload()
    settle(tab)

    (line,) = drawn(tab, "loss")["traces"]
    assert line["x"] == [30_000, 30_000, 60_000, 60_000, 90_000, None]
    assert "2 points without x" in tab.inner_text('[data-name="loss"] .notes')
    tip = point_at(tab, 60_000, loss_at(25, 0.1, 2))
    assert tip["heading"] == "tokens 60,000"
    assert [(row["place"], row["value"]) for row in tip["rows"]] == [
        ("step 25, x 60,000 of step 20", "9.5")
    ]

    tab.get_by_label("Another x axis").select_option(label="Since start")
    assert drawn(tab, "loss")["traces"][0]["x"][:3] == [1, 3.5, 6]


def test_steps_that_begin_again_get_the_x_of_their_own_epoch(tab, served):
    visit(tab, served.url, e="epochs", trial="t0", x="along", by="tokens")

    (line,) = drawn(tab, "loss")["traces"]
    assert line["x"][:30] == [500 * (done // 5) for done in range(30)]


def test_trials_that_ran_at_once_are_grouped_by_step(tab, served):
    for grouped, axis in (({}, "time"), ({"group": "seed"}, "step")):
        visit(tab, served.url, e="epochs", **grouped)
        assert tab.get_attribute('figure[data-name="loss"]', "data-axis") == axis


def test_a_tooltip_names_the_drawn_axis_while_another_is_fetched(tab, served):
    visit(tab, served.url, e="seeds", trial="0.1-2", x="along", by="tokens")
    box, held = surface(tab, "loss"), []
    tab.route("**/api/chart*", lambda route: held.append(route))
    tab.get_by_label("Another x axis").select_option(label="wobble")
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    assert tab.inner_text("#tooltip .when") == "tokens 60,000"
    tab.unroute_all()
    settle(tab)


def test_a_row_that_thinning_left_out_has_the_smoothed_value_of_its_own_step(tab, served):
    visit(tab, served.url, e="long", x="step", smooth=0.3)
    lines = dict(zip(("t0", "t1"), drawn(tab, "loss")["traces"][-2:], strict=True))
    box, refined = surface(tab, "loss"), 0

    for share in (0.2, 0.35, 0.5, 0.65):
        tip = point(tab, box["x"] + share * box["width"], box["y"] + 50)
        for row in tip["rows"]:
            step, line = number(row["place"] or tip["heading"]), lines[row["who"]]
            places, heights = np.array([line["x"], line["y"]], float)[:, :-1]
            refined += step not in places
            assert number(row["smoothed"]) == pytest.approx(
                np.interp(step, places, heights), abs=6e-4
            )
    assert refined


@pytest.mark.parametrize("axis", ["elapsed", "along"])
def test_tooltips_are_the_archives_own_on_thinned_and_zoomed_axes(tab, served, archive, axis):
    table = otel_ml.read(archive).metrics("loss", experiment="long")
    trials, steps, values = (table[name].to_pylist() for name in ("trial", "step", "value"))
    truth, chance = (
        dict(zip(zip(trials, steps, strict=True), values, strict=True)),
        random.Random(0),
    )
    visit(tab, served.url, e="long", x=axis, by="tokens")

    for _ in range(3):
        box = surface(tab, "loss")
        for _ in range(3):
            tip = point(tab, box["x"] + chance.uniform(0.05, 0.45) * box["width"], box["y"] + 50)
            assert {row["who"] for row in tip["rows"]} == {"t0", "t1"}
            for row in tip["rows"]:
                step = number(row["place"])
                assert number(row["value"]) == truth[row["who"], step]
                per_step = 0.01 if axis == "elapsed" else 512 * (int(row["who"][1]) + 1)
                x = step * per_step + (axis == "elapsed")
                assert abs(x - number(tip["heading"])) <= (1e-9 if row["closest"] else 4 * per_step)
        drag(tab, "loss", 0.2, 0.3)
    assert in_url(tab, axis) and "thinned" not in tab.inner_text('[data-name="loss"] .notes')


def test_two_trials_side_by_side_say_what_diff_says(tab, link, archive):
    visit(tab, link, e="seeds", tab="sweep", trial=["0.01-0", "0.1-0"])
    tab.get_by_role("link", name="Compare the two").click()
    settle(tab)

    sweep_page.assert_says(tab, cli("diff", archive, "seeds/0.01-0", "seeds/0.1-0").stdout)
    assert MARKUP in tab.inner_text(".comparison") and tab.locator("main img").count() == 0


def test_b_may_be_of_another_experiment_or_be_missing(tab, served, archive):
    visit(tab, served.url, e="seeds", tab="compare")
    tab.get_by_label("Experiment of B").select_option("long")
    settle(tab)
    tab.get_by_label("Trial B").select_option("t1")
    tab.get_by_role("button", name="Swap").click()
    tab.reload()
    settle(tab)
    sweep_page.assert_says(tab, cli("diff", archive, "long/t1", "seeds/0.01-0").stdout)

    visit(tab, served.url, e="long", tab="compare", b="gone")
    assert "No trial is named 'gone' in 'long'." in tab.inner_text(".comparison")
    visit(tab, served.url, e="long", tab="sweep")
    assert "differ in no parameter" in tab.inner_text(".sweep")
    tab.complaints[:] = [one for one in tab.complaints if "400" not in one]


def test_a_live_sweep_gains_its_trials(tab, served, archive):
    def train(lr):
        with otel_ml.init("live", f"t{lr}", {"lr": lr}, directory=archive) as ctx:
            ctx.report({"loss": lr}, step=1)

    train(1)
    visit(tab, served.url, e="live", tab="sweep")
    assert "needs two trials" in tab.inner_text(".sweep")
    train(2)
    tab.wait_for_selector('#mattered:has-text("2 trials are few")')
    settle(tab)
    assert sorted(dots(tab, "lr")) == [[0, 0], [1, 1]]

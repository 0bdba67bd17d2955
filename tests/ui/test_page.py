"""The page, driven in Chromium."""

import pytest

import otel_ml
from support import terminal, wait_for
from support.ui_archive import MARKUP, ZERO
from support.ui_browser import Served, chart, drag, drawn, finding, in_url, settle, visit


@pytest.fixture
def sweep(page, served):
    visit(page, served.url, e="vit-sweep")
    return page


def rows(page):
    return page.locator("#trials tbody .trial").all_inner_texts()


def colours(page, name):
    return {trace["color"] for trace in drawn(page, name)["traces"]}


def tint(locator):
    return locator.first.evaluate("element => getComputedStyle(element).getPropertyValue('--tint')")


def points_within(figure):
    low, high = figure["range"]
    return sum(x is not None and low <= x <= high for t in figure["traces"] for x in t["x"])


def test_an_experiment_is_found_and_opens_with_its_verdict(page, served):
    visit(page, served.url)
    assert page.locator(".home tbody tr").count() == 3

    page.keyboard.press("/")
    page.keyboard.type("vit")
    assert page.locator(".home tbody a").all_inner_texts() == ["vit-sweep"]
    page.keyboard.press("Enter")
    page.wait_for_selector("#verdict")
    settle(page)

    verdict = page.inner_text("#verdict")
    assert "diverging: loss > 20" in verdict and "slow-steps" not in verdict  # That one cleared.
    assert "FloatingPointError" in verdict and "Lost" in verdict and "It became NaN" in verdict
    assert finding(page, "Straggler").is_visible()
    assert page.locator("#trials th").all_text_contents()[4:6] == ["lr", "batch"]
    assert "vit-b16" not in page.inner_text("#trials")  # The same in every trial.
    assert "spot reclaimed" in page.inner_text("#cluster")
    assert "3 MiB" in page.inner_text("#delivery") and "120" in page.inner_text("#delivery")
    assert page.locator("#lanes .labels .lane", has_text="GPU").count() == 6
    assert page.locator("#lanes .queue .bar").count() == 4
    crashed = page.locator(".held:has(.crash)").evaluate_all("all => all.map(e => e.dataset.trial)")
    assert sorted(crashed) == ["big-batch", "hot-lr", "spot"]
    assert page.locator(".held .alarm").count() == 2
    assert page.locator(".held[data-trial=baseline] .checkpoint").count() == 5
    # Charts that are out of sight have cost nothing.
    assert not any("Nodes" in request.url for request in page.asked)
    assert len(drawn(page, "Nodes")["traces"]) == 4


def test_trials_are_sorted_filtered_and_compared_in_their_own_colours(sweep):
    sweep.get_by_role("button", name="Highest val/acc").click()
    assert rows(sweep)[:2] == ["big-batch", "two-gpus"]

    sweep.fill("#trial-filter", "lr>0.001 finished")
    assert rows(sweep) == ["big-batch", "two-gpus"]
    assert len(colours(sweep, "loss")) == 2

    sweep.fill("#trial-filter", "")
    pair = ["baseline", "small-lr"]
    for trial in pair:
        sweep.get_by_label(f"Compare {trial}").check()

    assert in_url(sweep, "trial") == pair
    in_table = [tint(sweep.locator(f"#trials [data-trial={trial}]")) for trial in pair]
    assert in_table == [tint(sweep.locator(f"#lanes [data-trial={trial}]")) for trial in pair]
    assert colours(sweep, "loss") == colours(sweep, "GPU utilisation") == set(in_table)
    assert len(set(in_table)) == 2


def test_one_drag_zooms_everything_fetches_detail_and_is_kept_in_the_url(sweep):
    sweep.get_by_label("Compare baseline").check()
    whole = drawn(sweep, "loss")
    assert points_within(whole) < 1100
    assert max(filter(None, whole["traces"][0]["y"][500:])) == 5.5  # A spike of one step in 4,000.

    drag(sweep, "loss", 0.2, 0.25)

    close = drawn(sweep, "loss")
    low, high = close["range"]
    assert (high - low) / (whole["range"][1] - whole["range"][0]) == pytest.approx(0.05, abs=0.003)
    assert points_within(close) == pytest.approx((high - low) / 0.5, abs=1)  # Every step.
    assert drawn(sweep, "GPU memory")["range"] == drawn(sweep, "Nodes")["range"] == [low, high]
    assert sweep.locator("#lanes .bar", has_text="cosine").count() == 0

    sweep.reload()
    settle(sweep)
    assert drawn(sweep, "loss") == close
    sweep.go_back()
    assert drawn(sweep, "loss") == whole


def test_the_cursor_is_at_one_place_in_every_chart(sweep):
    box = chart(sweep, "val/acc").bounding_box()
    x = round(box["x"] + box["width"] * 0.3)
    sweep.mouse.move(x, box["y"] + 40)

    lefts = sweep.locator(".cursor:visible").evaluate_all(
        "all => all.map(e => Math.round(e.getBoundingClientRect().left))"
    )
    assert len(lefts) >= 4 and set(lefts) == {x}
    assert "baseline" in sweep.inner_text("#tooltip") and "cosine" not in sweep.inner_text(
        "#tooltip"
    )


def test_a_finding_zooms_to_its_time_and_trial(sweep, archive):
    findings = otel_ml.read(archive).findings(experiment="vit-sweep").to_pylist()
    straggler = next(found for found in findings if found["kind"] == "straggler")
    start, end = straggler["start"].timestamp(), straggler["end"].timestamp()

    finding(sweep, "Straggler").click()

    assert in_url(sweep, "trial") == ["two-gpus"]
    for name in ("time/step", "GPU utilisation"):
        low, high = drawn(sweep, name)["range"]
        assert low < start < end < high and high - low < 1.5 * (end - start)
    assert len(drawn(sweep, "time/step")["traces"]) == 2  # Each rank.
    assert "vit-b16" in sweep.inner_text("#details")


def test_steps_run_again_are_apart_and_a_divergence_flattens_nothing(page, served):
    visit(page, served.url, e="vit-sweep", x="step", trial="big-batch")
    again, *_ = (t for t in drawn(page, "loss")["traces"] if t.get("dash"))
    assert (again["x"][0] <= 1500, again["x"][-2]) == (True, 2399)

    visit(page, served.url, e="vit-sweep", x="step")
    figure = drawn(page, "loss")
    [nans] = [trace for trace in figure["traces"] if trace.get("symbol") == "x-thin"]
    assert nans["x"][0] == 1690
    assert figure["heights"][1] < 12

    page.locator("[data-name=loss]").get_by_role("button", name="off the scale").click()
    assert drawn(page, "loss")["heights"][1] > 30_000


def test_the_keyboard_drives_the_view(sweep):
    sweep.get_by_label("Compare baseline").focus()
    for key in ("ArrowDown", "Space", "x", "l", "+"):
        sweep.keyboard.press(key)

    assert in_url(sweep, "trial") == ["small-lr"]
    assert sweep.evaluate("document.activeElement.ariaLabel") == "Compare small-lr"
    figure = drawn(sweep, "loss")
    assert figure["range"] == [1000, 2999] and figure["heights"][1] < 1  # Logarithms.

    def roughness(trace):
        return sum(abs(a - b) for a, b in zip(trace["y"][:-2], trace["y"][1:-1], strict=True))

    sweep.get_by_label("Smooth").press("End")
    raw, smooth = drawn(sweep, "loss")["traces"]
    assert roughness(smooth) < roughness(raw) / 10

    light = colours(sweep, "loss")
    sweep.keyboard.press("t")
    assert sweep.get_attribute("html", "data-theme") == "dark"
    assert colours(sweep, "loss").isdisjoint(light)
    for key in ("0", "Escape"):
        sweep.keyboard.press(key)
    assert in_url(sweep, "step") == in_url(sweep, "trial") == []


def test_five_hundred_metrics_cost_only_those_in_view(page, served):
    visit(page, served.url, e="many-names")
    assert sum("api/chart" in request.url for request in page.asked) <= 6
    assert "worker 1" in page.inner_text("#lanes")

    page.fill("#metric-filter", "layer49*9/, layer7/")
    assert page.locator("#model h4").all_inner_texts() == ["layer7/norm", "layer499/norm"]
    assert drawn(page, "layer499/norm")["traces"][0]["y"][:2] == [499, 1]

    page.fill("#metric-filter", "((")
    assert "No metric matches" in page.inner_text("#model")


def test_markup_in_names_stays_text(page, served):
    visit(page, served.url)
    page.get_by_role("link", name=MARKUP).click()
    page.wait_for_selector("#verdict")
    page.get_by_label(f"Compare {MARKUP}").check()

    assert rows(page) == [MARKUP, "__proto__"]
    for part in ("#top", "#verdict", "#details", "#lanes", "#model", "#cluster", "#delivery"):
        assert MARKUP in page.inner_text(part), part
    for target in (chart(page, MARKUP).locator(".."), page.locator("#lanes .bar").first):
        target.hover(position={"x": 200, "y": 8})
        assert MARKUP in page.inner_text("#tooltip")
    assert page.locator("body img, body script, main a:not([href^='#'])").count() == 0


def test_a_live_job_appears_and_grows_and_the_zoom_stays(page, tmp_path):
    (folder := tmp_path / "live").mkdir()
    with Served(folder, "-e", "job") as server:
        visit(page, server.url)
        assert "Nothing is recorded here yet" in page.inner_text("main")

        with otel_ml.init("job", "first", directory=folder) as ctx:
            for step in range(100):
                ctx.report({"loss": 1.0}, step=step)
            ctx.flush(60)
            page.get_by_role("link", name="job").wait_for()
            visit(page, f"{server.link}&x=step&step=50_150")
            wait_for(lambda: page.get_by_role("img", name="Chart of loss").count())
            assert page.inner_text(".pulse") == "Live"

            ctx.report({"loss": 7.25}, step=120)
            wait_for(lambda: 7.25 in drawn(page, "loss")["traces"][0]["y"])

            assert drawn(page, "loss")["range"] == [50, 150]
            wait_for(lambda: "7.25" in page.inner_text("#trials"))
        wait_for(lambda: "finished" in page.inner_text("#trials"))
        assert page.complaints == []

    # A chart whose request was under way says so too.
    page.get_by_text("The server does not answer").first.wait_for()
    assert "finished" in page.inner_text("#trials")
    page.goto("about:blank")
    page.complaints[:] = [text for text in page.complaints if "net::ERR_" not in text]


def test_a_link_to_nothing_says_so_and_a_garbled_one_still_opens(page, served):
    visit(page, served.url, e="vit-sweep", time="9_x", smooth="lots", trial="gone", sort="best:?")
    assert len(colours(page, "val/acc")) == 8
    assert drawn(page, "val/acc")["range"][0] == pytest.approx(ZERO, abs=60)

    visit(page, served.url, e="other")
    assert "No experiment is named 'other'" in page.inner_text("main")
    page.goto("about:blank")
    page.complaints[:] = [text for text in page.complaints if "404" not in text]


def test_a_narrow_window_needs_no_sideways_scrolling(sweep):
    sweep.set_viewport_size({"width": 360, "height": 700})

    wait_for(lambda: chart(sweep, "loss").locator("svg").first.bounding_box()["width"] < 360)
    assert sweep.evaluate("document.documentElement.scrollWidth") == 360


def test_a_token_leaves_the_address_and_travels_only_in_a_header(page, archive):
    token = "correct-horse-battery-staple"
    with Served(archive, env={"OTEL_ML_UI_TOKEN": token}) as server:
        visit(page, server.url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        page.get_by_text("That token was refused").wait_for()
        page.complaints[:] = [text for text in page.complaints if "401" not in text]

        page.goto("about:blank")
        visit(page, server.url, e="many-names", token=token)
        assert rows(page) == ["only"] and token not in page.url
        page.reload()
        settle(page)
        assert rows(page) == ["only"]
        page.goto("about:blank")

    assert token not in server.output
    assert not any(token in r.url.partition("#")[0] for r in page.asked)
    assert not any(r.headers.get("referer") for r in page.asked)


def test_a_metric_of_unknown_direction_has_no_best(page, tmp_path):
    for trial, modes in (("a", {"told": "max"}), ("b", None)):
        with otel_ml.init("e", trial, modes=modes, sample_interval_s=0) as ctx:
            for value in (1, 7 if modes else 9, 2):
                ctx.report({"margin": value, "told": value})
    terminal.run("ui", "--export", "report.html")

    visit(page, (tmp_path / "report.html").as_uri())
    page.get_by_role("button", name="Wide").click()

    assert page.inner_text("#trials tbody b") == "9"
    headings = page.locator("#trials th button").evaluate_all("all => all.map((b) => b.title)")
    advice = 'For a best, say min or max: init(modes={"margin": "max"})'
    assert headings[2:5] == [f"Last margin. {advice}", "Last told", "Highest told"]

import pytest

from support import terminal, ui_archive, ui_browser, ui_faults


@pytest.fixture(scope="module")
def window():
    """A laptop's. Tests share it so that Plotly is fetched and compiled once."""
    with ui_browser.chromium() as browser:
        context = browser.new_context(viewport={"width": 1440, "height": 1000}, timezone_id="UTC")
        context.set_default_timeout(ui_browser.PATIENCE_MS)
        yield context


def new_tab(window):
    tab = window.new_page()
    tab.complaints, tab.asked = [], []
    tab.on("console", lambda m: m.type in ("error", "warning") and tab.complaints.append(m.text))
    tab.on("pageerror", lambda error: tab.complaints.append(error.stack))
    tab.on("request", lambda request: tab.asked.append(request))
    return tab


@pytest.fixture
def page(window):
    """A new tab. A complaint on its console fails the test, unless the test removes it."""
    tab = new_tab(window)
    yield tab
    tab.close()
    assert tab.complaints == []


@pytest.fixture(scope="module")
def open_tab(window, served):
    with new_tab(window) as tab:
        ui_browser.visit(tab, served.url)
        yield tab


@pytest.fixture
def tab(open_tab, served):
    """Like `page`, at the list of experiments. It is shared: loading Plotly is most of a test."""
    size = open_tab.viewport_size
    ui_browser.visit(open_tab, f"{served.url}#")
    open_tab.complaints.clear()
    open_tab.asked.clear()
    yield open_tab
    open_tab.unroute_all()
    open_tab.set_viewport_size(size)
    assert open_tab.complaints == []


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The experiments `vit-sweep` and `many-names`, and one with markup wherever text can go."""
    folder = tmp_path_factory.mktemp("archive")
    ui_archive.sweep(folder, zero=ui_archive.ZERO)
    ui_archive.marked_up(folder)
    with ui_archive.Pen(folder, "many-names") as pen:
        run = pen.start(0, "only")
        pen.report(run, [0, 1], [1, 2], {f"layer{n}/norm": [n, 1] for n in range(500)})
        pen.end(3, run)
    return folder


@pytest.fixture(scope="module")
def served(archive, tmp_path_factory):
    env = {"OTEL_ML_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "OTEL_ML_UI_TOKEN": ""}
    with ui_browser.Served(archive, env=env) as server:
        yield server
    assert server.output.splitlines()[1:] == ["Press Ctrl-C to stop."]
    assert server.process.returncode == 0


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """The folder of a real crash, hang and straggler, and when the first two came."""
    folder = tmp_path_factory.mktemp("archive")
    return folder, ui_faults.record(folder)


def exported(tmp_path_factory, archive, *flags):
    path = tmp_path_factory.mktemp("report") / "report.html"
    terminal.run("ui", archive, *flags, "--export", path)
    return path.as_uri()


@pytest.fixture(scope="session")
def jobs_report(jobs, tmp_path_factory):
    return exported(tmp_path_factory, jobs[0])


@pytest.fixture(scope="module")
def report(archive, request, tmp_path_factory):
    """The address of the module's `archive` as one file, exported with its `REPORT_FLAGS`."""
    return exported(tmp_path_factory, archive, *getattr(request.module, "REPORT_FLAGS", ()))


@pytest.fixture(scope="module", params=["live", "report"])
def link(request, served, report):
    """The page, and then its report."""
    return served.url if request.param == "live" else report

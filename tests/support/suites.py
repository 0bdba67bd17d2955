"""Which `make` target runs a test. This is a pytest plugin, and the only place that says so.

A test belongs to the first suite below that names it, and otherwise to `quick`, which is
`make test`. It gets the suite's name as a mark. An entry is a folder or file under tests/, or
`file::function`.
"""

import pathlib

import pytest

TESTS = pathlib.Path(__file__).resolve().parents[1]
DEFAULT = "quick"

SUITES = {
    # Needs torch or another training framework.
    "frameworks": [
        "integrations",
    ],
    # Installs from the package index.
    "install": [
        "test_install.py",
    ],
    # Starts Ray, or tests what only runs on it.
    "ray": [
        "alarms/test_endings_on_ray.py",
        "alarms/test_ray.py",
        "on_ray",
    ],
    # Starts the Collector, Prometheus, promtool, SeaweedFS or Kubernetes.
    "servers": [
        "alarms/test_kuberay.py",
        "alarms/test_prometheus.py",
        "alarms/test_promql.py",
        "collector",
        "destinations/test_prometheus.py",
        "destinations/test_promql_dashboard.py",
        "read/test_compact_faults.py",
        "storage/test_stores.py::test_everything_works_on_seaweedfs",
        "ui/test_grafana.py",
    ],
    # Tests the page, for the most part in Chromium.
    "browser": [
        "ui",
    ],
    # Needs nothing more, but goes through many faults or much data, or waits on real time.
    "long": [
        "alarms/test_definitions.py",
        "alarms/test_explaining.py",
        "alarms/test_skipping.py",
        "alarms/test_watch.py",
        "analysis/test_accuracy.py",
        "analysis/test_real_processes.py",
        "analysis/test_traces.py",
        "checkpoints/test_clean_up.py::test_what_is_kept_is_what_a_plain_sort_keeps",
        "checkpoints/test_kills.py",
        "checkpoints/test_sharded.py",
        "cli/test_diff.py::test_a_real_change_is_traced_to_its_line_though_all_lines_moved",
        "cli/test_logs.py::test_follow_waits_for_the_trial_and_prints_each_line_once",
        "convert/test_again.py",
        "convert/test_fuzz.py",
        "destinations/test_aws_trouble.py",
        "destinations/test_wide_sweep.py",
        "model/test_agreement.py",
        "read/test_compact_unasked.py",
        "read/test_parts_agree.py",
        "read/test_purge.py::test_on_s3",
        "read/test_reading.py::test_a_journal_cut_at_any_byte_reads_as_a_prefix",
        "record/test_disk_faults.py",
        "run/test_passing_on.py",
        "ship/test_bad_days.py",
        "ship/test_recovery.py",
        "storage/test_stores.py",
        "test_tutorial.py",
    ],
}

# These also run on the oldest and the newest Python. Between them they use every dependency but
# Ray, and whatever leans on the interpreter: frames, forks, threads at exit, signals and pickles.
CORE = [
    "alarms/test_kuberay.py",
    "alarms/test_live.py",
    "api/test_copies.py",
    "api/test_lifecycle.py",
    "api/test_unattended.py",
    "cli/test_app.py",
    "cli/test_export.py",
    "cli/test_ls.py",
    "cli/test_show.py",
    "collect/test_gpu.py",
    "collect/test_host.py",
    "collect/test_stacks.py",
    "collect/test_stalls.py",
    "convert/test_event_files.py",
    "convert/test_mlflow.py",
    "convert/test_tables.py",
    "destinations/test_katib.py",
    "destinations/test_prometheus.py::test_a_value_logged_once_is_in_every_scrape",
    "destinations/test_prometheus.py::test_the_page_is_gzipped_text_whatever_else_is_asked_for",
    "destinations/test_s3.py::test_a_batch_that_fails_part_way_is_resumed",
    "destinations/test_s3.py::test_sending_again_changes_no_object",
    "format",
    "model/test_configs.py",
    "read/test_compact.py::test_a_query_fetches_only_the_rows_that_it_asks_for",
    "read/test_compact.py::test_small_parts_are_merged_and_large_ones_are_left",
    "read/test_compact.py::test_the_files_are_plain_parquet_sorted_by_name_and_step",
    "read/test_media.py::test_what_a_job_reported_is_listed_and_given_back",
    "read/test_sql.py",
    "record/test_rich_values.py",
    "record/test_scalars.py",
    "record/test_values.py",
    "run/test_endings.py",
    "ship/test_in_helper.py",
    "ship/test_shipping.py",
    "test_released.py",
    "ui/test_reading.py",
    "ui/test_server.py",
]


def is_named(item, entries):
    path = item.path.relative_to(TESTS)
    names = {path.as_posix(), *(folder.as_posix() for folder in path.parents)}
    names.add(f"{path.as_posix()}::{item.originalname}")
    return not names.isdisjoint(entries)


def suite_of(item):
    return next((suite for suite, entries in SUITES.items() if is_named(item, entries)), DEFAULT)


def pytest_configure(config):
    for mark in (DEFAULT, *SUITES, "core"):
        config.addinivalue_line("markers", f"{mark}: set by tests/support/suites.py")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(suite_of(item))
        if is_named(item, CORE):
            item.add_marker("core")

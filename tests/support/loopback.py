"""Switches off every library's call-home, so that tests and benchmarks stay on this machine."""

import os
import pathlib
import shutil
import tempfile

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
}

# The user's own settings would name real servers, and hold the keys to them.
_ACCOUNTS = ("AWS_", "WANDB_", "MLFLOW_", "DATABRICKS_")
_ROUTES = ("http_proxy", "https_proxy", "ray_address")


def isolate():
    """Change this process's environment, and return the function that removes its new HOME."""
    home = pathlib.Path(tempfile.mkdtemp(prefix="otel-ml-home-"))
    # Without this file, Ray asks the cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    for name in list(os.environ):
        if name.startswith(_ACCOUNTS) or name.lower() in _ROUTES:
            del os.environ[name]
    os.environ.update(QUIET, HOME=str(home))
    return lambda: shutil.rmtree(home, ignore_errors=True)

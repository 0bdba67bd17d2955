import otel_ml
from support import ROOT, python_blocks

USERS_OWN = """
import otel_ml, ray.train
batches = lambda epoch: [(2 * epoch, 1.0), (2 * epoch + 1, 0.5)]
train_on, evaluate = lambda batch: batch, lambda: 0.9
"""


def test_the_examples_of_the_ray_page_run(driver, tmp_path):
    sweep, train, pretrain = python_blocks(ROOT / "docs/guides/ray.md")
    source = "\n".join([USERS_OWN, train, sweep.replace("/mnt/results", str(tmp_path)), pretrain])

    def run():
        names = {"__name__": "page"}
        exec(source, names)
        return [type(callback).__name__ for callback in names["run_config"].callbacks]

    assert driver.call(run) == ["TrainCallback"]
    summary = otel_ml.read(tmp_path / "sweep/otel-ml-data").summary("loss", "accuracy")
    counts = dict(zip(summary["name"].to_pylist(), summary["count"].to_pylist(), strict=True))
    assert counts == {"loss": 20, "accuracy": 10}

"""Real progress bars. Each is followed by a line that names it."""

import sys

STEPS = 60


def plain_tqdm():
    from tqdm import tqdm

    for step in tqdm(range(STEPS), desc="train", mininterval=0, miniters=1):
        if step in (20, 40):
            tqdm.write(f"saved {step}", file=sys.stderr)


def nested_tqdm():
    from tqdm import tqdm

    eager = {"mininterval": 0, "miniters": 1}
    for epoch in tqdm(range(3), desc="epochs", **eager):
        for _ in tqdm(range(STEPS // 3), desc="batches", leave=False, **eager):
            for _ in tqdm(range(2), desc="micro", leave=False, **eager):
                pass
        tqdm.write(f"epoch {epoch} done", file=sys.stderr)


def keras_bar():
    import keras

    for epoch in range(2):
        print(f"Epoch {epoch}")
        bar = keras.utils.Progbar(STEPS, interval=0)
        for step in range(STEPS):
            bar.update(step + 1, [("loss", 1.0)])


def rich_display():
    from rich.progress import Progress

    with Progress(auto_refresh=False) as progress:
        tasks = [progress.add_task(name, total=STEPS) for name in ("read", "train", "write")]
        for step in range(STEPS):
            for task in tasks:
                progress.update(task, advance=1, refresh=True)
            if step in (20, 40):
                print(f"saved {step}")


if __name__ == "__main__":
    for draw in (plain_tqdm, nested_tqdm, keras_bar, rich_display):
        draw()
        print(f"end of {draw.__name__}", flush=True)

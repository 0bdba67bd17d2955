"""What stack samples and garbage collection pauses take of the disk and of a core.

A small GPT-2 with gradient checkpointing trains under Lightning for four minutes, and reports five
values at each step. The bytes are the journal's, less those of the same journal written again
without the records of stacks. CPU is that of the sampler's thread, as a share of one core. It needs
the environment that `make test-frameworks` makes. `--quick` runs for half a minute.
"""

import importlib.util
import os
import pathlib
import random
import statistics
import sys
import tempfile
import threading
import time

import otel_ml
from otel_ml._format import decode, segment

FRAMEWORKS = pathlib.Path(__file__).parent.parent / "build/frameworks/bin/python"
SECONDS = 30 if "--quick" in sys.argv else 240


def train(ctx):
    import lightning
    import torch
    import transformers

    torch.set_num_threads(1)
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=32, n_embd=32, n_layer=2, n_head=2, use_cache=False
    )

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt = transformers.GPT2LMHeadModel(config)
            self.gpt.gradient_checkpointing_enable()

        def training_step(self, tokens):
            loss = self.gpt(input_ids=tokens, labels=tokens).loss
            ctx.report({"loss": loss.item()} | {f"m{n}": random.random() for n in range(4)})
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        max_time={"seconds": SECONDS},
        accelerator="cpu",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randint(256, (2000, 16)), batch_size=2))
    return trainer.global_step


def size_without_stacks(path):
    compressor, size = segment.Compressor(), 0
    for member in segment.members(path.read_bytes(), lambda *damage: sys.exit(str(damage))):
        for start, end in segment.frames(member.data):
            request = decode.REQUESTS["logs"].FromString(member.data[start:end])
            (records,) = decode.item_lists("logs", request)
            for at in reversed(range(len(records))):
                if records[at].event_name.startswith("otel_ml.stacks."):
                    del records[at]
            size += len(compressor.add(request.SerializeToString())) if records else 0
    return size + len(compressor.finish())


def main():
    if not importlib.util.find_spec("lightning"):
        if not FRAMEWORKS.exists():
            sys.exit("Run `make test-frameworks` first, which installs torch and Lightning.")
        os.execv(FRAMEWORKS, [FRAMEWORKS, "-m", "benchmarks.stack_size", *sys.argv[1:]])
    # Importing takes seconds, with stacks that never repeat. It would not scale to an hour.
    import lightning  # noqa: F401
    from transformers import GPT2LMHeadModel  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        with otel_ml.init(directory=folder, capture=["stacks", "gc"]) as ctx:
            began, own_cpu_s = time.monotonic(), time.thread_time()
            steps = train(ctx)
            seconds, own_cpu_s = time.monotonic() - began, time.thread_time() - own_cpu_s
            (sampler,) = (one for one in threading.enumerate() if "stack-sampler" in one.name)
            cpu_s = time.clock_gettime(time.pthread_getcpuclockid(sampler.ident))
        paths = list(pathlib.Path(folder).rglob("logs_*.gz"))
        size = sum(path.stat().st_size - size_without_stacks(path) for path in paths)
        rows = otel_ml.read(folder).sql("select stack from stacks where kind = 'sample'")
    stacks = rows["stack"].to_pylist()
    depths = [stack.count("\n") + 1 for stack in stacks]
    print(f"{steps:,} steps of {1000 * own_cpu_s / steps:.1f} ms of CPU, in {seconds:.0f} s")
    print(
        f"{len(stacks) / seconds:.1f} samples a second, of {len(set(stacks)):,} distinct stacks, "
        f"{statistics.median(depths):.0f} deep at the median and {max(depths)} at most"
    )
    print(f"{size / seconds * 3600 / 1e6:.2f} MB for a rank and hour")
    print(f"{cpu_s / seconds:.2%} of a core, {1e6 * cpu_s / len(stacks):.0f} µs a sample")


if __name__ == "__main__":
    main()

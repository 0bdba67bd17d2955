"""Plain DDP in which rank 1 is slow in `forward`. It prints the signs of training that it gave."""

import time

from otel_ml._hooks import target, training_signs

signs = []
target.on_training.append(signs.append)
training_signs.install()

import torch  # noqa: E402
from torch.distributed import init_process_group  # noqa: E402

import otel_ml  # noqa: E402


class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.04 if torch.distributed.get_rank() == 1 else 0.005)
        return super().forward(x)


if __name__ == "__main__":
    init_process_group("gloo")
    rank = torch.distributed.get_rank()
    assert signs == [(rank, 2)]
    model = torch.nn.parallel.DistributedDataParallel(Model(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    with otel_ml.init(capture=["phases"]) as ctx:
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(80, 2)), 1):
            model(batch).sum().backward()
            optimizer.step()
            scheduler.step()
            # As a GPU would report, in order that `why` is seen to pass over it.
            ctx._run.report_times("gpu_time", {"backward": 0.04}, step)
    torch.distributed.destroy_process_group()

"""A DDP job that knows nothing of otel_ml. It resumes from its checkpoint, and ends at `stop`.

Each process keeps a ledger of what it logged, which `support.soak.ledger` reads.
"""

import os
import pathlib
import time

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

STEP_S = 0.05
SAVE_EVERY = 100
CHECKPOINT = pathlib.Path("last.pt")

rank, restart = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
pathlib.Path("ledgers").mkdir(exist_ok=True)
ledger = open(f"ledgers/{restart}-{rank}-{os.getpid()}", "wb", buffering=0)  # noqa: SIM115

# torchrun's store outlives a restart, and still has the addresses of the ranks that are gone.
store, _, size = next(dist.rendezvous("env://"))
dist.init_process_group(
    "gloo", store=dist.PrefixStore(str(restart), store), rank=rank, world_size=size
)
torch.manual_seed(restart * size + rank)  # So that a step which is run again has another value.
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    step = saved["step"]
board = SummaryWriter(f"board/rank-{rank}")

while True:
    time.sleep(STEP_S)
    x = torch.randn(16, 8)
    loss = (model(x) - x[:, :1] - torch.randn(16, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    ledger.write(f"{step} {loss.item().hex()}".encode())
    board.add_scalar("loss", loss.item(), step)
    ledger.write(f" {time.time()}\n".encode())

    step += 1
    if step % SAVE_EVERY == 0:
        print(f"step {step}: loss {loss.item():.3f}")
        board.add_histogram("weights", model.module.weight, step - 1)
        if rank == 0:
            torch.save({"model": model.state_dict(), "step": step}, "next.pt")
            os.replace("next.pt", CHECKPOINT)
        dist.all_reduce(stop := torch.tensor(int(os.path.exists("stop"))))
        if stop:
            break

board.close()
dist.destroy_process_group()

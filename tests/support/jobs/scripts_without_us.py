"""Training scripts that know nothing of otel_ml. Each prints its losses to the last bit."""

START = """
import atexit, os, sys, time, torch
atexit.register(time.sleep, 0.3)  # Or a thread of gloo's may abort the process as Python ends.
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
def network():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))
"""

DDP = """
from torch._dynamo.utils import counters
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(network())
model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters())
sampler = torch.utils.data.DistributedSampler(data)
for n, (x, y) in enumerate(torch.utils.data.DataLoader(data, 2, sampler=sampler, num_workers=1)):
    loss = torch.nn.functional.mse_loss(model(x), y)
    loss.backward()
    if n % 2:
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print("loss", loss.item().hex())
if rank == 0:
    print("breaks", dict(counters["graph_break"]), "graphs", counters["stats"]["unique_graphs"])
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""

SPAWN = """
def train(rank):
    store = f"file://{os.getcwd()}/store-{os.getppid()}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in torch.utils.data.DataLoader(data, 8):
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        if rank == 0:
            print("loss", loss.item().hex())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""

LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        if self.global_rank == 0:
            print("loss", loss.item().hex())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

trainer = lightning.Trainer(
    max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", logger=False, log_every_n_steps=1,
    enable_progress_bar=False, enable_checkpointing=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(data, 4))
"""

TRANSFORMERS = """
import transformers
config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)
model = transformers.GPT2LMHeadModel(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1,
    logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[],
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(transformers.PrinterCallback)  # It prints times.
trainer.train()
for entry in trainer.state.log_history[:-1]:
    print("loss", entry["loss"].hex())
"""

ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
model = network()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(data, 2)
)
for x, y in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print("loss", loss.item().hex())
accelerator.end_training()
"""

KERAS = """
import keras, numpy
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
model.compile("adam", "mse")
x, y = numpy.random.rand(32, 8), numpy.random.rand(32, 1)
for loss in model.fit(x, y, batch_size=16, epochs=2, verbose=0).history["loss"]:
    print("loss", loss.hex())
"""

JAX = """
import sys, jax

@jax.jit
def update(weights, x):
    loss, gradient = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(weights)
    return weights - 0.01 * gradient, loss

def train():
    weights = jax.numpy.zeros(256)
    for step in range(300):
        weights, loss = update(weights, jax.random.normal(jax.random.key(step), (256, 256)))
        print("loss", float(loss).hex())

train()
sys.exit(3)
"""

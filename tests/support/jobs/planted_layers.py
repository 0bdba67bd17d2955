"""Small real models, trained with a fault planted in one layer. The seed draws all of it.

    python planted_layers.py DIRECTORY SEED FAULTY OTHERS [DEVICE]

records that many runs with a fault in a layer, and others in which no layer is at fault. It prints
a line of JSON for each. The watcher is told nothing but the model.
"""

import json
import random
import sys

import torch
from torch import nn
from torch.nn import functional

import otel_ml

FAULTS = ("nan_weight", "nan_output", "nan_backward", "huge_backward", "growing", "learning_rate")
OF_NO_LAYER = ("healthy", "healthy", "nan_batch", "healthy", "nan_loss", "all_learning_rates")
STEPS_AFTER = 90
CLASSES, WORDS, LENGTH = 8, 32, 12


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width=32, depth=2, heads=2, words=WORDS, length=LENGTH):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return x + self.second(functional.relu(self.norm(self.first(x))))


def mlp():
    hidden = [one for _ in range(4) for one in (nn.Linear(48, 48), nn.GELU())]
    return nn.Sequential(nn.Linear(36, 48), nn.GELU(), *hidden, nn.Linear(48, CLASSES))


def conv():
    stages = [
        one
        for given in (1, 8, 8)
        for one in (nn.Conv2d(given, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    ]
    return nn.Sequential(nn.Unflatten(1, (1, 6, 6)), *stages, nn.Flatten(), nn.Linear(288, CLASSES))


def residual():
    blocks = [Residual(40) for _ in range(3)]
    return nn.Sequential(nn.Linear(36, 40), *blocks, nn.Linear(40, CLASSES))


SHAPES = {"transformer": Transformer, "mlp": mlp, "conv": conv, "residual": residual}


def batches(shape):
    """Each word mostly follows from the last. Points lie around the centres of their classes."""
    follower, centres = torch.randperm(WORDS), torch.randn(CLASSES, 36) * 0.5
    while shape == "transformer":
        tokens = [torch.randint(WORDS, (8,))]
        for _ in range(LENGTH):
            is_noise = torch.rand(8) < 0.1
            tokens.append(torch.where(is_noise, torch.randint(WORDS, (8,)), follower[tokens[-1]]))
        tokens = torch.stack(tokens, 1)
        yield tokens[:, :-1], tokens[:, 1:]
    while True:
        labels = torch.randint(CLASSES, (32,))
        yield centres[labels] + torch.randn(32, 36), labels


def layers_of(model):
    return {name: one for name, one in model.named_modules() if list(one.parameters(False))}


def draw(seed, number, fault):
    rng = random.Random(f"{seed} {number} {fault}")
    shape = rng.choice(sorted(SHAPES))
    if fault == "nan_batch" and shape == "transformer":
        shape = "conv"
    layers = layers_of(SHAPES[shape]())
    layer = rng.choice(list(layers))
    # No gradient goes back to tokens, or to the batch.
    has_input = layer != next(iter(layers)) and not isinstance(layers[layer], nn.Embedding)
    return {
        "trial": f"{number}-{fault}",
        "fault": fault,
        "shape": shape,
        "layer": layer if fault in FAULTS else None,
        "step": rng.choice([step for step in range(30, 260) if step % 100]),
        "optimizer": rng.choice(["sgd", "adam"]),
        "clips": rng.random() < 0.5,
        "side": rng.choice(["output", "parameters", *["input"] * has_input]),
        "is_once": fault.startswith("nan") and rng.random() < 0.5,
        "factor": 10 ** rng.uniform(4, 8),
        "growth": rng.uniform(1.15, 1.6),
        "rate_factor": 10 ** rng.uniform(3, 5),
        "seed": rng.randrange(2**31),
    }


class Scaled(torch.autograd.Function):
    """Passes its input on, and multiplies the gradient."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def plant_in_backward(layer, side, factor):
    if side == "output":
        return [layer.register_forward_hook(lambda _, given, out: Scaled.apply(out, factor))]
    if side == "input":
        return [layer.register_full_backward_hook(lambda _, back, given: (back[0] * factor,))]
    return [one.register_hook(lambda own: own * factor) for one in layer.parameters(False)]


def with_one_nan(tensor):
    noise = torch.zeros(tensor.numel())
    noise[torch.randint(tensor.numel(), ())] = torch.nan
    return tensor + noise.view_as(tensor).to(tensor.device)


def plant(plan, model, optimizer, age):
    """For one step, `age` steps after the fault's first. Returns the hooks to remove after it."""
    fault, layer = plan["fault"], layers_of(model).get(plan["layer"])
    if fault == "nan_weight" and age == 0:
        layer.weight.data.copy_(with_one_nan(layer.weight.data))
    elif fault in ("learning_rate", "all_learning_rates") and age == 0:
        for group in optimizer.param_groups:
            if plan["layer"] in (None, group["layer"]):
                group["lr"] *= plan["rate_factor"]
    elif fault == "nan_output":
        return [layer.register_forward_hook(lambda _, given, out: with_one_nan(out))]
    factors = {"nan_backward": torch.nan, "huge_backward": plan["factor"]}
    factors["growing"] = plan["growth"] ** (age + 1)
    return plant_in_backward(layer, plan["side"], factors[fault]) if fault in factors else []


def train(plan, ctx, device="cpu", **options):
    torch.manual_seed(plan["seed"])
    model = SHAPES[plan["shape"]]().to(device)
    groups = [
        {"params": list(one.parameters(False)), "layer": name}
        for name, one in layers_of(model).items()
    ]
    if plan["optimizer"] == "adam":
        optimizer = torch.optim.AdamW(groups, lr=2e-3)
    else:
        optimizer = torch.optim.SGD(groups, lr=0.03, momentum=0.9)
    ctx.watch_layers(model, **options)
    steps = range(plan["step"] + STEPS_AFTER)
    for step, (given, wanted) in zip(steps, batches(plan["shape"]), strict=False):
        age, given, wanted = step - plan["step"], given.to(device), wanted.to(device)
        is_faulty = age == 0 or (age > 0 and not plan["is_once"])
        hooks = plant(plan, model, optimizer, age) if is_faulty else []
        if is_faulty and plan["fault"] == "nan_batch":
            given = with_one_nan(given)
        loss = functional.cross_entropy(model(given).flatten(0, -2), wanted.flatten())
        if is_faulty and plan["fault"] == "nan_loss":
            loss = loss * torch.nan
        optimizer.zero_grad()
        loss.backward()
        if plan["clips"]:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ctx.report({"loss": loss}, step=step)
        for hook in hooks:
            hook.remove()


def main(directory, seed, faulty, others, device="cpu"):
    torch.set_num_threads(1)
    faults = [FAULTS[(number + int(seed)) % len(FAULTS)] for number in range(int(faulty))]
    faults += [OF_NO_LAYER[number % len(OF_NO_LAYER)] for number in range(int(others))]
    for number, fault in enumerate(faults):
        plan = draw(seed, number, fault)
        with otel_ml.init(trial=plan["trial"], directory=directory, strict=True) as ctx:
            train(plan, ctx, device)
        print(json.dumps(plan), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

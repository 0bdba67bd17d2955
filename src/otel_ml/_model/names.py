"""What the name of a metric says about it."""

import functools
import re
from typing import Literal

Role = Literal["checkpoint", "aside", "input", "wait", "work"]

TIMER_PREFIX = "time/"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test"}
_LOWER_IS_BETTER = {"loss", "error", "err", "time"}
_HIGHER_IS_BETTER = {"acc", "accuracy", "auc", "auroc", "ap", "map", "iou", "miou", "dice", "bleu"}
_HIGHER_IS_BETTER |= {"rouge", "precision", "recall", "reward", "return", "score", "psnr", "ssim"}
_HIGHER_IS_BETTER |= {"ndcg", "mrr", "throughput", "success"}
_HIGHER_WITH_DIGITS = re.compile(r"(?i)(?<![a-z])(f1|r2|top_?\d|per_s)")
_RESULT = re.compile(r"(?i)loss|acc|reward|score|error|perplexity|auc|f1")
# The first match counts: `data_wait` is input, and `val_data` is set aside with validation.
_ROLES: dict[Role, re.Pattern[str]] = {
    "checkpoint": re.compile(r"\b(checkpoint\w*|ckpt|save|saving)\b"),
    "aside": re.compile(r"\b(val|valid\w*|eval\w*|test\w*|compil\w+|warm ?up|paused|queued)\b"),
    "input": re.compile(r"\b(data\w*|load\w*|input|(pre)?fetch|io|read|(next|get) batch)\b"),
    "wait": re.compile(r"\b(sync|barrier|wait\w*|all ?(reduce|gather)|comms?|nccl)\b"),
}
_COUNTERS = {"epoch", "step", "global", "trainer", "iter", "iteration"}


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case: `valLoss` and `val/loss` both give `val` and `loss`."""
    return tuple(word.lower() for word in _WORD.findall(name))


def guess_mode(name: str) -> str:
    """Whether it is likelier to be best at its "min" or at its "max"."""
    higher = not _HIGHER_IS_BETTER.isdisjoint(words(name)) or _HIGHER_WITH_DIGITS.search(name)
    return "max" if higher and _LOWER_IS_BETTER.isdisjoint(words(name)) else "min"


@functools.lru_cache(maxsize=4096)
def role(name: str) -> Role:
    """What the time of a timer or span is spent on."""
    text = " ".join(words(name))
    return next((role for role, pattern in _ROLES.items() if pattern.search(text)), "work")


def is_result(name: str) -> bool:
    """Whether it says how good the model is."""
    return bool(_RESULT.search(name))


def is_timer(name: str) -> bool:
    return name.startswith(TIMER_PREFIX)


def is_held_out(name: str) -> bool:
    """Whether it is measured on data that the model does not train on."""
    return not _HELD_OUT.isdisjoint(words(name))


def is_counter(name: str) -> bool:
    """Whether it only says how far the loop has come, as `epoch` does."""
    return bool(words(name)) and _COUNTERS.issuperset(words(name))

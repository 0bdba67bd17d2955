"""What the name of a metric says about it."""

import functools
import re
from typing import Literal

from otel_ml._model import metric_words

Role = Literal["checkpoint", "aside", "input", "wait", "work"]

TIMER_GROUP, GPU_TIMER_GROUP = "time", "gpu_time"
TIMER_PREFIX, GPU_TIMER_PREFIX = f"{TIMER_GROUP}/", f"{GPU_TIMER_GROUP}/"
# What is timed without being asked for, in the order of a step.
PHASES = ("data", "forward", "backward", "optimizer")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test"}
_PIECE = re.compile(rf"{_WORD.pattern}|[0-9]+|/")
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


@functools.lru_cache(maxsize=4096)
def known_mode(name: str) -> str | None:
    """Whether it is best at its "min" or at its "max". None if its name leaves any doubt."""
    text = _spelled_out(name)
    if metric_words.SPREAD.search(text) or metric_words.REVERSED.search(name):
        return None
    if metric_words.SPEED.search(text):
        is_bad = metric_words.LOWER.search(text) or metric_words.MISHAP.search(text)
        return None if is_bad else "max"
    if is_timer(name):
        return None if metric_words.RUNNING_TOTAL.search(text) else "min"
    if metric_words.NEGATED_ERROR.search(text):
        return "max"
    if metric_words.STATISTIC.search(text) or metric_words.MISHAP.search(text):
        return None
    # `kl_loss` is a loss, and `loss_weight` and `weight/loss` are not.
    about = text.rpartition("/")[0] if text.endswith(" loss") else text
    return None if metric_words.SETTING.search(about) else _mode_of_measure(text)


def is_like_a_loss(name: str) -> bool:
    """Whether it is better when lower, or has a word that suggests so."""
    if mode := known_mode(name):
        return mode == "min"
    text = _spelled_out(name)
    return bool(metric_words.LOWER.search(text) or metric_words.MAYBE_LOWER.search(text))


def _spelled_out(name: str) -> str:
    """In the form that `metric_words` describes."""
    plain = metric_words.ODDLY_CASED.sub(lambda word: f" {word[0].lower()} ", name)
    text = " ".join(_PIECE.findall(plain.replace("@", " at "))).lower()
    return " ".join(metric_words.MISLEADING.sub("", text).split())


def _mode_of_measure(text: str) -> str | None:
    if lower := list(metric_words.LOWER.finditer(text)):
        # `f1_loss` and `loss/dice` are losses, but `loss/f1` and `mae/top1` could be either.
        rest = text[lower[-1].end() :]
        is_in_doubt = metric_words.HIGHER.search(rest) or (
            metric_words.HIGHER_BY_ITSELF.search(rest) and not metric_words.LOSS.search(text)
        )
        return None if is_in_doubt else "min"
    is_higher = (
        metric_words.HIGHER.search(text)
        or metric_words.HIGHER_BY_ITSELF.search(text)
        or metric_words.PLAIN_SCORE.search(text)
    )
    if metric_words.DURATION.search(text):
        return None if is_higher or metric_words.RUNNING_TOTAL.search(text) else "min"
    return "max" if is_higher or metric_words.BENCHMARK.search(text.rpartition("/")[2]) else None


@functools.lru_cache(maxsize=4096)
def role(name: str) -> Role:
    """What the time of a timer or span is spent on."""
    text = " ".join(words(name))
    return next((role for role, pattern in _ROLES.items() if pattern.search(text)), "work")


def is_result(name: str) -> bool:
    """Whether it says how good the model is."""
    text = _spelled_out(name)
    is_pace = metric_words.SPEED.search(text) or metric_words.DURATION.search(text)
    return bool(_RESULT.search(name) or (known_mode(name) and not is_pace))


def is_timer(name: str) -> bool:
    """Whether it is a phase's seconds, by the host's clock or the GPU's."""
    return name.startswith((TIMER_PREFIX, GPU_TIMER_PREFIX))


def is_host_timer(name: str) -> bool:
    """The GPU's phases run beside the host's, and are reported some steps late."""
    return name.startswith(TIMER_PREFIX)


def is_held_out(name: str) -> bool:
    """Whether it is measured on data that the model does not train on."""
    return not _HELD_OUT.isdisjoint(words(name))


def is_counter(name: str) -> bool:
    """Whether it only says how far the loop has come, as `epoch` does."""
    return bool(words(name)) and _COUNTERS.issuperset(words(name))

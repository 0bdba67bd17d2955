"""What the name of a timer, span or metric says about its purpose."""

import functools
import re
from typing import Literal

Role = Literal["checkpoint", "aside", "input", "wait", "work"]

TIMER = "time/"
SAVE = "checkpoint.save"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The first match counts: `data_wait` is input, and `val_data` is set aside with validation.
_ROLES: dict[Role, re.Pattern[str]] = {
    "checkpoint": re.compile(r"\b(checkpoint\w*|ckpt|save|saving)\b"),
    "aside": re.compile(r"\b(val|valid\w*|eval\w*|test\w*|compil\w+|warm ?up|paused|queued)\b"),
    "input": re.compile(r"\b(data\w*|load\w*|input|(pre)?fetch|io|read|(next|get) batch)\b"),
    "wait": re.compile(r"\b(sync|barrier|wait\w*|all ?(reduce|gather)|comms?|nccl)\b"),
}


@functools.lru_cache(maxsize=4096)
def role(name: str) -> Role:
    words = " ".join(_WORD.findall(name)).lower()
    return next((role for role, pattern in _ROLES.items() if pattern.search(words)), "work")

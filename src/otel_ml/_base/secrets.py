"""Keeps credentials out of what is stored, exported and logged."""

import numbers
import re

REDACTED = "[redacted]"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r".*pass(word|wd|phrase)s?|pwd")
_SECRET_WORD = re.compile(
    r".*secrets?|credentials?|authorization|cookie|(api|secret|access)key|(auth|access|api)token"
)
_KEY_KINDS = frozenset({"api", "access", "private", "account", "auth", "license", "ssh"})
_KEY_KINDS |= {"wandb", "openai", "anthropic", "hf", "aws"}
# `pad_token="<pad>"` and its kin are settings of a tokenizer.
_VOCABULARY = frozenset({"pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop", "start", "end"})
_VOCABULARY |= {"blank", "class", "per", "initializer"}
_MARKER = re.compile(r"<.*>|\[.*\]|\W{0,3}")
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?|True|False|None|true|false|null")

# Elsewhere, what stands before a lone @ is no login: abfss://container@account.
_USERINFO = re.compile(
    r"(?<=://)[^/\s:]{0,4096}:[^/\s]{0,4096}@"
    r"|(?:(?<=http://)|(?<=https://)|(?<=grpc://)|(?<=grpcs://))[^/\s]{1,4096}@"
)
_NAME = re.compile(r"""(?<![\w-])([\w-]{1,64})(?: ?= ?|['"]: ?)""")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s&'",;)]+""")
_KNOWN_SHAPES = re.compile(
    r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}"
    r"|github_pat_\w{30,}|sk-[\w-]{32,}|xox[abprs]-[\w-]{10,}|Bearer [\w.~+/=-]{8,}"
    r"|(?<=Authorization: )Basic \S+"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=[?&]sig=)[^\s&]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)


def is_secret(name: str, value: object = "text") -> bool:
    """Whether this value, under this name, is likely to be a credential."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or isinstance(value, bool | None):
        return False
    if any(map(_PASSWORD.fullmatch, words)):
        return True
    if isinstance(value, numbers.Number):  # `d_token=192` is a size.
        return False
    if any(map(_SECRET_WORD.fullmatch, words)) or words[-1] in ("auth", "signature"):
        return True
    if words[-1] == "token":
        marker = isinstance(value, str) and _MARKER.fullmatch(value)
        return not (marker or _VOCABULARY.intersection(words))
    if words[-1] == "pass":
        return bool({"db", "admin", "user", "smtp", "proxy"}.intersection(words))
    return "key" in words and bool(_KEY_KINDS.intersection(words))


def scrub(text: str) -> str:
    """`text` without passwords in addresses, `token=...` values and well-known key shapes."""
    text = _KNOWN_SHAPES.sub(REDACTED, _USERINFO.sub("", text))
    pieces, kept = [], 0
    # Only names are searched for, so that `url=...?token=...` does not hide the inner pair.
    for name in _NAME.finditer(text):
        if name.start() < kept or not is_secret(name[1]):
            continue
        value = _VALUE.match(text, name.end())
        if value and is_secret(
            name[1], 0 if _NUMBER.fullmatch(value[0]) else value[0].strip("'\"")
        ):
            pieces += [text[kept : name.end()], REDACTED]
            kept = value.end()
    return "".join([*pieces, text[kept:]])

"""Finds secrets in the forms that they take in commands and source files."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from otel_ml._base.secrets import REDACTED, is_secret, scrub
from otel_ml._base.timing import yield_gil

_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?|true|false|none|null", re.IGNORECASE)
_LITERAL = r"""'[^'\n]*'|"[^"\n]*\""""
_NAME = r"(?<![\w-])(?P<name>[\w-]{1,64})"
_FORMS = [
    # --token X
    re.compile(rf"(?<![\w-])--?(?P<name>\w[\w-]{{0,63}}) +(?P<value>{_LITERAL}|[^\s'\"-]\S*)"),
    # environ["TOKEN"] = "X", token: str = "X", setdefault("TOKEN", "X")
    re.compile(rf"{_NAME}(?:['\"]\]|: ?[\w |\[\]]{{1,30}}?)? *= *(?P<value>{_LITERAL})"),
    re.compile(rf"(?:setdefault|getenv|environ\.get)\(['\"]{_NAME}['\"], *(?P<value>{_LITERAL})"),
    # token: X
    re.compile(rf"^[\s#-]*['\"]?{_NAME}['\"]?: +(?P<value>{_LITERAL}|[^\s#|>{{\[]\S*)"),
]
_LOGIN = re.compile(rf"(\blogin\((?:key ?= ?)?)(?:{_LITERAL})")

# In source, outside strings and comments: a `=` or `:` that code follows, as in `token = ids[0]`.
# `NAME=value` may be a line of a shell script in a long string.
_BEFORE_CODE = re.compile(
    rf"{_LITERAL}|#.*|(?<!:)//.*|\b[A-Z_]+=[^\s(\[]+(?!\S)|\w://\S*"
    r"""|(?P<cut>[=:])(?!(?:[\w |\[\]]{1,30}=)? *[bfr]?['"])"""
)

_SECRET_FILES = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass"),
    *(".git-credentials", ".htpasswd", ".boto", ".s3cfg", "kubeconfig*", "*.tfvars", "*.tfstate"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*service[_-]account*.json"),
)
_SECRET_FOLDERS = {".ssh", ".aws", ".gnupg", ".kube", ".docker", "secrets", ".secrets"}
_SECRET_FILE = re.compile("|".join(map(fnmatch.translate, _SECRET_FILES)))


def is_secret_file(path: str) -> bool:
    """By its name alone, such as `.env`, `id_rsa` or `hf_token.txt`."""
    file = PurePosixPath(path.lower())
    if _SECRET_FILE.match(file.name) or _SECRET_FOLDERS.intersection(file.parent.parts):
        return True
    if file.suffix == ".py":  # `token.py` and `auth.py` are mostly code.
        return file.stem.strip("_") in ("secret", "secrets", "credentials")
    return is_secret(file.stem)


def scrub_arguments(words: Sequence[str]) -> Iterator[str]:
    before = ""
    for word in words:
        yield_gil()
        name, equals, value = word.partition("=")
        is_of_flag = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_of_flag and _holds_secret(before, word):
            yield REDACTED
        elif equals and re.fullmatch(r"[\w.+/-]+", name) and _holds_secret(name, value):
            yield f"{name}={REDACTED}"
        else:
            yield scrub_line(word)
        before = word


def scrub_line(text: str) -> str:
    for form in _FORMS:
        text = form.sub(_without_value, text)
    return scrub(_LOGIN.sub(rf"\1{REDACTED}", text))


def scrub_code(line: str) -> str:
    """Leaves code alone: in a language model, much that is called a token is no secret."""
    if scrub_line(line) == line:
        return line
    cuts = [match.end() for match in _BEFORE_CODE.finditer(line) if match["cut"]]
    edges = zip([0, *cuts], [*cuts, len(line)], strict=True)
    return "".join(scrub_line(line[start:end]) for start, end in edges)


def _without_value(match: re.Match[str]) -> str:
    head, value = match.string[match.start() : match.start("value")], match["value"]
    if _holds_secret(match["name"], value.strip("'\",")):
        return head + REDACTED
    return head + match.re.sub(_without_value, value)  # As in `bash -c "run --token X"`.


def _holds_secret(name: str, value: str) -> bool:
    return bool(value) and is_secret(name, 0 if _NUMBER.fullmatch(value) else value)

"""Installs the hooks."""


def install() -> None:
    pass

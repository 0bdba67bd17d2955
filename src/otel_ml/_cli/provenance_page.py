"""The part of `show` that says what made a trial."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator

from rich.text import Text

from otel_ml._cli import render
from otel_ml._cli.common import Row

_LABEL_WIDTH = 10
_BETWEEN = " · "
_NO_BREAK = "\0"  # Keeps a name with its version while lines are wrapped. Safe text has none.
_MAX_LINES = 6
_MAX_LISTED = 4
_MAIN_PACKAGES = (
    *("torch", "jax", "tensorflow", "keras", "lightning", "pytorch-lightning", "transformers"),
    *("accelerate", "deepspeed", "megatron-core", "torchtitan", "trl", "peft", "verl", "vllm"),
    *("flash-attn", "transformer-engine", "triton", "nvidia-nccl-cu12", "nvidia-nccl-cu13"),
    *("ray", "xgboost", "lightgbm", "scikit-learn", "numpy"),
)


def section(provenance: Row | None, width: int) -> Iterator[Text]:
    if provenance is None:
        return
    room = max(width - _LABEL_WIDTH, 20)
    for label, said in _entries(provenance):
        parts = render.safe(said).split(_BETWEEN)
        lines = textwrap.wrap(
            _BETWEEN.join(p.replace(" ", _NO_BREAK) if len(p) <= room else p for p in parts),
            room,
            break_on_hyphens=False,
            max_lines=_MAX_LINES,
            placeholder=" … (use --json)",
        )
        for number, line in enumerate(lines):
            words = line.replace(_NO_BREAK, " ")
            yield Text.assemble((("" if number else label).ljust(_LABEL_WIDTH), "bold"), words)


def _entries(provenance: Row) -> Iterator[tuple[str, str]]:
    yield "command", shlex.join(map(str, provenance.get("command") or ()))
    yield "folder", provenance.get("cwd") or ""
    if git := provenance["git"]:
        yield "commit", _commit(git)
        yield "changes", _changes(git, provenance["diff"])
    for other in provenance["other_commits"][:_MAX_LISTED]:
        yield "", f"attempt {other['attempt']} had commit {other['commit'][:12]} on {other['host']}"
    versions = provenance["packages"] or {}
    main = [f"{name} {versions[name]}" for name in _MAIN_PACKAGES if name in versions]
    yield "packages", _joined([_if(provenance.get("python"), "Python {}"), *main])
    machines = provenance["machines"]
    for machine in machines[:_MAX_LISTED]:
        hosts = machine["hosts"]
        which = hosts[0] if len(hosts) == 1 else render.count(len(hosts), "host")
        prefix = f"{which}: " if len(machines) > 1 or len(hosts) > 1 else ""
        yield "machine", prefix + _machine(machine)
    if len(machines) > _MAX_LISTED:
        yield "", f"{render.count(len(machines) - _MAX_LISTED, 'more kind')} of host: use --json."


def _commit(git: Row) -> str:
    commit = (git.get("commit") or ("unknown" if git.get("problem") else "none yet"))[:12]
    return _joined([commit, _if(git.get("branch"), "branch {}"), git.get("remote")])


def _changes(git: Row, diff: Row | None) -> str:
    if (changed := git.get("changed_count")) is None:
        return f"unknown: {git.get('problem')}"
    said = [f"{render.count(changed, 'file')} changed" if changed else "no file changed"]
    said.append(_if(git.get("untracked_count"), "{:,} untracked"))
    if diff:
        left_out = _if(diff.get("left_out_count"), ", less {:,} left out")
        said.append(f"--diff prints the patch{left_out}")
    elif changed:
        said.append("the diff was not recorded")
    return _joined(said)


def _machine(machine: Row) -> str:
    gpus = [f"{gpu['count']} × {gpu['name']}" for gpu in machine["gpus"]]
    cpus = render.count(machine["cpus"], "CPU") if machine.get("cpus") else ""
    return _joined(
        [
            *gpus,
            _if(machine.get("driver"), "driver {}") + _if(machine.get("cuda"), " (CUDA {})"),
            cpus + _if(machine.get("cpu") or machine.get("architecture"), " ({})"),
            machine.get("memory_bytes") and render.size(machine["memory_bytes"]),
            machine.get("os"),
            _if(machine.get("kernel"), "kernel {}"),
        ]
    )


def _if(value: object, pattern: str) -> str:
    return pattern.format(value) if value else ""


def _joined(parts: Iterable[str | None]) -> str:
    return _BETWEEN.join(part for part in parts if part)

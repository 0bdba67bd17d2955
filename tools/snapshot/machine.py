"""The `sitecustomize` of a snapshot's jobs. It describes a made-up machine in place of this one."""

from otel_ml._base import process
from otel_ml._collect.provenance import machine, packages

MACHINE = {
    "os": "Example Linux 1",
    "kernel": "6.0.0",
    "architecture": "x86_64",
    "cpu": "Example CPU",
    "cpus": 8,
    "memory_bytes": 1 << 34,
    "driver": None,
}

machine.describe = lambda: MACHINE
packages.versions = lambda import_path: {"numpy": "2.0.0", "torch": "2.0.0"}
process._machine = lambda: "00000000-0000-0000-0000-000000000000/1"

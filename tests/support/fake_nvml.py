"""A stand-in for the NVIDIA driver: the real `pynvml`, with its calls answered from plain data.

    gpus = [fake_nvml.gpu(0), fake_nvml.gpu(1, power_mw=fake_nvml.error("NotSupported"))]
    driver = fake_nvml.install(monkeypatch, gpus)          # in this process
    driver.gpus[0]["temperature_c"] = 90                   # seen by the next sample
    script(source, env=fake_nvml.child_env(tmp_path, gpus))  # in any child, Ray workers included

Readings have the keys and units of `data/h100/nvml_samples.jsonl`. Any of them, and `init=`, may
be an `error(...)` or `HANG`. `gpu(0, rows=recording())` replays the H100, one row per sample, and
then stays on the last row. `slices=[gpu(0, uuid="MIG-...")]` puts a card in MIG mode.
`driver.xid(0, 79)` raises an Xid error on the first card, and `gpu(0, xids=[79])` does so as soon
as somebody listens.
"""

import ctypes
import json
import os
import pathlib
import queue
import threading
from types import SimpleNamespace

import pynvml

H100 = pathlib.Path(__file__).resolve().parents[1] / "data" / "h100"
GIB = 2**30
HANG = {"hang": True}  # Until `driver.wake.set()`; the call then fails with a timeout.
# The oldest nvidia-ml-py that we allow lacks these.
_OPTIONAL = {"nvmlDeviceGetTemperatureV", "nvmlDeviceGetComputeRunningProcesses_v2"}


def error(name):
    return {"error": f"NVMLError_{name}"}


def uuid(number):
    return f"GPU-{number:04x}abcd-0000-4000-8000-000000000000"


def gpu(number, **changes):
    """A busy H100, on which the calling process holds 8 GiB."""
    return {
        "uuid": uuid(number),
        "name": "NVIDIA H100 80GB HBM3",
        "minor": number,
        "utilization": {"gpu": 90, "memory": 40},
        "memory": {"total": 80 * GIB, "used": 10 * GIB, "free": 70 * GIB},
        "power_mw": 500_000 + 1000 * number,
        "power_limit_mw": 700_000,
        "temperature_c": 60,
        "sm_clock_mhz": 1980,
        "throttle_reasons": 0,
        "ecc_corrected": 0,
        "ecc_uncorrected": 0,
        "energy_mj": 4_000_000,
        "nvlinks": [{"rx_kib": 3, "tx_kib": 5}] * 18,
        "xids": [],
        "processes": [{"is_own_pid": True, "used": 8 * GIB}],  # Or {"pid": 28290, "used": ...}.
        **changes,
    }


def recording(name="nvml_samples"):
    """The rows of the H100's `nvml_samples` or `steps`."""
    return [json.loads(line) for line in (H100 / f"{name}.jsonl").read_text().splitlines()]


class Handle(dict):
    """ctypes takes it for a pointer."""

    @property
    def _as_parameter_(self):
        return ctypes.c_void_p(id(self))


class Driver:
    """A device's handle is its dict."""

    def __init__(self, gpus, init=None):
        self.gpus = list(map(Handle, gpus))
        self.init = init
        self.wake = threading.Event()
        self.threads = set()  # Names of the threads that have called.
        self.listeners = []  # Each is an event set, and a card that was registered with it.

    def xid(self, number, code):
        for events, device in self.listeners:
            if device is self.gpus[number]:
                events.put(_xid_event(device, code))

    def answer(self, value):
        self.threads.add(threading.current_thread().name)
        if value == HANG:
            self.wake.wait()
            value = error("Timeout")
        if isinstance(value, dict) and "error" in value:
            raise getattr(pynvml, value["error"])()
        return SimpleNamespace(**value) if isinstance(value, dict) else value

    def functions(self):
        def reading(key):
            return lambda device, *_: self.answer(device[key])

        def by_index(index):
            self.answer(self.gpus[index].get("handle"))
            return self.gpus[index]

        def utilization(device):
            if device.get("rows"):  # The first question of each sample.
                device.update(device["rows"].pop(0))
            return self.answer(device["utilization"])

        def ecc(device, kind, _):
            corrected = kind == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
            return self.answer(device["ecc_corrected" if corrected else "ecc_uncorrected"])

        def processes(device):
            return [
                SimpleNamespace(
                    pid=os.getpid() if one.get("is_own_pid") else one.get("pid", 2**23),
                    usedGpuMemory=one["used"],
                    **one.get("more_fields", {}),
                )
                for one in self.answer(device["processes"])
            ]

        def mig_mode(device):
            return self.answer([1, 1] if "slices" in device else error("NotSupported"))

        def mig_slice(device, slot):
            self.answer(error("NotFound") if slot >= len(device["slices"]) else None)
            return device["slices"][slot]

        def fields(device, wanted):
            self.answer(None)
            return [_field(device["nvlinks"], *field) for field in wanted]

        def register(device, kinds, events):
            assert kinds == pynvml.nvmlEventTypeXidCriticalError
            for code in self.answer(device["xids"]):
                events.put(_xid_event(device, code))
            self.listeners.append((events, device))

        def wait(events, timeout_ms):
            try:
                return events.get(timeout=timeout_ms / 1000)
            except queue.Empty:
                raise pynvml.NVMLError_Timeout() from None

        def free(events):
            self.listeners = [pair for pair in self.listeners if pair[0] is not events]

        return {
            "nvmlSystemGetDriverVersion": lambda: "580.65.06",
            "nvmlSystemGetCudaDriverVersion": lambda: 12080,
            "nvmlDeviceGetTotalEnergyConsumption": reading("energy_mj"),
            "nvmlDeviceGetFieldValues": fields,
            "nvmlEventSetCreate": queue.SimpleQueue,
            "nvmlDeviceRegisterEvents": register,
            "nvmlEventSetWait": wait,
            "nvmlEventSetFree": free,
            "nvmlInit": lambda: self.answer(self.init),
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(self.gpus),
            "nvmlDeviceGetHandleByIndex": by_index,
            "nvmlDeviceGetUUID": reading("uuid"),
            "nvmlDeviceGetName": reading("name"),
            "nvmlDeviceGetMinorNumber": reading("minor"),
            "nvmlDeviceGetMigMode": mig_mode,
            "nvmlDeviceGetMaxMigDeviceCount": lambda device: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": mig_slice,
            "nvmlDeviceGetUtilizationRates": utilization,
            "nvmlDeviceGetMemoryInfo": reading("memory"),
            "nvmlDeviceGetPowerUsage": reading("power_mw"),
            "nvmlDeviceGetEnforcedPowerLimit": reading("power_limit_mw"),
            "nvmlDeviceGetTemperature": reading("temperature_c"),
            "nvmlDeviceGetTemperatureV": reading("temperature_c"),
            "nvmlDeviceGetClockInfo": reading("sm_clock_mhz"),
            "nvmlDeviceGetCurrentClocksEventReasons": reading("throttle_reasons"),
            "nvmlDeviceGetCurrentClocksThrottleReasons": reading("throttle_reasons"),
            "nvmlDeviceGetTotalEccErrors": ecc,
            "nvmlDeviceGetComputeRunningProcesses": processes,
            "nvmlDeviceGetComputeRunningProcesses_v2": processes,
        }


def _xid_event(device, code):
    handle = ctypes.cast(device, pynvml.c_nvmlDevice_t)
    return pynvml.c_nvmlEventData_t(handle, pynvml.nvmlEventTypeXidCriticalError, code)


def _field(links, field_id, scope):
    """As in nvml.h: 91 is the number of links, and 138 and 139 are for one link or for all."""
    field = pynvml.c_nvmlFieldValue_t(fieldId=field_id, scopeId=scope)
    if isinstance(links, dict):
        field.nvmlReturn = getattr(pynvml, links["error"])().value
    elif field_id == 91:
        field.valueType, field.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, len(links)
    else:
        chosen = links if scope == 2**32 - 1 else links[scope : scope + 1]
        field.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
        field.value.ullVal = sum(link[{138: "tx_kib", 139: "rx_kib"}[field_id]] for link in chosen)
    return field


def install(monkeypatch, gpus, init=None):
    """Answer this process's NVML calls until the test ends, with every GPU visible."""
    driver = Driver(gpus, init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in driver.functions().items():
        monkeypatch.setattr(pynvml, name, function, raising=name not in _OPTIONAL)
    return driver


_MODULE = """\
import importlib.machinery, runpy
exec(importlib.machinery.SourceFileLoader("pynvml", {real!r}).get_code("pynvml"))
globals().update(runpy.run_path({fake!r})["Driver"]({gpus!r}, {init!r}).functions())
"""


def child_env(folder, gpus, init=None):
    """Variables under which a child's `import pynvml` finds these GPUs, all of them visible."""
    home = pathlib.Path(folder) / f"fake-nvml-{os.urandom(4).hex()}"
    home.mkdir(parents=True)
    source = _MODULE.format(real=pynvml.__file__, fake=__file__, gpus=gpus, init=init)
    (home / "pynvml.py").write_text(source)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
    }

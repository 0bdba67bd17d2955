"""Links a DataLoader's workers to the helper, which asks for their stacks when steps stop."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from types import ModuleType
from typing import Any

from otel_ml._collect.stacks.frames import StackReader
from otel_ml._collect.stacks.threads import thread_names
from otel_ml._helper.link import HelperLink
from otel_ml._helper.messages import HelperFolder, Message
from otel_ml._model.stacks import ThreadStack

_DATALOADER = "torch.utils.data.dataloader"
_MAX_THREADS = 500


def is_worker() -> bool:
    return _linked == os.getpid() or _worker_info() is not None


def is_forked_by_dataloader() -> bool:
    """In a child, straight after the fork."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == _DATALOADER for frame, _ in frames)


def link_when_spawned(module: ModuleType, folder: HelperFolder) -> None:
    """Takes torch's module of workers. Only a spawned worker has no link when its loop begins."""
    loop = module._worker_loop

    @functools.wraps(loop)
    def linked_loop(*args: Any, **kwargs: Any) -> Any:
        link(folder)
        return loop(*args, **kwargs)

    module._worker_loop = linked_loop  # type: ignore[attr-defined]


_linked = 0


def link(folder: HelperFolder) -> None:
    global _linked
    if _linked == os.getpid():
        return
    _linked, main_thread = os.getpid(), threading.get_ident()

    def beat() -> Message:
        info, parent = _worker_info(), _parent()
        name = f"DataLoader worker {info.id}" if info else "DataLoader worker"
        said = {"worker_of": parent, "name": f"{name} (pid {os.getpid()})"}
        return said | {"training": main_thread, "threads": describe_threads()}

    def on_message(message: Message | None) -> None:
        if message and message["kind"] == "dump":
            own.send("stacks", threads=_stacks(main_thread))

    with contextlib.suppress(OSError, RuntimeError):
        own = HelperLink(folder, beat, on_message)
        own.start()
        own.offer_dumps()


def describe_threads() -> dict[int | None, str | None]:
    """For `dumps.threads_in`."""
    theirs, threads = thread_names(), threading.enumerate()[:_MAX_THREADS]
    return {one.ident: theirs.get(one.ident or 0, "")[:100] or None for one in threads}


def _parent() -> int:
    """Under `forkserver`, the process that asked for this one is not its parent."""
    import multiprocessing

    asker = multiprocessing.parent_process()
    return asker.pid if asker and asker.pid else os.getppid()


def _worker_info() -> Any:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)


def _stacks(main_thread: int) -> list[ThreadStack]:
    reader = StackReader()
    return [
        ThreadStack(name, reader.stack_of(ident), is_training=ident == main_thread)
        for ident, name in thread_names().items()
    ]

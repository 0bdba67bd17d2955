"""The `SummaryWriter` of torch, and that of tensorboardX.

We read the events that they hand to their files. By then each value and step is a plain number,
whatever device it was on, and whichever method or subclass it came through.
"""

import os
import sys
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

from otel_ml._format import tensorboard_media
from otel_ml._hooks.trackers import copier, hparams
from otel_ml._hooks.trackers.calls import TrackerHooks
from otel_ml._hooks.trackers.curves import AddPoint, Logged
from otel_ml._hooks.trackers.media import GivenMedia, logged_text
from otel_ml._hooks.trackers.source import TrackerRun
from otel_ml._model import names
from otel_ml._model.media import MediaContent
from otel_ml._model.params import clean
from otel_ml._record.media.value import deferred, ready

# Each writer's module, and the module that declares its record of hyperparameters.
_LIBRARIES = {
    "torch.utils.tensorboard.writer": "tensorboard.plugins.hparams.plugin_data_pb2",
    "tensorboardX.writer": "tensorboardX.proto.plugin_hparams_pb2",
}
# A Tune driver logs the results of all its trials, which are not its own.
_TUNE_PREFIX = "ray/tune/"
_HPARAMS_TAG = "_hparams_/session_start_info"


class _OuterCall(NamedTuple):
    """`add_scalars` or `add_hparams`, which write into folders below the writer's own."""

    folder: str
    main_tag: str | None  # None for `add_hparams`.
    goes_on: bool = False  # Whether that is given a step after 0.


class _EventFolder(NamedTuple):
    """How the tags of one folder are named. It agrees with `otel-ml import`."""

    source: TrackerRun
    prefix: str = ""
    suffix: str = ""
    writer: TrackerRun | None = None  # For `add_hparams`, whose `source` may be another.


_outer: ContextVar[_OuterCall | None] = ContextVar("otel_ml.tensorboard", default=None)
_sources: dict[str, TrackerRun] = {}  # By folder: a writer that is opened again is the same run.
_folders: "weakref.WeakKeyDictionary[Any, _EventFolder]" = weakref.WeakKeyDictionary()
_followers: "weakref.WeakKeyDictionary[Any, dict[str, AddPoint]]" = weakref.WeakKeyDictionary()


def install() -> None:
    for module, hparams_module in _LIBRARIES.items():
        _WriterLibrary(module, hparams_module).install()


class _WriterLibrary:
    def __init__(self, module: str, hparams_module: str) -> None:
        self._module, self._hparams_module = module, hparams_module
        self._hooks = TrackerHooks(f"What is logged to {module.removesuffix('.writer')}")

    def install(self) -> None:
        self._hooks.when_imported(self._module, self._install)

    def _install(self, module: Any) -> None:
        self._hooks.after(module.FileWriter, "__init__", _on_open)
        # Afterwards, the file's thread would wake while we copy, and take the GIL from the step.
        self._hooks.before(module.EventFileWriter, "add_event", self._on_event)
        self._hooks.before(module.SummaryWriter, "close", _on_close)
        self._hooks.during(module.SummaryWriter, "add_scalars", _outer, _call_of_add_scalars)
        self._hooks.during(module.SummaryWriter, "add_hparams", _outer, _call_of_add_hparams)

    def _on_event(self, file: Any, /, event: Any, *args: Any, **kwargs: Any) -> None:
        time_s, followers = event.wall_time, _followers.get(file)
        time_ns = int(time_s * 1e9) if 0 < time_s < 1e10 else None
        # Protobuf's containers are much quicker to slice than to iterate.
        for value in event.summary.value[:]:
            tag = value.tag
            if (number := value.simple_value or _number_of(value)) is not None:
                add_point = followers and followers.get(tag)
                if not (add_point and add_point(event.step, number, time_ns)):
                    _copy_number(file, tag, event.step, number, time_ns)
            elif tag == _HPARAMS_TAG:
                self._copy_hparams(file, value.metadata.plugin_data.content)
            elif (plugin := tensorboard_media.plugin_of(value)) in tensorboard_media.PLUGINS:
                _copy_media(file, value, plugin, event.step, time_ns)

    def _copy_hparams(self, file: Any, content: bytes) -> None:
        if (module := sys.modules.get(self._hparams_module)) is None:
            return  # The event was made elsewhere.
        config = {}
        given = module.HParamsPluginData.FromString(content).session_start_info.hparams
        for key in sorted(given):
            setting = next((one for _, one in given[key].ListFields()), None)
            is_whole = isinstance(setting, float) and setting.is_integer() and abs(setting) < 2**53
            config[key] = int(setting or 0) if is_whole else setting
        folder, outer = _folder_of_file(file), _outer.get()
        if folder.writer:
            point = hparams.point_of(folder.writer, config, goes_on=bool(outer and outer.goes_on))
            source = point or _source_of(str(file.get_logdir()))
            folder = _folders[file] = folder._replace(source=source)
        copier.copy_config(folder.source, config)


def _copy_number(file: Any, tag: str, step: int, number: float, time_ns: int | None) -> None:
    if tag.startswith(_TUNE_PREFIX):
        return
    folder = _folder_of_file(file)
    name, followers = _name(folder, tag), _followers.setdefault(file, {})
    followers.pop(tag, None)
    is_copied = copier.copy_values(Logged(folder.source, {name: number}, step, time_ns))
    if folder.writer:
        hparams.note_result(folder.writer, folder.source)
    if is_copied and (add_point := copier.follower(folder.source, name)):
        followers[tag] = add_point


def _copy_media(file: Any, value: Any, plugin: str, step: int, time_ns: int | None) -> None:
    tag = tensorboard_media.name_of(value, plugin)
    if not tag.startswith(_TUNE_PREFIX) and (media := _media_of(value, plugin)):
        folder = _folder_of_file(file)
        copier.copy_media(Logged(folder.source, {_name(folder, tag): media}, step, time_ns))


def _media_of(value: Any, plugin: str) -> GivenMedia | None:
    def read() -> list[MediaContent]:
        return tensorboard_media.contents_of(value, plugin)

    if plugin == "histograms":  # It is read on another thread, where a bad one is counted.
        return GivenMedia("histogram", lambda: deferred(lambda: read()[0], value.ByteSize()))
    try:
        first, *others = read()
    except ValueError:  # TensorBoard could not show it either.
        return None
    if first.kind == "text":
        return logged_text(first.data.decode())
    return GivenMedia(
        first.kind, lambda: [ready(one) for one in (first, *others)] if others else ready(first)
    )


def _folder_of_file(file: Any) -> _EventFolder:
    return _folders.get(file) or _folders.setdefault(file, _describe(file))


def _on_open(_: None, file: Any, /, *args: Any, **kwargs: Any) -> None:
    if _outer.get() is None:
        _source_of(str(file.get_logdir()))


def _on_close(writer: Any, /, *args: Any, **kwargs: Any) -> None:
    if _outer.get() is None:
        source = _sources.get(os.path.abspath(_folder_of(writer)))
        for one in (source, *hparams.points_of(source)) if source else ():
            copier.hurry(one)


def _call_of_add_scalars(
    writer: Any = None, /, main_tag: Any = "", *args: Any, **kwargs: Any
) -> _OuterCall:
    return _OuterCall(_folder_of(writer), str(main_tag))


def _call_of_add_hparams(writer: Any = None, /, *args: Any, **kwargs: Any) -> _OuterCall:
    step = kwargs.get("global_step")
    return _OuterCall(_folder_of(writer), None, goes_on=isinstance(step, int) and step > 0)


def _folder_of(writer: Any) -> str:
    return str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", "."))


def _number_of(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    if value.metadata.plugin_data.plugin_name != "scalars":
        return None
    numbers = [*value.tensor.float_val, *value.tensor.double_val]
    return float(numbers[0]) if len(numbers) == 1 else None


def _source_of(folder: str) -> TrackerRun:
    path = os.path.abspath(folder)
    if (source := _sources.get(path)) is None:
        parent, label = os.path.split(path)
        source = _sources[path] = TrackerRun("TensorBoard", label, rounds=True)
        source.longer_label = f"{os.path.basename(parent)}/{label}"
        source.names = clean({"tensorboard_folder": folder})
    return source


def _describe(file: Any) -> _EventFolder:
    folder, outer = str(file.get_logdir()), _outer.get()
    own = outer.folder if outer else folder
    source = _source_of(own)
    if outer and outer.main_tag is None:
        return _EventFolder(source, prefix="hparam/", writer=source)
    prefix = f"{source.label}/" if _is_for_held_out_data(os.path.abspath(own)) else ""
    if outer and outer.main_tag is not None:
        # torch's folder is MAIN_KEY, and tensorboardX's is MAIN/KEY.
        key = os.path.relpath(folder, own)[len(outer.main_tag) + 1 :]
        return _EventFolder(source, prefix, f"/{key}")
    return _EventFolder(source, prefix)


def _is_for_held_out_data(path: str) -> bool:
    """As `val/` is beside `train/`. If it logs first, it must not take the name `loss`."""
    parent, name = os.path.split(path)
    if len(names.words(name)) != 1 or not names.is_held_out(name):
        return False
    others = (other for other in list(_sources) if other != path)
    return any(parent in (other, os.path.dirname(other)) for other in others)


def _name(folder: _EventFolder, tag: str) -> str:
    name = tag + folder.suffix
    if folder.prefix == "hparam/":
        says_so = name.startswith("hparam")
    else:
        says_so = not folder.prefix or names.is_held_out(name)
    return name if says_so else folder.prefix + name

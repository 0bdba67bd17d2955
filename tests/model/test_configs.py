import argparse
import configparser
import dataclasses
import json
import pathlib
import types
import typing

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
from absl import flags
from omegaconf import OmegaConf

import otel_ml


def stored(params, *, late=False):
    with otel_ml.init(params=None if late else params, sample_interval_s=0) as ctx:
        if late:
            ctx.set_params(params)
        ctx.report({"loss": 1})
    return json.loads(otel_ml.read().trials()["params"][-1].as_py())


@pytest.mark.parametrize("late", [False, True], ids=["init", "set_params"])
def test_omegaconf_keeps_every_key_and_shows_the_unset_as_written(late, said):
    config = OmegaConf.create(
        """
        data: ???
        lr: 0.1
        peak: ${lr}
        out: ${hydra:run.dir}
        model: {depth: '???', width: 8, copy: '${nowhere}', api_key: abc}
        sizes: [1, '???', '${lr}']
        """
    )

    assert stored(config, late=late) == {
        "data": "???",
        "lr": 0.1,
        "peak": 0.1,
        "out": "${hydra:run.dir}",
        "model": {"depth": "???", "width": 8, "copy": "${nowhere}", "api_key": "[redacted]"},
        "sizes": [1, "???", 0.1],
    }
    assert not said()


class Pydantic(pydantic.BaseModel):
    lr: float = 0.1
    password: pydantic.SecretStr = pydantic.SecretStr("hunter2")


@attrs.define
class Attrs:
    lr: float = 0.1
    password: str = "hunter2"


class Base:
    lr = 0.1


class PlainConfig(Base):
    def __init__(self):
        self.password, self._private = "hunter2", 1

    @property
    def slow(self):
        pytest.fail("A property is the user's code.")

    def describe(self):
        pass


class ClassConfig(Base):
    password = "hunter2"


class SlotConfig:
    __slots__ = ("lr", "password")

    def __init__(self):
        self.lr, self.password = 0.1, "hunter2"


def module():
    made = types.ModuleType("config")
    exec("import os\nfrom os import getcwd\nlr = 0.1\npassword = 'hunter2'", vars(made))
    return made


def absl():
    values = flags.FlagValues()
    flags.DEFINE_float("lr", 0.1, "", flag_values=values)
    flags.DEFINE_string("password", "hunter2", "", flag_values=values)
    values(["train.py"])
    return values


FLAT = {"lr": 0.1, "password": "[redacted]"}
CONFIGS = [
    Pydantic(),
    Attrs(),
    PlainConfig(),
    ClassConfig,
    SlotConfig(),
    ml_collections.ConfigDict({"lr": 0.1, "password": "hunter2"}),
    ml_collections.FrozenConfigDict({"lr": 0.1, "password": "hunter2"}),
]


@pytest.mark.parametrize("config", [*CONFIGS, module(), absl()], ids=lambda c: type(c).__name__)
def test_any_librarys_config_is_read(config):
    assert stored(config) == FLAT


def test_so_is_one_inside_another():
    assert stored({"all": CONFIGS}) == {"all": [FLAT] * len(CONFIGS)}


def test_a_setting_that_cannot_be_read_is_named_and_costs_no_other(said):
    @dataclasses.dataclass
    class Late:
        steps: int = dataclasses.field(init=False)
        lr: float = 0.1

    required = ml_collections.ConfigDict({"lr": 0.1})
    required.path = ml_collections.config_dict.required_placeholder(str)
    ini = configparser.ConfigParser()
    ini.read_string("[run]\nformat = 5%\nlr = 0.1")

    params = stored({"late": Late(), "required": required, "ini": ini["run"]})

    assert params == {
        "late": {"steps": "[AttributeError]", "lr": 0.1},
        "required": {"lr": 0.1, "path": "[RequiredValueError]"},
        "ini": {"format": "[InterpolationSyntaxError]", "lr": "0.1"},
    }
    assert said("'late.steps'") and said("'required.path'") and said("'ini.format'")


def test_a_config_inside_another_cannot_crowd_out_the_rest():
    huge = PlainConfig()
    huge.labels, huge.itself = list(range(200_000)), huge

    assert stored({"model": huge, "lr": 1})["lr"] == 1


def test_equal_parameters_read_alike_at_every_start():
    params = stored({"act": lambda x: x, "data": object(), "tags": {"b", "c", "a"}})

    assert "0x" not in params["act"] and params["data"] == "<object object>"
    assert params["tags"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "wrong",
    ["config.yaml", pathlib.Path("a.yaml"), [1], object(), argparse.ArgumentParser(), np.ones(2)],
    ids=lambda wrong: type(wrong).__name__,
)
def test_what_has_no_settings_is_refused_at_init_and_named_later(wrong, said):
    with pytest.raises(otel_ml.ConfigError, match="dict or a config object"):
        otel_ml.init(params=wrong)

    assert stored(wrong, late=True) == {} and said("dict or a config object")


def test_set_params_says_when_it_is_given_too_much(said):
    assert stored({"lr": 1, "data": "x" * 2**21}, late=True) == {"lr": 1, "data": "[too large]"}
    assert said("1 MiB")


def test_sections_that_only_hold_data_are_read():
    class Optimizer:
        def __init__(self):
            self.lr = 0.1

    class Loader:
        size = 3

        def __iter__(self): ...

    class CFG:
        class train:
            epochs = 2

        optimizer, loader = Optimizer(), Loader()

    found = stored(CFG)

    assert (found["train"], found["optimizer"]) == ({"epochs": 2}, {"lr": 0.1})
    assert "Loader object" in found["loader"]


def test_what_lies_beside_declared_fields_is_kept():
    @dataclasses.dataclass
    class Run:
        lr: float = 0.1
        size = 32
        registry: typing.ClassVar = {}

        def __post_init__(self):
            self.total = 64

    class Exports:
        lr = 0.1

        def to_dict(self, nested): ...

    class Model(pydantic.BaseModel):
        lr: float = 0.1

    @attrs.define
    class Slotted:
        lr: float = 0.1

    assert stored(Run()) == {"lr": 0.1, "size": 32, "total": 64}
    assert stored(Exports()) == stored(Model) == stored(Slotted) == {"lr": 0.1}

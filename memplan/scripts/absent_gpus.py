"""Lists the absent cards to a script, which may insist on a GPU or choose its precision by one.

It still computes on the CPU. A dry card would do more, but what the script saved there would be wrong.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import tensorflow as tf

from memplan.analyze.devices.device import Device


def showing_gpus(device: Device, count: int) -> contextlib.ExitStack:
    """Patches `tf.config`, until the stack that it returns is closed. Settings for these GPUs do nothing."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(count)]
    capability = divmod(round(10 * (device.capability or 0)), 10)
    stack = contextlib.ExitStack()

    def answer(name: str, applies: Callable[[Any], bool], value: Any) -> None:
        for module in (tf.config, tf.config.experimental):
            if (real := getattr(module, name, None)) is not None:

                def either(*args: Any, real: Any = real, **kwargs: Any) -> Any:
                    return value if any(map(applies, (*args, *kwargs.values()))) else real(*args, **kwargs)

                stack.enter_context(mock.patch.object(module, name, either))

    def names_one(argument: Any) -> bool:
        return any(
            each is gpu for gpu in gpus for each in (argument if type(argument) is list else [argument])
        )

    for name in ("list_physical_devices", "get_visible_devices"):
        answer(name, lambda kind: kind == "GPU", gpus)
    for name in (
        "memory_growth",
        "visible_devices",
        "logical_device_configuration",
        "virtual_device_configuration",
    ):
        answer(f"set_{name}", names_one, None)
    answer("get_memory_growth", names_one, False)
    answer("get_device_details", names_one, {"device_name": device.name, "compute_capability": capability})

    mirror = tf.distribute.MirroredStrategy.__init__

    def on_cpus(strategy: Any, devices: Any = None, *args: Any, **kwargs: Any) -> None:
        names = [str(getattr(each, "name", each)).upper() for each in devices or ()]
        if all("GPU" in name for name in names):
            cpus = tf.config.list_logical_devices("CPU")
            devices = cpus[: len(names)] if 0 < len(names) <= len(cpus) else devices or None
        mirror(strategy, devices, *args, **kwargs)

    stack.enter_context(mock.patch.object(tf.distribute.MirroredStrategy, "__init__", on_cpus))
    return stack


def place_on_cpus(count: int) -> None:
    """Makes `tf.device` take the logical CPU of each card's number, for a model that is split over them.

    It stays in force, since layers enter their scopes whenever the step is traced.
    """
    scope, card = tf.device, re.compile(rf"GPU(?=:(?:{'|'.join(map(str, range(count)))})$)", re.IGNORECASE)
    tf.device = tf.autograph.experimental.do_not_convert(
        lambda device_name: scope(
            card.sub("CPU", device_name) if isinstance(device_name, str) else device_name
        )
    )

"""Catches a script's training steps. Each library is hooked once the script itself has imported it."""

import contextlib
import functools
import importlib
import inspect
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from wrapt import register_post_import_hook

from memplan import versions
from memplan.errors import InputError, MemplanError, WeightsNeededError
from memplan.scripts.backend import leaving_backend_to_script
from memplan.scripts.devices import ScriptDevices
from memplan.scripts.flags import shapes_and_buckets, with_flags
from memplan.scripts.process import Command
from memplan.sizes import MIB
from memplan.workload import ModelRequest

if TYPE_CHECKING:
    from memplan.train.checkpointed.shapes import LargestShape

MAY_VARY = (
    "The script's batches may have other shapes than the first, which this is for. To plan for the largest, "
    "pass --largest-shape. Otherwise `train` plans again for larger ones."
)
_NOTABLE_SHARE = 0.05
_A_STEP = "a model's fit or train_on_batch, or a tf.function that computes gradients and applies them"


def is_notable(held_bytes: int, peak_bytes: int) -> bool:
    """Tells whether to mention what a script holds beside its step."""
    return held_bytes > max(peak_bytes * _NOTABLE_SHARE, MIB)


def leaves_lengths_open(specs: Any) -> bool:
    """Tells whether batches of these specs may differ in more than their size."""
    import tensorflow as tf

    shapes = (spec.shape for spec in tf.nest.flatten(specs, expand_composites=True) if spec is not None)
    return any(not shape[1:].is_fully_defined() for shape in shapes if shape.rank)


class _Thread(threading.local):
    is_in_step = False  # so that the functions which run a step are not caught in their turn


class Catcher:
    """Hands each training step to `train_model` or `call_step`, which a subclass has."""

    runs_callbacks = False  # they may save, or empty a log, before the first step

    def __init__(self, request: ModelRequest, devices: ScriptDevices, command: Command) -> None:
        self.request, self.name, self.devices, self.command = request, request.source, devices, command
        self.has_trained = False
        self.leaves_xla_to_keras: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._thread, self._patches = _Thread(), contextlib.ExitStack()

    def train_model(self, model: Any, fit_arguments: Mapping[str, Any] | None) -> Any:
        """Gets the model ready, and returns a context for its `fit` or, with None, its `train_on_batch`."""
        raise NotImplementedError

    def call_step(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the place of a call of a `tf.function` that trains."""
        raise NotImplementedError

    def install(self) -> Callable[[], None]:
        """Returns what to call when the script has ended."""
        with leaving_backend_to_script(self.command.stop):
            self.devices.configure()
        register_post_import_hook(self._hook_tensorflow, "tensorflow")
        for library in ("keras", "tf_keras"):
            register_post_import_hook(self._hook_keras, library)
        register_post_import_hook(self._hook_checkpointed, "memplan.train.checkpointed.wrap")
        return self.finish

    @property
    def largest_shape(self) -> "LargestShape | None":
        from memplan.train.checkpointed.shapes import LargestShape

        shapes, buckets = shapes_and_buckets(self.request)
        return None if shapes is None else LargestShape(shapes, buckets)

    def finish(self) -> None:
        self.command.answer(
            InputError(
                f"{self.name} ended without a training step, which is {_A_STEP}. Give the arguments that "
                f"make it train after --, or name a function that builds the model, as {self.name}:function."
            )
        )

    def fail(self, error: MemplanError) -> NoReturn:
        """Stops the script, unless it has trained. Then it gets the error, and may save what it has."""
        error.args = (with_flags(str(error)),)
        if self.has_trained:
            raise error
        self.command.stop(error)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        self._thread.is_in_step = True
        try:
            with self.devices.for_functions():
                yield
        except MemplanError as error:
            self.fail(error)
        finally:
            self._thread.is_in_step = False

    def _hook_tensorflow(self, _: Any) -> None:
        # Keras 3 draws from `random` as it is imported, and a script on Keras 2 may have seeded that.
        state = random.getstate()
        importlib.import_module("keras")
        random.setstate(state)
        from memplan.load.private.calls import take_over_calls
        from memplan.scripts.updates import Updates

        self.devices.hook_tensorflow()
        updates = Updates(self._cannot_plan)

        def is_wanted(function: Any, trace: Any) -> bool:
            return not self._thread.is_in_step and updates.is_step(function, trace)

        take_over_calls(is_wanted, self._call, self.devices.for_functions)

    def _hook_checkpointed(self, module: Any) -> None:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            self.fail(
                InputError(
                    f"{self.name} calls memplan.checkpointed, which chooses a plan of its own. Run it with "
                    "python, or take that call out and give its arguments as flags."
                )
            )

        module.checkpointed = refuse

    def _cannot_plan(self, what: str) -> None:
        """Stops the script before the update. Once another step has trained, this one runs as it is."""
        if not self.has_trained:
            self.command.stop(InputError(f"{self.name} {what}"))
        self.command.progress.log(f"warning: This part runs without a plan. {self.name} {what}")

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from memplan.scripts.iterators import with_batches_taken

        with self._in_step():
            return self.call_step(*with_batches_taken(function, args, kwargs))

    def _hook_keras(self, keras: Any) -> None:
        try:
            versions.check_imported()  # the script may have chosen another backend
        except InputError as error:
            self.command.stop(error)
        if keras.__name__ == "keras" and not self.devices.needs_weights:
            self._leave_out_weights()
        for name in ("fit", "train_on_batch"):
            setattr(keras.Model, name, self._catching(getattr(keras.Model, name)))
        # Keras restores a saved model uncompiled unless its `compile` is that of the class which defines it.
        trainer = next(base for base in keras.Model.__mro__ if "compile" in vars(base))
        compile_model = vars(trainer)["compile"]

        @functools.wraps(compile_model)
        def compiling(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(compile_model).bind(model, *args, **kwargs).arguments
            self.leaves_xla_to_keras[model] = given.get("jit_compile", "auto") == "auto"
            return compile_model(model, *args, **kwargs)

        trainer.compile = compiling

    def _leave_out_weights(self) -> None:
        from memplan.load.model.weightless import Weightless

        needed = WeightsNeededError(f"{self.name} reads or saves its weights, so it runs again with them.")
        self._patches.enter_context(Weightless(lambda: self.command.stop(needed))())

    def _catching(self, method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def training(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._thread.is_in_step:
                return method(model, *args, **kwargs)
            bound, is_fit = signature.bind(model, *args, **kwargs), "callbacks" in signature.parameters
            if is_fit and not self.runs_callbacks:
                bound.arguments.update(callbacks=None, verbose=0)
            with self._in_step():
                if getattr(model, "run_eagerly", False):
                    raise InputError(
                        f"{self.name} trains the model {model.name} eagerly, and a plan needs a traced step. "
                        "Compile it with run_eagerly=False."
                    )
                with self.train_model(model, bound.arguments if is_fit else None):
                    return method(*bound.args, **bound.kwargs)

        return training

"""Does once, in the process that commands are forked from, the work that each of them would repeat.

It creates no device, so a command can still set TensorFlow's limits.
"""

import gc
import inspect

from fork_server import locked
from step_graphs import training_step
from tensorflow.python.autograph.core.converter import ConversionOptions, ProgramContext
from tensorflow.python.autograph.impl.api import _convert_actual

import memplan.cli.main
import memplan.commands
import memplan.train.run  # noqa: F401
from memplan.analyze.devices.device import find_device
from memplan.analyze.plans.plan import Plans
from memplan.analyze.search.goal import Goal
from memplan.analyze.simulate.predictor import Predictor
from memplan.load.capture.program import Program, _plain_step
from memplan.load.model.conventions import Conventions, conventions
from memplan.progress import Progress


def fill_autographs_cache():
    as_called = ProgramContext(ConversionOptions(recursive=True, optional_features=None).call_options())
    functions = [_plain_step, Program.gradients, Program.apply, Program.on_every_clone, Conventions.losses]
    functions += [conventions, inspect.getclosurevars(conventions).nonlocals["dispatch"]]
    for function in functions:
        _convert_actual(function, as_called)


def load_numbas_kernels():
    plans = Plans(Predictor(training_step(), find_device("cpu")))
    plans.suggest(Goal(plans.baseline.prediction.required_bytes * 3 // 4), 0.1, Progress())


fill_autographs_cache()
with locked("numba"):  # so that only one process compiles them
    load_numbas_kernels()
gc.freeze()  # or each collection in a fork would walk, and so copy, all that was imported

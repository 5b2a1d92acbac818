"""Wraps one model's `fit`, for what has to happen before Keras copies its arrays and starts to train."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from memplan.load.private.layers import is_variable
from memplan.load.private.trainer import fitting_on_workers
from memplan.train.checkpointed.layout import pack_variables
from memplan.train.checkpointed.planned_step import PlannedStep
from memplan.train.checkpointed.validation import Validation, check_validation, validation_of


class BeforeFit:
    """Stands in for `model.fit`, and is called like it."""

    def __init__(self, model: Any, prepare: Callable[[], None]) -> None:
        self._model, self._fit, self._prepare = model, model.fit, prepare
        self._unchecked: Validation | None = None
        functools.update_wrapper(self, model.fit, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.fitting({**inspect.signature(self._fit).bind(*args, **kwargs).arguments, **kwargs}):
            return self._fit(*args, **kwargs)

    @contextlib.contextmanager
    def fitting(self, arguments: Mapping[str, Any]) -> Iterator[None]:
        """Surrounds a call of `fit` with these arguments."""
        model, parts = self._model, self._model.distribute_strategy.experimental_local_results
        self._prepare()
        if model.built:  # Keras 2 refuses to list the variables otherwise
            # Once the arrays lie above the weights, the gaps between those can no longer join the stretch.
            values = (each.value if is_variable(each) else each for each in model.variables)
            pack_variables([part for each in values for part in parts(each)])
        self._unchecked = validation_of(arguments)
        try:
            with fitting_on_workers(model):
                yield
        finally:
            self._unchecked = None

    def check(self, planned: PlannedStep) -> None:
        """Checks validation once for each `fit`. By its first plan all the variables have been made."""
        validation, self._unchecked = self._unchecked, None
        if validation is not None:
            check_validation(self._model, validation, planned)

"""The messages that several formats share."""

from pathlib import Path

from memplan.errors import InputError

ACCEPTED_FILES = (
    "a Keras file (.keras, .h5 or architecture JSON), a SavedModel, a MetaGraph, a GraphDef, a TensorBoard "
    "event file, a training directory, a pipeline config or a cost graph"
)


def damaged(path: Path, what: str, detail: str = "") -> InputError:
    cause = f" ({detail})" if detail else ""
    return InputError(
        f"{path} seems to be {what}, but is truncated or damaged{cause}. Save or copy it again."
    )


def weights_only(path: Path, what: str, flag: str | None = None) -> InputError:
    then = f", and pass this to {flag}" if flag else ""
    return InputError(
        f"{path} is {what}: it holds only weights, not the model. Give the model itself, as saved by "
        f"model.save('model.keras') or as file.py:function{then}."
    )


def unsupported(path: Path, what: str = "") -> InputError:
    seems = f": it seems to be {what}" if what else ""
    return InputError(f"{path} is not in a supported model format{seems}. Give {ACCEPTED_FILES}.")

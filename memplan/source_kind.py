"""Tells what a `MODEL` argument is. TensorFlow is not imported, so mistakes are reported at once."""

import enum
import importlib.util
import re
from pathlib import Path

from memplan.errors import InputError, did_you_mean, nearest_names
from memplan.files import read_text
from memplan.formats.checkpoints import checkpoint_prefix_of
from memplan.formats.locate import locate_model
from memplan.formats.model_file import KERAS_FORMATS, FileFormat
from memplan.formats.refusals import ACCEPTED_FILES

BUILT_IN_NAMES = ("icnet", "pspnet50", "mobilenet_v1", "unet", "gpt")
APPLICATION_PREFIX = "keras:"
_ACCEPTED = (
    f"Give a built-in model ({', '.join(BUILT_IN_NAMES)}), keras:NAME, file.py:function, {ACCEPTED_FILES}."
)


class SourceKind(enum.Enum):
    BUILT_IN = enum.auto()
    APPLICATION = enum.auto()
    FUNCTION = enum.auto()
    KERAS_FILE = enum.auto()
    COST_GRAPH = enum.auto()
    GRAPH_FILE = enum.auto()
    PIPELINE_CONFIG = enum.auto()


_KINDS = {
    **dict.fromkeys(KERAS_FORMATS, SourceKind.KERAS_FILE),
    FileFormat.COST_GRAPH: SourceKind.COST_GRAPH,
    FileFormat.PIPELINE_CONFIG: SourceKind.PIPELINE_CONFIG,
}


def classify_source(source: str) -> SourceKind:
    if not source.strip():
        raise InputError(f"The model is empty. {_ACCEPTED}")
    if source.lower() in BUILT_IN_NAMES:
        return SourceKind.BUILT_IN
    if source.lower().startswith(APPLICATION_PREFIX):
        application_name(source)
        return SourceKind.APPLICATION
    try:
        if source.rpartition(":")[0].lower().endswith(".py"):
            function_location(source)
            return SourceKind.FUNCTION
        path = Path(source).expanduser()
        if path.exists() or checkpoint_prefix_of(path):
            return _classify_file(path)
    except OSError as error:
        raise InputError(f"Cannot read the model {source}: {error.strerror}. Check the path.") from error
    if path.suffix or len(path.parts) > 1:
        raise _missing_file(path)
    by_bare_name = {name: name for name in BUILT_IN_NAMES}
    by_bare_name |= {name: APPLICATION_PREFIX + name for name in application_names()}
    matches = [by_bare_name[name] for name in nearest_names(source, by_bare_name)]
    hint = f" Did you mean {' or '.join(matches)}?" if matches else ""
    raise InputError(f"Unknown model {source!r}.{hint} {_ACCEPTED}")


def application_names() -> list[str]:
    """The installed Keras's applications, read from its source because importing it takes seconds."""
    spec = importlib.util.find_spec("keras")
    if spec is None or spec.origin is None:
        return []
    exports = (Path(spec.origin).parent / "applications" / "__init__.py").read_text(encoding="utf-8")
    return sorted(set(re.findall(r"\bas ([A-Z]\w+)", exports)))


def application_name(source: str) -> str:
    """The name in `keras:NAME`, as Keras spells it."""
    typed = source[len(APPLICATION_PREFIX) :].strip()
    names = application_names()
    for name in names:
        if name.lower() == typed.lower():
            return name
    hint = did_you_mean(typed, names) or f" Choose from {', '.join(names)}."
    raise InputError(f"Unknown model {source!r}: Keras has no such application.{hint}")


def function_location(source: str) -> tuple[Path, str]:
    """The file and the function name in `file.py:function`."""
    file, _, function = source.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise _missing_file(path)
    if not function.isidentifier():
        raise _function_needed(path)
    return path, function


def _missing_file(path: Path) -> InputError:
    siblings = [entry.name for entry in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
    return InputError(
        f"The model file {path} does not exist. Check the path.{did_you_mean(path.name, siblings)}"
    )


def _function_needed(path: Path) -> InputError:
    defined = re.findall(r"^def ([A-Za-z]\w*)", read_text(path, "model file"), re.MULTILINE)
    listing = f" It defines {', '.join(defined)}." if defined else ""
    return InputError(f"Name the function that builds the model, as in {path}:function.{listing}")


def _classify_file(path: Path) -> SourceKind:
    if path.suffix.lower() == ".py" and path.is_file():
        raise _function_needed(path)
    return _KINDS.get(locate_model(str(path)).format, SourceKind.GRAPH_FILE)

"""From the path that a user gives to the file that holds the model."""

import re
from pathlib import Path

from memplan.errors import InputError
from memplan.files import decode_text
from memplan.formats.model_file import FileFormat, ModelFile

__all__ = ["FileFormat", "ModelFile", "locate_model"]


def locate_model(source: str) -> ModelFile:
    path = Path(source).expanduser()
    if (path / "config.json").is_file():
        return ModelFile(path, FileFormat.KERAS_ARCHIVE)
    if path.is_dir():
        path /= "saved_model.pb"
    if not path.is_file():
        raise InputError(f"{source} is a folder with no model.")
    head = path.read_bytes()
    if head.startswith(b"PK"):
        return ModelFile(path, FileFormat.KERAS_ARCHIVE)
    if head.startswith(b"\x89HDF"):
        return ModelFile(path, FileFormat.KERAS_H5)
    if head.startswith(b"\x08\x01\x12"):
        return ModelFile(path, FileFormat.SAVED_MODEL, False, str(path.parent / "variables" / "variables"))
    if re.match(rb"(?s).{4}\0{4}.{4}\x09", head):
        return ModelFile(path, FileFormat.EVENT_FILE)
    if b"\0" in head[2:] and head[0] == 10:
        return ModelFile(path, FileFormat.META_GRAPH if path.suffix == ".meta" else FileFormat.GRAPH_DEF)
    text = decode_text(head)
    if text.startswith("node"):
        return ModelFile(path, FileFormat.GRAPH_DEF, True)
    if re.search(r"(?:^|[\r\n])\s*(?:model|train_config|train_input_reader)\s*:?\s*[{<]", text):
        return ModelFile(path, FileFormat.PIPELINE_CONFIG)
    if '"class_name"' in text:
        return ModelFile(path, FileFormat.KERAS_JSON)
    if '"nodes"' in text:
        return ModelFile(path, FileFormat.COST_GRAPH)
    raise InputError(f"{path} is not in a supported model format.")

"""Parses a graph file. The graph is never imported into TensorFlow, so none of its ops can run."""

from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import variable_pb2
from tensorflow.core.protobuf import saved_model_pb2

from memplan.files import read_text
from memplan.formats.locate import FileFormat, locate_model
from memplan.load.graphs.saved_graph import SavedGraph


def read_saved_graph(source: str) -> SavedGraph:
    file = locate_model(source)
    meta: Any = tf.compat.v1.MetaGraphDef()
    if file.format is FileFormat.EVENT_FILE:
        for record in tf.data.TFRecordDataset(str(file.path)).ignore_errors().as_numpy_iterator():
            event = tf.compat.v1.Event.FromString(record)
            if event.meta_graph_def:
                meta.ParseFromString(event.meta_graph_def)
            elif event.graph_def:
                meta.graph_def.ParseFromString(event.graph_def)
    elif file.format is FileFormat.SAVED_MODEL:
        meta = saved_model_pb2.SavedModel.FromString(file.path.read_bytes()).meta_graphs[0]
    elif file.is_text:
        text_format.Parse(read_text(file.path, "graph"), meta.graph_def, allow_unknown_field=True)
    else:
        (meta if file.format is FileFormat.META_GRAPH else meta.graph_def).ParseFromString(
            file.path.read_bytes()
        )
    collections = {name: list(entries.node_list.value) for name, entries in meta.collection_def.items()}
    for name, entries in meta.collection_def.items():
        if "variables" in name:
            collections[name] += [
                variable_pb2.VariableDef.FromString(v).variable_name for v in entries.bytes_list.value
            ]
    signatures = {name: value for name, value in meta.signature_def.items() if not name.startswith("__")}
    return SavedGraph(
        file.path, meta.graph_def, collections, signatures, file.checkpoint_prefix, file.notices
    )

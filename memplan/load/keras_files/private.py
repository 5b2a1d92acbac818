"""Every use, for Keras files, of an interface that Keras or TensorFlow does not make public."""

from typing import Any

from keras.src.backend.common import global_state
from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2


def forget_deferred_variables() -> None:
    """Keeps the end of a StatelessScope from allocating the weights that were declared in it."""
    global_state.set_global_attribute("uninitialized_variables", [])


def checkpoint_objects(reader: Any) -> Any:
    serialised = reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    return trackable_object_graph_pb2.TrackableObjectGraph.FromString(serialised).nodes


def root_object_metadata(saved_model: bytes) -> str:
    meta_graph = saved_model_pb2.SavedModel.FromString(saved_model).meta_graphs[0]
    return str(meta_graph.object_graph_def.nodes[0].user_object.metadata)

"""Two programs that each need a process of their own. The tests read the JSON that they write.

python user_processes.py untouched|limited RESULT.json
"""

import contextlib
import io
import json
import os
import runpy
import sys
import types
import warnings
from pathlib import Path

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
LIMIT_MIB, BUDGET_MIB = 96, 64


def global_state():
    """TensorFlow's and Keras's settings, and the identity of each of their functions and methods."""
    import keras
    import tensorflow as tf
    from tensorflow.python.eager import context

    runtime = context.context()
    state = {
        "environment": dict(os.environ),
        "config": str(runtime.config),
        "function options": runtime.function_call_options.config_proto_serialized,
        "optimizer options": tf.config.optimizer.get_experimental_options(),
        "eager": (tf.executing_eagerly(), tf.config.functions_run_eagerly()),
        "tensor float": tf.config.experimental.tensor_float_32_execution_enabled(),
        "devices": (tf.config.get_visible_devices(), tf.config.list_logical_devices()),
        "seed": context.global_seed(),
        "log level": tf.get_logger().level,
        "keras": (keras.config.dtype_policy().name, keras.config.floatx(), keras.config.image_data_format()),
        "custom objects": {name for name in keras.saving.get_custom_objects() if "memplan" in name.lower()},
    }
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("tensorflow", "keras"):
            for key, value in list(vars(module).items()):
                if is_code(value):
                    members = vars(value).items() if issubclass(type(value), type) else ()
                    state[name, key] = value, {member: each for member, each in members if is_code(each)}
    return state


def is_code(value):
    return issubclass(type(value), type | types.FunctionType | property)


def changes(before):
    after = global_state()
    return sorted(str(key) for key, value in before.items() if key not in after or after[key] != value)


def untouched():
    """A user who never calls `configure`."""
    environment = dict(os.environ)
    import memplan

    found = {"import is inert": dict(os.environ) == environment and "tensorflow" not in sys.modules}
    import keras
    import tensorflow as tf
    from fit_models import ROWS, classifier, examples, fit

    model, other, data = classifier(1), classifier(1), examples(2 * ROWS)
    found["plain history"] = fit(other, *data)
    train_function = other.train_function

    def cancelling_ops():
        """Grappler removes them, unless it has been left off."""
        return float(tf.function(lambda x: tf.math.log1p(tf.exp(x) - 1.0))(tf.constant([1e-10] * 8))[0])

    grappled = cancelling_ops()
    before = global_state()
    for name in memplan.__all__:
        getattr(memplan, name)
    found["changed by importing"] = changes(before)

    check = memplan.VerifyMemory()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["history"] = fit(
            memplan.checkpointed(model, checkpoint_nodes="dense0"), *data, callbacks=[check]
        )
    found["warnings"] = [str(warning.message) for warning in caught]
    found["verified"], found["rerun ops"] = check.verified, model.memplan.plan.rerun_ops
    found["changed by training"] = changes(before)
    found["other function is as it was"] = cancelling_ops() == grappled
    found["other model is as it was"] = (
        other.train_function is train_function
        and other.make_train_function.__func__ is keras.Model.make_train_function
        and not hasattr(other, "memplan")
    )

    keras.Model.make_train_function = lambda self: None
    tf.config.optimizer.set_experimental_options({"remapping": False})
    found["changed on purpose"] = changes(before)
    return found


def limited():
    """A user with a hard limit and two devices."""
    import memplan

    memplan.configure(cpu_memory_limit=f"{LIMIT_MIB}MiB")
    import keras
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    found = {"limit": under_the_limit(), "mirrored": mirrored(), "examples": {}}
    for path in EXAMPLES:
        keras.utils.clear_session()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(path), run_name="__main__")
        found["examples"][path.stem] = output.getvalue()
    return found


def under_the_limit():
    import keras
    import numpy as np
    import tensorflow as tf
    from fit_models import fit

    import memplan

    hidden = [keras.layers.Dense(32, activation="tanh") for _ in range(24)]  # each output takes 4 MiB
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, check = np.ones((3 * 32768, 1), np.float32), memplan.VerifyMemory()
    memplan.checkpointed(model, budget=f"{BUDGET_MIB}MiB", time_limit_seconds=0.5)
    found = {"history": fit(model, x, x, batch_size=32768, callbacks=[check])}
    found["measurements"] = [each.model_dump() for each in check.measurements]
    found["plan"] = model.memplan.plan.model_dump()
    model.memplan.remove()
    try:
        fit(model, x, x, batch_size=32768)
    except tf.errors.ResourceExhaustedError:
        found["plain"] = "out of memory"
    return found


def mirrored():
    """No batch norm, whose statistics of an empty replica are NaN with or without a plan."""
    import keras
    import tensorflow as tf
    from fit_models import ROWS, WIDTH, examples, fit, reset

    import memplan

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def build():
        reset()
        with strategy.scope():
            layers = [
                keras.layers.Dense(WIDTH, activation="swish", name="first"),
                keras.layers.Dropout(0.3, name="drop"),
            ]
            model = keras.Sequential([keras.Input((WIDTH,)), *layers, keras.layers.Dense(3, "softmax")])
            model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
        return model

    def train(model, *callbacks):
        # A batch of one leaves the second replica empty, and an odd one leaves it short.
        x, y = examples(2 * ROWS)
        sizes = tf.data.Dataset.from_tensor_slices([2 * ROWS, 2 * ROWS, 1, 2 * ROWS - 1])
        batches = sizes.map(lambda size: (tf.constant(x)[:size], tf.constant(y)[:size]))
        history = fit(model, batches, batch_size=None, callbacks=list(callbacks))
        return {"history": history, "weights": [weight.ravel().tolist() for weight in model.get_weights()]}

    model, check = build(), memplan.VerifyMemory()
    memplan.checkpointed(model, checkpoint_nodes="drop", largest_shape=(4 * ROWS, WIDTH))
    return {
        "plain": train(build()),
        "planned": train(model, check),
        "rerun ops": [model.memplan.plan.rerun_ops, model.memplan.latest_plan.rerun_ops],
        "measurements": [each.model_dump() for each in check.measurements],
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps({"untouched": untouched, "limited": limited}[sys.argv[1]]()))

"""Programs that train with and without a sharded optimizer, each in a process of its own.

python sharded_programs.py clones|first_steps|worker RESULT.json
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import memplan

memplan.configure()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

PLAN = {"checkpoint_nodes": "first"}
random = np.random.default_rng(0)
WORDS, LABELS = random.integers(0, 20, (39, 4)), random.normal(size=(39, 1)).astype("f")
# Words repeat, two weights do not divide by the replicas, and the last batch is short and uneven.
FIT = {"x": WORDS * 15, "y": LABELS, "batch_size": 16, "shuffle": False, "verbose": 0}


def build(strategy, make_optimizer):
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.layers.Embedding(301, 64), keras.layers.Flatten()]
        layers += [keras.layers.Dense(65, "tanh", name="first"), keras.layers.Dense(255, "tanh")]
        model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers, keras.layers.Dense(1)])
        model.compile(make_optimizer(), "mse")
    return model


def adam(**options):
    return keras.optimizers.Adam(0.01, epsilon=1e-3, **options)


def difference(model, other):
    pairs = zip(*([*each.weights, *each.optimizer.variables] for each in (model, other)), strict=True)
    return max(float(np.abs(ours.numpy() - theirs.numpy()).max()) for ours, theirs in pairs)


def state_elements(model):
    return sum(int(np.prod(each.value.shape)) for each in model.optimizer.variables)


def two_cpus():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:1", "CPU:0"])  # so that ranks are not replicas' numbers


def first_steps():
    strategy, found = two_cpus(), {}
    for name in ("whole", "sharded"):
        model = memplan.checkpointed(build(strategy, adam), shard_optimizer=name == "sharded", **PLAN)
        try:
            model.fit(**FIT | {"x": FIT["x"][:16], "y": LABELS[:16]})
            found[name] = "trained"
        except memplan.InputError as error:
            found[name] = str(error)
    return found


def clones():
    strategy = two_cpus()
    found, whole_batches = {}, FIT | {"x": FIT["x"][:32], "y": LABELS[:32]}

    def compare(name, make_optimizer, data=whole_batches, **options):
        plain, sharded = build(strategy, make_optimizer), build(strategy, make_optimizer)
        memplan.checkpointed(plain, **PLAN, **options).fit(**data)
        memplan.checkpointed(sharded, shard_optimizer=True, **PLAN, **options).fit(**data)
        found[name] = difference(plain, sharded)
        return plain, sharded

    compare("clipped", lambda: keras.optimizers.AdamW(0.01, epsilon=1e-3, global_clipnorm=0.1))
    compare("accumulated", lambda: keras.optimizers.SGD(0.01, 0.9), accumulate=2)
    compare("scaled", lambda: keras.optimizers.LossScaleOptimizer(adam()))
    plain, sharded = compare("adam", adam, FIT)
    found["state"] = state_elements(sharded) / state_elements(plain)
    found["transforms"] = [each.kind for each in sharded.memplan.plan.transforms]

    sharded.save("sharded.keras")
    found["keras file"] = difference(plain, keras.saving.load_model("sharded.keras"))
    prefix = tf.train.Checkpoint(model=sharded, optimizer=sharded.optimizer).write("sharded")
    restored = memplan.checkpointed(build(strategy, adam), shard_optimizer=True, **PLAN)
    with strategy.scope():
        restored.optimizer.build(restored.trainable_weights)
    tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).read(prefix).expect_partial()
    found["checkpoint"] = difference(plain, restored)

    inputs = (FIT["x"][:16], LABELS[:16])
    report = memplan.analyze_model(memplan.ModelRequest(plain, shard_optimizer=True), inputs=inputs).plans[0]
    found["planned state"] = report.peak_bytes_by_category["optimizer_state"] / 4 / state_elements(plain)

    # One is made whole again, and the other, which has trained, is sharded by a step function.
    sharded.memplan.remove()
    batch = next(iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(inputs))))
    tf.function(lambda batch: strategy.run(sharded.train_step, (batch,)))(batch)
    step = memplan.checkpointed(lambda x: strategy.run(plain.train_step, (x,)), shard_optimizer=True, **PLAN)
    step(batch)
    found["swapped"], found["swapped state"] = (
        difference(plain, sharded),
        state_elements(plain) / state_elements(sharded),
    )
    try:
        memplan.checkpointed(build(strategy, keras.optimizers.Lamb), shard_optimizer=True)
    except memplan.InputError as error:
        found["lamb"] = str(error)
    return found


def worker():
    """The workers choose different plans, and are compared with one device."""
    strategy, found = tf.distribute.MultiWorkerMirroredStrategy(), {}
    data = FIT | {"x": FIT["x"][:32], "y": LABELS[:32], "epochs": 2}
    alone = build(tf.distribute.get_strategy(), adam)
    found["alone"] = alone.fit(**data, validation_data=(data["x"], data["y"])).history
    plan = {"budget": "min", "time_limit_seconds": 0.3} if strategy.cluster_resolver.task_id else PLAN
    for name, is_sharded in (("whole", False), ("sharded", True)):
        model, check = build(strategy, adam), memplan.VerifyMemory(verbose=False, tolerance="20%")
        memplan.checkpointed(model, shard_optimizer=is_sharded, **plan)
        history = model.fit(**data, validation_data=(data["x"], data["y"]), callbacks=[check]).history
        found[name] = {"history": history, "difference": difference(alone, model), "verified": check.verified}
        found[name]["state"] = state_elements(model) / state_elements(alone)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(sys.argv[2]).write_text(
        json.dumps({"clones": clones, "first_steps": first_steps, "worker": worker}[sys.argv[1]]())
    )

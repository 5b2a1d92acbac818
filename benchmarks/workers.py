"""A step on two CPU workers: a plan with no reruns against plain `MultiWorkerMirroredStrategy`."""

import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import memplan
from benchmarks.common import GPT, RESNET, UNET, Case, in_new_process, print_table
from memplan.cluster.tasks import free_ports
from memplan.commands import train_model

_STEPS, _WARM_UP = 14, 3


def run() -> None:
    header = ["Model", "Plain s", "Plan s", "Ratio", "Sharded s", "Ratio"]
    print_table("A step on two CPU workers", header, map(_row, (GPT, UNET, RESNET)))


def _row(case: Case) -> list[str]:
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    with ThreadPoolExecutor(2) as pool:
        plain, _ = pool.map(partial(in_new_process, _plain_seconds, case, addresses), range(2))
    row = [case.name, f"{plain:.2f}"]
    for request in (case.request, replace(case.request, shard_optimizer=True)):
        flags: dict[str, Any] = {"batch_size": case.batch_size, "local_workers": 2, "budget": "4GiB"}
        result = in_new_process(train_model, request, steps=_STEPS, **flags)
        assert result.plans[-1].name == "full plan" and not result.plans[-1].rerun_ops
        seconds = statistics.median(result.step_seconds[_WARM_UP:])
        row += [f"{seconds:.2f}", f"{seconds / plain:.2f}"]
    return row


def _plain_seconds(case: Case, addresses: list[str], index: int) -> float:
    """Keras's own `train_step` in a `tf.function`, with the same kernels and allocator as the plan has."""
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    memplan.configure()
    import tensorflow as tf

    from memplan.sources.workloads import load_workload

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        workload = load_workload(case.request, on_one_gpu=False)
    specs = workload.batch_spec(case.batch_size // 2)
    batch = tf.nest.map_structure(lambda spec: tf.ones(spec.shape, spec.dtype), specs)
    step = tf.function(lambda batch: strategy.run(workload.model.train_step, (batch,)), autograph=False)
    seconds = []
    for _ in range(_STEPS):
        started = time.perf_counter()
        float(step(batch)["loss"])
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[_WARM_UP:])

"""Starts TensorFlow in the role that this process has in a training run, and the processes that it owes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from memplan import runtime
from memplan.analyze.choice import PlanChoice
from memplan.analyze.devices import Allocator, Device, find_device
from memplan.cluster.find import gpu_variables
from memplan.cluster.launcher import Launcher
from memplan.cluster.tasks import Cluster
from memplan.cluster.watch import Watch
from memplan.commands.local import local_device
from memplan.errors import InputError
from memplan.progress import Progress
from memplan.result import Result
from memplan.train.settings import Settings


def task_device(
    cluster: Cluster | None,
    num_clones: int,
    name: str | None,
    allocator: str | None,
    workspace_limit: str | int | None,
) -> Device:
    """That of the workers which this process is or starts. The CPU, if there are none."""
    if cluster is None:
        return local_device(name, allocator, workspace_limit, num_clones)
    workers = [task for task in (cluster.task, *cluster.launched) if task in cluster.workers]
    if not workers:
        return find_device("cpu")
    if not cluster.launched:
        os.environ.update(gpu_variables(cluster, cluster.task, num_clones))
    return local_device(name, allocator, workspace_limit, num_clones * len(workers))


def run_task(
    settings: Settings, cluster: Cluster | None, choice: PlanChoice, warnings: list[str], progress: Progress
) -> Result:
    """Of a process that has the model: one that trains alone, a synchronous worker, or any chief."""
    num_clones = settings.spread.num_clones
    if cluster is None:
        _import_tensorflow(settings.device, num_clones, settings.limit_bytes, settings.region_bytes, progress)
        from memplan.train.run import Run

        return Run(settings, warnings, progress).execute(choice)

    with _joining(cluster, progress) as (launcher, watch):
        for task in cluster.launched:
            theirs = replace(cluster, task=task, launched=())
            if cluster.servers:
                work = partial(serve_task, theirs, settings.device, settings.limit_bytes, Progress())
            else:
                work = partial(run_task, settings.for_other_workers(), theirs, choice, [], Progress())
            launcher.start(task, work, gpu_variables(cluster, task, num_clones))
        if cluster.servers:  # the limit is the workers'
            settings = replace(settings, device=find_device("cpu"), region_bytes=None)
        limit_bytes = None if cluster.servers else settings.limit_bytes
        _import_tensorflow(settings.device, num_clones, limit_bytes, settings.region_bytes, progress)
        from memplan.train.distributed.asynchronous import ChiefRun
        from memplan.train.distributed.synchronous import WorkerRun

        kind = ChiefRun if cluster.servers else WorkerRun
        return kind(settings, warnings, progress, cluster, watch).execute(choice)


def serve_task(cluster: Cluster, device: Device, limit_bytes: int | None, progress: Progress) -> Result:
    """Of an asynchronous worker or a parameter server. The device and its limit are the workers'."""
    if cluster.task in cluster.servers:
        device, limit_bytes = find_device("cpu"), None
    with _joining(cluster, progress) as (_, watch):
        _import_tensorflow(device, 1, limit_bytes, None, progress)
        from memplan.train.distributed.server import serve

        progress.stage(f"Serving as {cluster.task}")
        return serve(cluster, device, limit_bytes, watch)


@contextlib.contextmanager
def _joining(cluster: Cluster, progress: Progress) -> Iterator[tuple[Launcher, Watch]]:
    for task in (cluster.task, *cluster.launched):
        replace(cluster, task=task).check_port()
    if "tensorflow" in sys.modules:
        from memplan.load.private_strategies import has_started

        if has_started():
            raise InputError(
                "TensorFlow has run in this process, so it cannot join a cluster. Use a new one."
            )
    runtime.note_cluster_joined()
    with Launcher() as launcher, Watch(cluster, launcher, progress.log) as watch:
        yield launcher, watch


def _import_tensorflow(
    device: Device, num_clones: int, limit_bytes: int | None, region_bytes: int | None, progress: Progress
) -> None:
    progress.stage("Starting TensorFlow")
    if not device.is_gpu:
        if limit_bytes is not None or "tensorflow" not in sys.modules:
            runtime.configure(
                cpu_memory_limit=limit_bytes * num_clones if limit_bytes else runtime.cpu_limit_bytes()
            )
        else:
            runtime.configure()
        runtime.import_tensorflow(num_clones, use_gpus=False)
    elif device.allocator is Allocator.GROWTH:
        # A GPU's first op would pin a small first region, so the one region is set as a limit instead.
        if region_bytes is not None:
            limit_bytes = min(region_bytes, limit_bytes or device.memory_bytes)
        runtime.import_tensorflow(num_clones, True, limit_bytes, Allocator.BFC)
    else:
        runtime.import_tensorflow(num_clones, True, limit_bytes, device.allocator)

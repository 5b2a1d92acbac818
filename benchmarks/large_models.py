"""The host's memory and the time that it takes to plan models that are wide, deep or sharded."""

import resource
import time

from benchmarks.common import in_new_process, mib, print_table
from memplan import runtime
from memplan.commands import analyze_model, suggest_plan, train_model
from memplan.workload import ModelRequest

_LARGE = "layers=32", "heads=32", "vocabulary=32000"


def run() -> None:
    rows = (in_new_process(_analyze, width) for width in (64, 4096))
    print_table("`analyze` for 32 layers", ["Width", "Weights", "Host MiB", "Seconds"], rows)


def run_deep() -> None:
    header = ["Layers", "Trace s", "`suggest` s", "Ratio", "Host MiB"]
    print_table("`suggest` at width 64", header, map(_depth_row, (12, 120)))


def run_sharded() -> None:
    header = [
        "Without a plan MiB",
        "Required MiB",
        "Predicted MiB",
        "Rehearsed MiB",
        "Error",
        "Predicted time",
    ]
    print_table("6.7 billion weights on eight 40 GB A100s", header, [in_new_process(_rehearse)])


def _host_mib() -> str:
    return mib(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def _analyze(width: int) -> list[str]:
    request = ModelRequest("gpt", model_args=(*_LARGE, f"width={width}"), xla=False)
    start = time.perf_counter()
    result = analyze_model(request, device="h200", use_cache=False)
    return [str(width), f"{result.trainable_parameters:,}", _host_mib(), f"{time.perf_counter() - start:.0f}"]


def _depth_row(layers: int) -> list[str]:
    request = ModelRequest("gpt", model_args=(f"layers={layers}", "width=64"), optimizer="adam")
    trace_seconds = in_new_process(_trace_seconds, request)
    seconds, host_mib = in_new_process(_suggest, request)
    return [str(layers), f"{trace_seconds:.0f}", f"{seconds:.0f}", f"{seconds / trace_seconds:.1f}", host_mib]


def _trace_seconds(request: ModelRequest) -> float:
    """Only the trace of Keras's own step, of a model that is built already."""
    runtime.start_tensorflow(1, use_gpus=False)
    import tensorflow as tf

    from memplan.sources.workloads import load_workload

    workload = load_workload(request, on_one_gpu=False)
    start = time.perf_counter()
    tf.function(workload.model.train_step).get_concrete_function(workload.batch_spec(8))
    return time.perf_counter() - start


def _suggest(request: ModelRequest) -> tuple[float, str]:
    start = time.perf_counter()
    suggest_plan(request, batch_size=8, budget="30%", use_cache=False)
    return time.perf_counter() - start, _host_mib()


def _rehearse() -> list[str]:
    sizes = *_LARGE, "width=4096", "sequence=2048"
    request = ModelRequest(
        "gpt", model_args=sizes, optimizer="adam", precision="mixed_bfloat16", shard_optimizer=True
    )
    result = train_model(request, batch_size=8, num_clones=8, device="a100-40gb", rehearse=True)
    plan, (measured, *_) = result.plans[-1], result.measurements
    sizes_bytes = [result.plans[0].predicted_peak_bytes, plan.required_bytes]
    sizes_bytes += [measured.predicted_peak_bytes, measured.measured_peak_bytes]
    return [*map(mib, sizes_bytes), f"{measured.point_error:+.2%}", f"{1 + plan.compute_overhead:.2f}x"]

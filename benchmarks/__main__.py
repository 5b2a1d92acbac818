"""Runs the named benchmarks, or all, and prints Markdown tables."""

import argparse

from benchmarks import (
    accuracy,
    clusters,
    cost_graphs,
    dry_accuracy,
    first_answer,
    floors,
    gpu_traces,
    kernels,
    large_models,
    lengths,
    model_files,
    own_process,
    precision,
    random_accuracy,
    reference_models,
    report_page,
    search_time,
    slices,
    step_time,
    transformers,
    versions,
    workers,
    xla,
    xla_accuracy,
    xla_launches,
    xla_start,
)


def run_accuracy() -> None:
    accuracy.run()
    dry_accuracy.run()


BENCHMARKS = {
    "accuracy": run_accuracy,
    "accuracy-local": accuracy.run,
    "accuracy-dry": dry_accuracy.run,
    "versions": versions.run,
    "own-process": own_process.run,
    "lengths": lengths.run,
    "random-models": random_accuracy.run,
    "precision": precision.run,
    "gpu-traces": gpu_traces.run,
    "kernels": kernels.run,
    "slices": slices.run,
    "segments": floors.run_segments,
    "tiles": floors.run_tiles,
    "step-time": step_time.run,
    "xla": xla.run,
    "xla-accuracy": xla_accuracy.run,
    "xla-launches": xla_launches.run,
    "xla-start": xla_start.run,
    "cost-graphs": cost_graphs.run,
    "large-models": large_models.run,
    "deep-models": large_models.run_deep,
    "sharding": large_models.run_sharded,
    "first-answer": first_answer.run,
    "search-time": search_time.run,
    "report-page": report_page.run,
    "clusters": clusters.run,
    "workers": workers.run,
    "model-files": model_files.run,
    "transformers": transformers.run,
    "largest-batch": reference_models.run_largest_batch,
    "full-size": reference_models.run_full_size,
    "learning": reference_models.run_learning,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
names = parser.parse_args().names
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
for name in names or [name for name in BENCHMARKS if not name.startswith("accuracy-")]:
    BENCHMARKS[name]()

"""A job that pauses in its model: `python paused_job.py COMMAND DATA OUTPUT`."""

import sys
from pathlib import Path

import jobs
from torch.nn.modules.module import register_module_forward_hook

import camotta

HOST = camotta.Host(size=32)
# The file that shows that each command has stored a part of its results.
PROGRESS_PATTERNS = {"predict": "*.png", "evaluate": "records.jsonl", "train": "checkpoint.*"}


def run_command(command, data_directory, output_directory):
    model = jobs.without_batch_statistics()
    if command == "predict":
        masks, _ = camotta.predict(
            camotta.Adapter(model, HOST), data_directory, output_directory, 0
        )
        return [path.read_bytes() for path in masks.values()]
    if command == "evaluate":
        options = {"iters": 0, "host": HOST, "metrics": "mae", "output": output_directory}
        report = camotta.evaluate(model, data_directory, "clean", **options)
        return [record.scores["mae"] for record in report.records]
    training = camotta.train(model, data_directory, output_directory, recipe=jobs.RECIPE)
    return [row["loss"] for row in training.history]


if __name__ == "__main__":
    command, data_directory, output_directory = sys.argv[1], *map(Path, sys.argv[2:])

    def pause_after_first_result(*_):
        if any(output_directory.glob(PROGRESS_PATTERNS[command])):
            print("paused", flush=True)
            sys.stdin.read()

    register_module_forward_hook(pause_after_first_result)
    run_command(command, data_directory, output_directory)

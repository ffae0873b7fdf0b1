"""What the tests run in other processes: `python jobs.py JOB DATA OUTPUT [KILL_AT]`."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import camotta
from camotta.training import loop

RECIPE = camotta.Recipe(size=32, epochs=3, batch_size=4, learning_rate=1e-2, precision="float32")


def without_batch_statistics():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.Tanh(), nn.Conv2d(8, 1, 3, 1, 1)
    return nn.Sequential(*layers).eval()


def with_dropout_and_statistics():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.2), without_batch_statistics()).eval()


def kill_at(count, owner, name):
    calls, function = itertools.count(1), getattr(owner, name)

    def counted(*args, **kwargs):
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(owner, name, counted)


def run(job, data, output):
    if job == "joint":
        model, hcl = with_dropout_and_statistics(), camotta.Config.paper()
        camotta.train(model, data, output, recipe=RECIPE, hcl=hcl)
    if job in ("everything", "folders"):
        model, host = without_batch_statistics(), camotta.Host(size=32)
        # One job with the guide shows that every process gets the same from it.
        config = camotta.Config() if job == "everything" else camotta.Config(guide=None)
        camotta.predict(camotta.Adapter(model, host, config), data, output / "masks", iters=2)
        options = {"host": host, "iters": 2, "metrics": ["s_measure"], "output": output / "scores"}
        camotta.evaluate(model, data, ["clean", "noise:2"], config=config, **options)
    if job == "everything":
        camotta.train(model, data, output / "train", recipe=RECIPE, validation=data)
        # As on several machines, where only the first has the checkpoint.
        own = output / f"resumed-{os.environ.get('RANK', 0)}"
        camotta.train(without_batch_statistics(), data, own, recipe=RECIPE)


if __name__ == "__main__":
    job, data, output, *kill = sys.argv[1:]
    if kill:
        loop._SECONDS_BETWEEN_CHECKPOINTS = 0
        target = (loop.Loop, "_step") if job == "joint" else (camotta.Adapter, "_results")
        kill_at(int(kill[0]), *target)
    run(job, data, Path(output))

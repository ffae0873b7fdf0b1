import copy

import pytest
import torch

from camotta import Host, Recipe, train

RECIPE = Recipe(size=32, epochs=1, batch_size=2, precision="float32")


def with_box(model, image, box):
    return model(image) + box.mean() / 64


@pytest.mark.parametrize("place", ["entries", "call", "host"])
def test_workers_bear_prompts_held_on_the_gpu(model, folder, place):
    def loss(device, workers):
        prompts = {"box": torch.tensor([4.0, 8, 40, 60]).to(device)}
        own, shared, fixed = (prompts if place == x else {} for x in ("entries", "call", "host"))
        entries = [(folder / f"Imgs/{i}.png", folder / f"GT/{i}.png", own) for i in range(2)]
        host = Host(forward=with_box, prompts={"box": "box"}, inputs=fixed)
        options = {"recipe": RECIPE, "host": host, "workers": workers}
        return train(copy.deepcopy(model).to(device), entries, **options, **shared).history[0][
            "loss"
        ]

    model.dropout.p = 0
    assert loss("cuda", None) == pytest.approx(loss("cpu", 0), abs=1e-3)


def test_a_run_on_the_gpu_resumes_from_its_folder(model, folder):
    box, host = (
        torch.tensor([4.0, 8, 40, 60]).to("cuda"),
        Host(forward=with_box, prompts={"box": "box"}),
    )
    first, second = (copy.deepcopy(model).to("cuda") for _ in range(2))
    for each in (first, second):
        train(each, folder, folder / "run", recipe=RECIPE, host=host, box=box)
    assert not torch.equal(first.head.weight.cpu(), model.head.weight)
    assert torch.equal(second.head.weight, first.head.weight)

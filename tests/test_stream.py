import pytest
import torch
from networks import to_input

import camotta
from camotta import Adapter, Config, Stream
from camotta.engine.trainer import Trainer
from camotta.imaging.degradations import Degradation


def test_a_few_steps_a_frame_add_up_to_a_whole_call(model, noisy):
    stream = Stream(model, steps=9)
    results = [stream.run(noisy[:1], iters=3) for _ in range(4)]
    assert [len(r.losses.get("stages", [[]])[0]) for r in results] == [9, 9, 9, 0]
    assert torch.equal(results[-1].mask, Adapter(model)(noisy[:1], iters=9))
    assert not torch.equal(results[0].mask, results[-1].mask)


def test_500_frames_of_changing_conditions_do_not_collapse(model, scenes, unguided):
    config = Config(zoom=False, flip=False)
    stream, separate = Stream(model, config=config, steps=12), Adapter(model, config=config)
    for condition in ["noise:2", "blur:2", "clean", "noise:4", "noise:2"]:
        errors = []
        for frame in range(100):
            picture, truth = (maps[frame // 25][None] for maps in scenes)
            image = to_input(Degradation(condition)(picture, seed=frame))
            result = stream.run(image, iters=2)
            assert result.status in ("adapted", "no steps")
            if frame % 5 == 0:
                errors.append(
                    [(m - truth).abs().mean() for m in (result.mask, separate(image, 12))]
                )
        carried, whole = torch.tensor(errors).mean(0)
        assert carried < whole + 0.01


def test_a_stream_survives_an_error_and_sees_new_weights(model, noisy, monkeypatch):
    stream = Stream(model, steps=4)
    stream(noisy[:1], 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_update", lambda *_: 1 / 0)
        stream(noisy[:1], 2)
    stream(noisy[:1], 2)
    model.head.bias.data += 1
    assert torch.equal(stream(noisy[:1], 4), Adapter(model)(noisy[:1], 4))


def test_a_frame_that_gives_nan_does_not_end_the_steps(model, noisy):
    def fail_if_flat(layer, args):
        return args[0] / args[0].std((2, 3), keepdim=True).round(decimals=3).sign()

    model.stages[0].register_forward_pre_hook(fail_if_flat)
    stream = camotta.Stream(model, method=camotta.methods.Tent())
    stream(noisy[:1], 1)
    with pytest.raises(camotta.HostError, match="NaN"):
        stream(torch.ones_like(noisy[:1]), 1)
    assert stream.run(noisy[:1], 1).status == "adapted"

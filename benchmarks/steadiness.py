"""The IoU between the masks of two runs whose gradients differ in the last bit, as a GPU's may.

python benchmarks/steadiness.py --model nets.py:build --size 224 --test CAMO COD10K
"""

import statistics

import torch
from samples import argument_parser, named_model, report_pairs
from torch.optim.optimizer import register_optimizer_step_pre_hook

import camotta
from camotta.evaluation import Degradation
from camotta.imaging import photos

DICE = torch.Generator().manual_seed(0)


def disturb(optimiser: torch.optim.Optimizer, *_: object) -> None:
    for parameter in (each for group in optimiser.param_groups for each in group["params"]):
        if parameter.grad is not None:
            parameter.grad *= 1 + 2**-23 * torch.randint(-1, 2, parameter.shape, generator=DICE)


def main() -> None:
    parser = argument_parser(__doc__, images=24)
    parser.add_argument("--conditions", nargs="+", default=["noise:3", "dusk:3"])
    args = parser.parse_args()
    if not (args.model and args.size):
        parser.error("--model and --size are required: the shipped SFNet takes no steps.")

    model, host = named_model(args), camotta.Host(size=args.size)
    pairs = report_pairs(args.test, args.images, args.set_aside)
    clean = torch.cat([photos.to_pixels(photos.open_photo(path), host.size) for path, _ in pairs])
    plain, disturbed = camotta.Adapter(model, host), camotta.Adapter(model, host)
    for condition in args.conditions:
        spoiled = photos.to_bytes(Degradation(condition)(clean))
        first = plain(spoiled) > 0.5
        with register_optimizer_step_pre_hook(disturb):
            second = disturbed(spoiled) > 0.5
        both, either = (each.sum((1, 2, 3)) for each in (first & second, first | second))
        ious = (both / either).nan_to_num(1).tolist()
        median = statistics.median(ious)
        print(f"{condition}, {len(ious)} photos: median {median:.3f}, worst {min(ious):.3f}")


if __name__ == "__main__":
    main()

"""Take Algorithm 1's steps on the learned refiner, which was trained jointly with their losses.

    PYTHONPATH=recipes python benchmarks/refiner_algorithm1.py refiner-work/checkpoint.pt \\
        --maps CAMO_MAPS COD10K_MAPS --test CAMO COD10K

The checkpoint holds the reconstruction head, which does not ship. Each view starts from the
trained weights. A run resumes from --output.
"""

import copy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from clean_photos import Masks, compare, scored
from PIL import Image
from refiner_training.objective import RefinerObjective, mask_tokens
from samples import argument_parser, report_pairs
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

import camotta
from camotta.refinement.network import RefinerNetwork

# The learning rate of the token stage's normalization layers, and of its other parameters.
LEARNING_RATES = {"norms, 1e-3": (1e-3, 0), "all, 1e-5": (1e-5, 1e-5), "all, 1e-3": (1e-3, 1e-3)}


def adapt_and_predict(
    trained: RefinerObjective, rates: tuple[float, float], step_count: int, *inputs: Tensor
) -> Tensor:
    """`inputs` are those of `RefinerNetwork.forward`."""
    objective, (images, levels, *other_inputs) = copy.deepcopy(trained), inputs
    stage = objective.network.token_stage
    norms = [
        p for m in stage.modules() if isinstance(m, torch.nn.LayerNorm) for p in m.parameters()
    ]
    others = [p for p in stage.parameters() if p not in set(norms)]
    groups = [{"params": norms, "lr": rates[0]}, {"params": others, "lr": rates[1]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    for _ in range(step_count):
        with torch.enable_grad():
            output = stage(mask_tokens(levels), *other_inputs)
            optimizer.zero_grad()
            sum(objective.compute_hcl_losses(images, output).values()).backward()
        optimizer.step()
    return predict(objective.network, *inputs)


predict = RefinerNetwork.forward


def main() -> None:
    parser = argument_parser(__doc__, images=16)
    parser.add_argument("training_checkpoint", type=Path)
    parser.add_argument("--maps", type=Path, nargs="+", required=True)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("refiner-algorithm1.jsonl"))
    args = parser.parse_args()

    average = AveragedModel(RefinerObjective())
    average.load_state_dict(torch.load(args.training_checkpoint, "cpu")["average"])
    saved = {path.stem: path for directory in args.maps for path in directory.iterdir()}

    def generate_masks(path: Path, image: Image.Image) -> Masks:
        yield "no steps", camotta.refine(image, saved[path.stem])
        for name, rates in LEARNING_RATES.items():
            forward = partial(adapt_and_predict, average.module.eval(), rates, args.steps)
            with patch.object(RefinerNetwork, "forward", staticmethod(forward)):
                mask = camotta.refine(image, saved[path.stem])
            yield name, mask

    torch.manual_seed(0)
    pairs = report_pairs(args.test, args.images, args.set_aside)
    compare(scored(pairs, generate_masks, args.output), "no steps")


if __name__ == "__main__":
    main()

"""The focal frequency loss (HCL Eq. 6-7) and the pixel loss (Eq. 3) from one real FFT.

The FFT is linear, so the spectrum `D` of the residual is all that either loss needs: the pixel
loss is the mean of `|D|^2` (Parseval), and the focal loss is the mean of `weight * |D|^2`. The
weight is detached, so the gradient is the inverse FFT of `weight * D`.
"""

import functools
import importlib.util
import warnings
from typing import Any, Protocol

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from camotta.losses import spectral
from camotta.losses.spectral import Weighting


class _Arithmetic(Protocol):
    """The work, as `spectral` does it in torch and `kernels` in Triton."""

    def forward(
        self, prediction: Tensor, target: Tensor, weighting: Weighting
    ) -> tuple[Tensor, Tensor]: ...
    def scale(self, planes: Tensor, factors: Tensor) -> Tensor: ...


@functools.cache
def _arithmetic_for(device: torch.device) -> _Arithmetic:
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return _checked_kernels(device)
    return spectral


def _checked_kernels(device: torch.device) -> _Arithmetic:
    """Triton compiles on first use, which can fail for want of a compiler or on an old GPU."""
    planes = torch.arange(2 * 70 * 61.0, device=device).square().sin().view(2, 70, 61)

    def outputs(arithmetic: _Arithmetic) -> tuple[Tensor, Tensor]:
        energies, inverse = arithmetic.forward(planes, planes.flip(0), Weighting(pixel=1.0))
        return energies, arithmetic.scale(inverse, 1 / energies.sqrt())

    try:
        from camotta.losses import kernels

        torch.testing.assert_close(outputs(kernels), outputs(spectral), rtol=1e-3, atol=1e-4)
    except Exception as error:
        warnings.warn(
            f"The Triton kernels failed, so the loss runs in torch: {error}", stacklevel=2
        )
        return spectral
    return kernels


class _SpectralLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor, weighting: Weighting) -> Tensor:
        ctx.arithmetic = _arithmetic_for(prediction.device)
        height, width = prediction.shape[-2:]
        # Neither FFT is scaled: that would cost a pass, and the constants fold into small tensors.
        ctx.normaliser = 1 / (height * width) ** 2
        energy, ctx.inverse = ctx.arithmetic.forward(prediction, target, weighting)
        ctx.weighting = weighting
        ctx.save_for_backward(prediction, target)
        return energy * ctx.normaliser

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        # The inverse FFT becomes the gradient in place, so a second backward pass makes it anew.
        inverse, ctx.inverse = ctx.inverse, None
        if inverse is None:
            _, inverse = ctx.arithmetic.forward(*ctx.saved_tensors, ctx.weighting)
        gradient = ctx.arithmetic.scale(inverse, upstream * (2 * ctx.normaliser))
        return gradient, -gradient if ctx.needs_input_grad[1] else None, None


def spectral_loss(prediction: Tensor, target: Tensor, weighting: Weighting) -> Tensor:
    """One float32 loss for each (H, W) plane; the result has the shape of the leading axes."""
    if prediction.shape != target.shape or prediction.ndim < 3 or not prediction.numel():
        raise ValueError(
            "prediction and target must be non-empty and share one shape (..., H, W); got "
            f"{tuple(prediction.shape)} and {tuple(target.shape)}."
        )
    if prediction.device != target.device:
        raise ValueError(
            f"prediction is on {prediction.device} and target on {target.device}; move one."
        )
    if not (prediction.is_floating_point() and target.is_floating_point()):
        raise TypeError(
            f"Expected floating-point images, got {prediction.dtype} and {target.dtype}; "
            "convert them with .float()."
        )
    with torch.autocast(prediction.device.type, enabled=False):
        losses = _SpectralLoss.apply(prediction.flatten(0, -3), target.flatten(0, -3), weighting)
    return losses.view(prediction.shape[:-2])


class FocalFrequencyLoss(nn.Module):
    """Focal frequency loss (Jiang et al., ICCV 2021), optionally with the mean squared error.

    Names and defaults are those of the `focal-frequency-loss` package. It computes in float32 at
    any image size and never waits for the GPU.

    Args:
        loss_weight: Factor on the result.
        alpha: Exponent on the spectral distance that gives a frequency its weight.
        patch_factor: Cut each side into this many tiles and transform each tile alone.
        ave_spectrum: Average the spectra over the batch first.
        log_matrix: Compress the weights with `log(1 + weight)`.
        batch_matrix: Scale the weights by their maximum over the batch, not over each plane.
        pixel_weight: Add this multiple of the mean squared error, at no extra cost.

    Example:
        >>> FocalFrequencyLoss()(torch.rand(2, 3, 45, 64), torch.rand(2, 3, 45, 64)).shape
        torch.Size([])
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        alpha: float = 1.0,
        patch_factor: int = 1,
        ave_spectrum: bool = False,
        log_matrix: bool = False,
        batch_matrix: bool = False,
        pixel_weight: float = 0.0,
    ) -> None:
        super().__init__()
        if alpha < 0 or patch_factor < 1:
            raise ValueError(
                f"alpha must be at least 0 and patch_factor at least 1; got {alpha} and "
                f"{patch_factor}."
            )
        self.loss_weight = loss_weight
        self.patch_factor = patch_factor
        self.ave_spectrum = ave_spectrum
        self.weighting = Weighting(alpha, pixel_weight, log_matrix, batch_matrix)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        losses = spectral_loss(self._tiles(pred), self._tiles(target), self.weighting)
        return self.loss_weight * losses.mean()

    def _tiles(self, images: Tensor) -> Tensor:
        n = self.patch_factor
        if images.ndim != 4 or images.shape[-2] % n or images.shape[-1] % n:
            raise ValueError(
                f"Expected (B, C, H, W) with H and W divisible by patch_factor={n}; "
                f"got {tuple(images.shape)}."
            )
        if self.ave_spectrum:
            images = images.mean(0, keepdim=True, dtype=torch.float32)
        return rearrange(images, "b c (y h) (x w) -> b c y x h w", y=n, x=n)

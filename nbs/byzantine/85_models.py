# %% [markdown]
# # Three networks, seeded {#sec-models}
#
# The experiments of Part I use three image classifiers. This appendix defines them, and first the
# tool that makes them, and everything that trains them, repeat exactly.

# %%
#| default_exp: byzantine.models
#| include: false

# %%
#| exporti: true
#| code-fold: true
#| code-summary: Imports
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fedlit.byzantine.base import require_count

# %% [markdown]
# ## Borrowing the global generators
#
# Initialisation and dropout draw from torch's global generator, and a user's `Dataset` may draw
# from numpy's or Python's. None of them takes a generator as an argument. So we seed all three for
# the length of a `with` block, and then put back the states that we found.

# %%
#| exporti: true
@contextmanager
def seeded(seed: int | None, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators inside the block, and restore them after it."""
    with ExitStack() as restore:
        if seed is not None:
            require_count("seed", seed)
            seed = int(seed) % 2**64
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if device is not None and device.type != "cpu":
                _seed_accelerator(seed, device, restore)
        yield


def _seed_accelerator(seed: int, device: torch.device, restore: ExitStack) -> None:
    backend, cudnn = getattr(torch, device.type), torch.backends.cudnn
    restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
    backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    # cuDNN otherwise picks its algorithms by timing them, and some add in a varying order.
    restore.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
    restore.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
    cudnn.deterministic, cudnn.benchmark = True, False


# %% [markdown]
# A model has state of its own to borrow. Dropout and batch normalisation behave differently in training
# and in testing, and a pass in training mode updates the *buffers*, such as running statistics.

# %%
#| exporti: true
@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch mode in the block. A model already in training keeps any layers that it has frozen."""
    before = {module: module.training for module in model.modules()}
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in before.items():
            module.training = mode


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Do without cuDNN if a recurrent layer is in testing mode, where it has no backward pass."""
    cudnn = torch.backends.cudnn
    with ExitStack() as restore:
        if any(isinstance(m, nn.RNNBase) and not m.training for m in model.modules()):
            restore.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo whatever the block does to the model's buffers, such as batch-norm statistics."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, value in saved.items():
            model.get_buffer(name).detach().copy_(value)


# %% [markdown]
# ## The networks
#
# Each network is a plain chain of layers, which lets @sec-gradients serve all the clients in one
# pass. Each takes the shape of one input and the number of classes; the defaults fit MNIST.

# %%
#| exporti: true
class Chain(nn.Module):
    """A network that applies its layers in turn."""

    def __init__(self, build: Callable[[], list[nn.Module]], seed: int | None) -> None:
        super().__init__()
        with seeded(seed):
            self.layers = nn.Sequential(*build())

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.layers(x)
        return scores


def _sizes(name: str, sizes: int | Sequence[int]) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    for size in listed:
        require_count(name, size, least=1)
    return listed


def _dense(n_inputs: int, hidden: Sequence[int], n_classes: int) -> list[nn.Module]:
    require_count("n_classes", n_classes, least=1)
    layers: list[nn.Module] = [nn.Flatten()]
    for size in hidden:
        layers += [nn.Linear(n_inputs, size), nn.ReLU()]
        n_inputs = size
    return [*layers, nn.Linear(n_inputs, n_classes)]


# %%
#| exports: true
class MLP(Chain):
    """A fully connected network with ReLU units: the poster's FC.

    Parameters
    ----------
    shape
        The shape of one input, such as (3, 32, 32), or its number of features.
    n_classes
        The number of outputs.
    hidden
        The width of each hidden layer.
    seed
        Fixes the initial parameters. None draws them from torch's global generator.
    """

    def __init__(
        self,
        shape: int | Sequence[int] = (1, 28, 28),
        n_classes: int = 10,
        *,
        hidden: int | Sequence[int] = (100,),
        seed: int | None = None,
    ) -> None:
        n_inputs = math.prod(_sizes("shape", shape))
        super().__init__(lambda: _dense(n_inputs, _sizes("hidden", hidden), n_classes), seed)


# %% [markdown]
# The two convolutional networks are made of stages: some 3 × 3 convolutions, and then a pooling
# that halves the picture. Rounding up lets any size through, even the 8 × 8 `digits`. There is no
# batch normalisation. It subtracts each batch's mean, and when a client holds a single class, that
# mean is the very thing to be learned. He initialisation [@he2015delving] keeps the signal's scale
# through the layers instead. We shrink it a little, since each pooling picks the largest of four.

# %%
#| exporti: true
def _convolutional(
    shape: Sequence[int], stages: list[list[int]], hidden: list[int], n_classes: int
) -> list[nn.Module]:
    if len(sizes := _sizes("shape", shape)) != 3:
        raise ValueError(f"shape must be (channels, height, width), not {shape}.")
    channels, height, width = sizes
    layers: list[nn.Module] = []
    for stage in stages:
        for size in stage:
            layers += [nn.Conv2d(channels, size, kernel_size=3, padding=1), nn.ReLU()]
            channels = size
        # Pooling commutes with ReLU, and going first leaves it a quarter of the work.
        layers.insert(-1, nn.MaxPool2d(2, ceil_mode=True))
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    layers += _dense(channels * height * width, hidden, n_classes)
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.85 * math.sqrt(2 / layer.weight[0].numel()))
            nn.init.zeros_(layer.bias)
    return layers


# %%
#| exports: true
class CNN(Chain):
    """Two convolutions, of 16 and 32 channels, and a hidden layer of 64 units.

    Parameters
    ----------
    shape
        One image's (channels, height, width).
    n_classes
        The number of outputs.
    seed
        Fixes the initial parameters. None draws them from torch's global generator.
    """

    def __init__(
        self, shape: Sequence[int] = (1, 28, 28), n_classes: int = 10, *, seed: int | None = None
    ) -> None:
        super().__init__(lambda: _convolutional(shape, [[16], [32]], [64], n_classes), seed)


# %% [markdown]
# VGG11 [@simonyan2015very] has eight convolutions and three dense layers. As is usual for small
# pictures, the dense layers are as wide as the last convolution.

# %%
#| exports: true
class VGG11(Chain):
    """The eleven-layer VGG network, without batch normalisation or dropout.

    Parameters
    ----------
    shape
        One image's (channels, height, width).
    n_classes
        The number of outputs.
    width
        Multiplies the width of every hidden layer; the cost falls about as its square.
    seed
        Fixes the initial parameters. None draws them from torch's global generator.
    """

    def __init__(
        self,
        shape: Sequence[int] = (1, 28, 28),
        n_classes: int = 10,
        *,
        width: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not 0 < width < math.inf:
            raise ValueError(f"width must be a positive multiplier, such as 0.125, not {width}.")
        a, b, c, d = (max(1, round(size * width)) for size in (64, 128, 256, 512))
        stages = [[a], [b], [c, c], [d, d], [d, d]]
        super().__init__(lambda: _convolutional(shape, stages, [d, d], n_classes), seed)


# %% [markdown]
# Here is the length $d$ of an update for each network and data set.

# %%
import pandas as pd

networks = {"MLP": MLP, "CNN": CNN, "VGG11, width 1/8": lambda *a: VGG11(*a, width=1 / 8)}
tasks = {"digits": ((1, 8, 8), 10), "MNIST": ((1, 28, 28), 10), "CIFAR-10": ((3, 32, 32), 10)}


def count_parameters(network, shape, n_classes):
    model = network(shape, n_classes)
    assert model(torch.zeros(2, *shape)).shape == (2, n_classes)
    return sum(parameter.numel() for parameter in model.parameters())


pd.DataFrame({
    task: {name: count_parameters(network, *sizes) for name, network in networks.items()}
    for task, sizes in tasks.items()
})

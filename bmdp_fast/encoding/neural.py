"""A network trained by InfoNCE to tell each transition's next observation from those of others.

The network is one flat array of weights, whose layout follows from the shape of an observation. So
it is stored without a pickle, and torch's global random state is never used.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.extras import require
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.threads import single_threaded, spans
from bmdp_fast.encoding.canonical import Map
from bmdp_fast.encoding.pairs import Pairs

HIDDEN, OUTPUTS, CHANNELS = 128, 32, 16  # Small enough to train on a CPU. Stored weights need them.
GRID = 2  # Convolutions halve an image until no side is longer than this.
POOLED = 32  # Up to this side they do so by pooling, which ignores shifts. Striding is cheaper.
BATCH, LEARNING_RATE, WEIGHT_DECAY = 256, 2e-3, 0.1  # Common settings of AdamW for a small network.
STEPS_PER_CHECK, MAX_CHECKS, PATIENCE = 100, 50, 6  # Training can start on a plateau.
HELD_OUT = 4096  # Transitions that decide when to stop.

Shape = tuple[int, ...]


def _image(shape: Shape) -> tuple[Shape, bool] | None:
    """Return an image's channels, height and width, and whether its channels come last."""
    if len(shape) == 2:
        return (1, *shape), False
    if len(shape) != 3:
        return None
    return ((shape[2], *shape[:2]), True) if shape[2] < shape[0] else (shape, False)


def layout(shape: Shape) -> list[Shape]:
    """Return the shapes of the weights and the biases of each layer in turn."""
    layers: list[Shape] = []
    width = math.prod(shape)
    if image := _image(shape):
        channels, *sides = image[0]
        while max(sides) > GRID:
            layers.append((CHANNELS * min(len(layers) + 1, 2), channels, 3, 3))
            channels, sides = layers[-1][0], [(side + 1) // 2 for side in sides]
        width = channels * math.prod(sides)
    widths = [width, *[HIDDEN] * (1 if layers else 2), OUTPUTS]
    layers += [(outputs, inputs) for inputs, outputs in pairwise(widths)]
    return [part for layer in layers for part in (layer, layer[:1])]


def _forward(weights: Any, shape: Shape, inputs: Floats) -> Any:
    torch, shapes = require("torch", "torch"), layout(shape)
    functional, values = torch.nn.functional, torch.tensor(inputs, device=weights.device)
    if image := _image(shape):
        sizes, last = image
        values = values.view(-1, *shape).movedim(3, 1) if last else values.view(-1, *sizes)
    parts = weights.split([math.prod(part) for part in shapes])
    for at in range(0, len(parts), 2):
        values, matrix = values.relu() if at else values, parts[at].view(shapes[at])
        if matrix.ndim == 4:
            stride = 1 if max(values.shape[2:]) <= POOLED else 2
            values = values.contiguous(memory_format=torch.channels_last)
            values = functional.conv2d(values, matrix, parts[at + 1], stride=stride, padding=1)
            values = functional.max_pool2d(values, 2 // stride, ceil_mode=True)
        else:
            values = functional.linear(values.flatten(1), matrix, parts[at + 1])
    return values


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Hold torch to one thread. It must have set up its pool first, which it does at first use."""
    require("torch", "torch").get_num_threads()
    with single_threaded():
        yield


@_on_one_thread()
def run(weights: Floats, shape: Shape, inputs: Floats, device: str) -> Floats:
    """Return the network's outputs for standardised observations."""
    on_device = require("torch", "torch").tensor(weights, device=device)
    return _forward(on_device, shape, inputs).cpu().numpy()


@_on_one_thread()
def train(
    inputs: Map, shape: Shape, pairs: Pairs, device: str, progress: bool, rng: np.random.Generator
) -> Floats:
    """Return the weights that did best on the held-out transitions.

    Each action has a linear head, which predicts the next output, the reward and the ending.
    """
    torch = require("torch", "torch")
    functional = torch.nn.functional

    def tensor(values: Any, **options: Any) -> Any:
        return torch.tensor(values, dtype=torch.float32, device=device, **options)

    parts = (
        rng.normal(0, math.sqrt(2 / math.prod(part[1:])) * (len(part) > 1), math.prod(part))
        for part in layout(shape)
    )
    weights = tensor(np.concatenate(list(parts)), requires_grad=True)
    n_groups = int(pairs.groups.max()) + 1
    heads = tensor(np.zeros((OUTPUTS + 1, n_groups, OUTPUTS + 2)), requires_grad=True)
    endings = (pairs.endings - pairs.endings.mean()) / (pairs.endings.std() or 1)
    targets = np.column_stack([pairs.rewards, endings])

    def loss(chosen: Ints) -> Any:
        batch, size = pairs.take(chosen), len(chosen)
        going = np.flatnonzero(~batch.endings)
        both = _forward(weights, shape, inputs(np.append(batch.rows, batch.rows[going] + 1)))
        both = functional.normalize(both) * math.sqrt(OUTPUTS)
        predicted = torch.tensordot(both[:size], heads[:-1], 1) + heads[-1]
        predicted = predicted[np.arange(size), batch.groups]
        scores = predicted[going, :OUTPUTS] @ both[size:].T / math.sqrt(OUTPUTS)
        contrast = -scores.log_softmax(1).diagonal().sum() / size
        return contrast + (predicted[:, OUTPUTS:] - tensor(targets[chosen])).square().mean()

    optimiser = torch.optim.AdamW([weights, heads], LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    training, held = np.flatnonzero(~pairs.held), np.flatnonzero(pairs.held)[:HELD_OUT]
    best, least, waited = weights.detach().clone(), np.inf, 0
    with progress_bar(progress, "Training", total=MAX_CHECKS * STEPS_PER_CHECK) as advance:
        for _ in range(MAX_CHECKS):
            with torch.enable_grad():
                for _ in range(STEPS_PER_CHECK):
                    optimiser.zero_grad()
                    loss(rng.choice(training, min(BATCH, len(training)), replace=False)).backward()
                    optimiser.step()
                    advance(1)
            with torch.no_grad():
                total = sum(float(loss(held[slice(*ends)])) for ends in spans(len(held), BATCH))
            waited += 1
            if total < least:
                best, least, waited = weights.detach().clone(), total, 0
            if waited == PATIENCE:
                break
    return best.cpu().numpy()

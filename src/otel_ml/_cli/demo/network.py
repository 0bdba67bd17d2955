"""A NumPy network that learns to tell three spirals apart."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.floating[Any]]
Labels = NDArray[np.int64]

_CLASSES = 3


def spirals(random: np.random.Generator, count: int) -> tuple[Matrix, Labels]:
    labels = random.integers(_CLASSES, size=count)
    radius = random.uniform(0.1, 2.0, count)
    angle = 2 * np.pi * labels / _CLASSES + 3.5 * radius + random.normal(0, 0.4, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype(np.float32), labels


class Network:
    """Two hidden layers of leaky ReLUs, trained by gradient descent with momentum."""

    def __init__(self, random: np.random.Generator, width: int) -> None:
        shapes = list(itertools.pairwise((2, width, width, _CLASSES)))
        parts = [random.normal(0, (2 / shape[0]) ** 0.5, shape) for shape in shapes]
        parts += [np.zeros(shape[1]) for shape in shapes]
        # One vector, which the layers look into, is easy to average over ranks and to save.
        self._values = np.concatenate([part.ravel() for part in parts]).astype(np.float32)
        self._velocity = np.zeros_like(self._values)
        pieces = np.split(self._values, np.cumsum([part.size for part in parts[:-1]]))
        views = [piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        self._weights, self._biases = views[: len(shapes)], views[len(shapes) :]
        self.size = len(self._values)

    def judge(self, points: Matrix, labels: Labels) -> tuple[float, float]:
        """Loss and accuracy."""
        # In pieces too small for BLAS to wake its threads, which then spin on every core.
        pieces = np.array_split(points, len(points) // 50)
        log_odds = np.concatenate([self._forward(piece)[1] for piece in pieces])
        return _loss(log_odds, labels), float((log_odds.argmax(axis=1) == labels).mean())

    def gradient(self, points: Matrix, labels: Labels) -> tuple[float, Matrix]:
        """The loss and its gradient."""
        inputs, log_odds = self._forward(points)
        error = (np.exp(log_odds) - np.eye(_CLASSES, dtype=np.float32)[labels]) / len(labels)
        by_weight: list[Matrix] = []
        by_bias: list[Matrix] = []
        for weight, layer_input in zip(self._weights[::-1], inputs[::-1], strict=True):
            by_weight.insert(0, (layer_input.T @ error).ravel())
            by_bias.insert(0, error.sum(axis=0))
            error = error @ weight.T
            error[layer_input <= 0] *= 0.1
        return _loss(log_odds, labels), np.concatenate([*by_weight, *by_bias])

    def descend(self, gradient: Matrix, lr: float) -> None:
        self._velocity[:] = 0.9 * self._velocity + gradient
        self._values -= lr * self._velocity

    def save(self, folder: Path) -> None:
        np.save(folder / "network.npy", np.stack([self._values, self._velocity]))

    def load(self, folder: Path) -> None:
        self._values[:], self._velocity[:] = np.load(folder / "network.npy")

    def _forward(self, points: Matrix) -> tuple[list[Matrix], Matrix]:
        """Each layer's input, and the log-probability of each class."""
        inputs, output = [], points
        for depth, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            inputs.append(np.maximum(output, 0.1 * output) if depth else output)
            output = inputs[-1] @ weight + bias
        output -= output.max(axis=1, keepdims=True)
        return inputs, output - np.log(np.exp(output).sum(axis=1, keepdims=True))


def _loss(log_odds: Matrix, labels: Labels) -> float:
    return float(-log_odds[np.arange(len(labels)), labels].mean())

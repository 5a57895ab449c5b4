"""Logistic regression for κ (Eq. 5)."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from hvx.ops import probabilistic_template
from hvx.paper.top_down import segmentations
from hvx.templates.examples import Example

# A segmentation is a positive example if it is in this top fraction for its crop.
_POSITIVE_FRACTION = 0.1
_RIDGE = 1e-6


def _compute_iou(masks: Tensor, truth: Tensor) -> Tensor:
    return (masks & truth).sum((-2, -1)) / (masks | truth).sum((-2, -1)).clamp(min=1)


def fit_logistic_regression(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood bias and weights, for (N, D) features and (N,) labels."""
    design = np.column_stack([np.ones(len(features)), features])

    def compute_loss(kappa: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ kappa
        value = np.mean(np.logaddexp(0, logits) - labels * logits) + _RIDGE * kappa @ kappa
        return value, design.T @ (expit(logits) - labels) / len(labels) + 2 * _RIDGE * kappa

    return minimize(compute_loss, np.zeros(design.shape[1]), jac=True, method="BFGS").x


def fit_kappa(bank: Tensor, examples: list[Example], iterations: int) -> list[float]:
    """Fit κ to predict, from their distances, the segmentations with the highest IoU."""
    features, labels = [], []
    for example in examples:
        masks, distances = segmentations(bank, example.image[None], example.box[None], iterations)
        ious = _compute_iou(masks[0] > 0.5, example.mask)
        features.append(distances[0])
        labels.append(ious >= ious.quantile(1 - _POSITIVE_FRACTION))
    kappa = fit_logistic_regression(torch.cat(features).double().numpy(), torch.cat(labels).numpy())
    return kappa.round(3).tolist()


def evaluate_kappa(
    bank: Tensor, examples: list[Example], iterations: int, kappa: list[float]
) -> float:
    """Return the mean IoU of the probabilistic template (Eq. 1) with the examples' masks."""
    ious = []
    for example in examples:
        masks, distances = segmentations(bank, example.image[None], example.box[None], iterations)
        probability = probabilistic_template(masks, distances, torch.tensor(kappa))
        ious.append(_compute_iou(probability > 0.5, example.mask))
    return float(torch.cat(ious).mean())

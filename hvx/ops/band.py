"""A sparse list of the cells near a contour, so that cost scales with the contour's length.

A cell is `CELL_SIZE` pixels square. Values are (C, N) for N cells, or (C, P, N) for their P pixels.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hvx.ops.checks import is_host_readable
from hvx.ops.filters import get_line_filter

CELL_SIZE = 4


class Band(NamedTuple):
    """A subset of the cells of a (B, h, w) grid. A cell replaces its neighbors outside the band."""

    cells: Tensor  # (N,) indices into the flattened grid
    neighbors: Tensor  # (N, 9) indices into `cells` of the 3×3 neighborhood
    dilated_neighbors: Tensor  # the same with dilation 2

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        """List the true cells of a (B, h, w) mask, or all cells if counting would synchronize."""
        flat, (height, width) = mask.flatten(), mask.shape[1:]
        if is_host_readable(mask):
            cells = flat.nonzero()[:, 0]
        else:
            cells = torch.arange(len(flat), device=flat.device)
        rows = cells // width
        padded = (rows + 4 * (rows // height) + 2) * (width + 4) + cells % width + 2
        offsets = torch.arange(-1, 2, device=flat.device)
        offsets = (offsets[:, None] * (width + 4) + offsets).flatten()
        indices = torch.arange(len(cells), device=flat.device)
        slots = indices.new_full((1, len(mask) * (height + 4) * (width + 4)), -1)
        slots = slots.index_copy(1, padded, indices.where(flat.take(cells), -1)[None])
        tables = [gather_values(slots, padded[:, None] + stride * offsets)[0] for stride in (1, 2)]
        return cls(cells, *(table.where(table >= 0, indices[:, None]) for table in tables))

    def get_pixel_indices(self, side: int, width: int) -> Tensor:
        """Return the (side², N) indices of the cells' pixels in flattened images of `width`."""
        column_count, offsets = width // side, torch.arange(side, device=self.cells.device)
        corners = (self.cells // column_count * width + self.cells % column_count) * side
        return (offsets[:, None] * width + offsets).view(-1, 1) + corners

    def upsample_cells(self, values: Tensor, side: int = CELL_SIZE) -> Tensor:
        """Upsample (C, N) values bilinearly to (C, side², N)."""
        kernel = _get_upsampling_weights(1, side, values)
        return torch.kron(kernel, kernel) @ gather_values(values, self.neighbors).mT

    def upsample_pixels(self, values: Tensor, side: int) -> Tensor:
        """Upsample (C, CELL_SIZE², N) values bilinearly to (C, side², N)."""
        kernel = _get_upsampling_weights(CELL_SIZE, side, values).view(side, 3, CELL_SIZE)
        weights = torch.einsum("yia,xjb->yxabij", kernel, kernel).reshape(side * side, -1)
        patches = gather_values(values.flatten(0, 1), self.neighbors.T)
        return weights @ patches.view(len(values), weights.shape[1], len(self.cells))

    def blur_cells(self, sums: Tensor, pass_count: int) -> Tensor:
        """Blur (C, N) values with a steeply decaying kernel, so that the nearest cells dominate."""
        total = rows = average_rows(sums.T.contiguous(), self.neighbors)
        for step in range(1, pass_count):
            rows = average_rows(rows, self.dilated_neighbors)
            total = total.add(rows, alpha=0.3**step)
        return total.T.contiguous()


def _get_upsampling_weights(old: int, new: int, like: Tensor) -> Tensor:
    """Return the (new, 3·old) weights that upsample the middle of three adjacent cells."""
    return get_line_filter(3 * old, 3 * new, 1.0, like)[new : 2 * new]


def gather_values(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[:, indices]`, with the last dimensions of `values` flattened."""
    flat = indices.flatten().expand(len(values), -1)
    return values.flatten(1).gather(1, flat).view(len(values), *indices.shape)


def average_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices].mean(1)` for (N, C) rows, without materializing `rows[indices]`."""
    return F.embedding_bag(indices, rows, mode="sum") / indices.shape[1]


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]` for (N, C) rows."""
    return rows.index_select(0, indices.flatten()).view(*indices.shape, rows.shape[1])

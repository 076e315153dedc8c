"""The sparse kernel: two products, each the gradient of the other.

`SparseMatrix.multiply` is SpMM and `SparsePattern.sample_products` is SDDMM. Neither allocates a
[num_entries, channels] tensor, and both keep parallel entries distinct.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.schema import has_numpy_view
from pyg_kgrec.errors import InputError

MAX_ENTRIES = 2**31 - 1  # Layouts use int32 indices.
NUM_SEGMENTS = 8
MIN_SEGMENTED_ENTRIES = 2**18
MIN_SEGMENTED_ROW_LENGTH = 48
MIN_SEGMENTED_IMBALANCE = 1.4

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


def cached_tensors[T](method: Callable[[Any], T]) -> cached_property[T]:
    """A `cached_property` whose value stays usable in training if `inference_mode` computed it."""

    @wraps(method)
    def compute_value(self: Any) -> T:
        with torch.inference_mode(False):
            return method(self)

    return cached_property(compute_value)


def compute_sort_order(keys: Tensor, num_keys: int) -> Tensor:
    """Return the stable ascending order of integer `keys` in [0, num_keys)."""
    shift = keys.numel().bit_length()
    if not has_numpy_view(keys) or shift + num_keys.bit_length() > 63:
        return keys.argsort(stable=True)
    # NumPy's vectorised sort of (key, position) words is several times faster than any argsort.
    words = keys.numpy().astype(np.int64) << shift
    words |= np.arange(len(words))
    words.sort()
    words &= (1 << shift) - 1
    return torch.from_numpy(words)


def compute_pointer(rows: Tensor, num_rows: int) -> Tensor:
    """Return the [num_rows + 1] CSR pointer of entries with these row indices."""
    return F.pad(torch.bincount(rows, minlength=num_rows).cumsum(0), (1, 0))


def select_csr_rows(pointer: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the CSR pointer of the selected `rows`, and the positions of their entries."""
    start = pointer[rows].long()
    length = pointer[rows + 1] - start
    selected_pointer = F.pad(length.cumsum(0), (1, 0))
    entries = (start - selected_pointer[:-1]).repeat_interleave(length)
    return selected_pointer, entries.add_(torch.arange(entries.numel(), device=entries.device))


def sum_rows(pointer: Tensor, index: Tensor, values: Tensor | None, x: Tensor) -> Tensor:
    """Return `A @ x` for the CSR matrix `A = (pointer, index, values)`. `None` means ones."""
    return F.embedding_bag(
        index, x, pointer, mode="sum", per_sample_weights=values, include_last_offset=True
    )


@dataclass(frozen=True)
class CsrLayout:
    """Entries sorted by row. `order` holds the original position of each."""

    pointer: Tensor
    index: Tensor
    order: Tensor
    shape: tuple[int, int]

    @classmethod
    def from_entries(cls, row: Tensor, column: Tensor, shape: tuple[int, int]) -> "CsrLayout":
        order = compute_sort_order(row, shape[0]).int()
        pointer = compute_pointer(row, shape[0]).int()
        return cls(pointer, column.int().index_select(0, order), order, shape)

    @property
    def _fits_csr_tensor(self) -> bool:
        # Parallel entries can outnumber the cells of a tiny matrix, which torch rejects.
        return 0 < self.index.numel() <= self.shape[0] * self.shape[1]

    def _create_csr_tensor(self, values: Tensor) -> Tensor:
        return torch.sparse_csr_tensor(
            self.pointer, self.index, values, self.shape, check_invariants=False
        )

    def multiply(self, values: Tensor, x: Tensor) -> Tensor:
        x, values = x.detach().contiguous(), values.detach()
        if x.is_cuda and self._fits_csr_tensor:
            out = x.new_zeros(self.shape[0], x.size(1))
            return torch.addmm(out, self._create_csr_tensor(values), x, beta=0, out=out)
        if not x.is_cpu or not self._segments:
            return sum_rows(self.pointer, self.index, values, x)
        return torch.cat(
            [
                sum_rows(pointer, self.index[part], values[part], x)
                for pointer, part in self._segments
            ]
        )

    @cached_property
    def _segments(self) -> list[tuple[Tensor, slice]]:
        """Row ranges with equal entry counts, as (pointer, entries), where they are faster.

        `embedding_bag` gives each thread equally many rows, however long they are.
        """
        num_entries, num_rows = self.index.numel(), self.shape[0]
        if num_entries < max(MIN_SEGMENTED_ENTRIES, MIN_SEGMENTED_ROW_LENGTH * num_rows):
            return []
        thread_bounds = np.linspace(0, num_rows, torch.get_num_threads() + 1, dtype=int).tolist()
        thread_entries = np.diff(self.pointer[thread_bounds].tolist())
        if thread_entries.max() < MIN_SEGMENTED_IMBALANCE * thread_entries.mean():
            return []
        quantiles = [num_entries * index // NUM_SEGMENTS for index in range(1, NUM_SEGMENTS)]
        bounds = sorted(
            {0, *torch.searchsorted(self.pointer, torch.tensor(quantiles)).tolist(), num_rows}
        )
        pointers = (self.pointer[start : stop + 1] for start, stop in itertools.pairwise(bounds))
        return [(p - p[0], slice(int(p[0]), int(p[-1]))) for p in pointers]

    def sample_products(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = left.detach().contiguous(), right.detach().contiguous()
        if not self._fits_csr_tensor:
            row = torch.repeat_interleave(self.pointer.diff(), output_size=self.index.numel())
            return (left @ right.t())[row, self.index] if row.numel() else left.new_zeros(0)
        pattern = self._create_csr_tensor(left.new_zeros(self.index.numel()))
        return torch.sparse.sampled_addmm(pattern, left, right.t(), beta=0).values()


class SparsePattern:
    """The positions of a sparse matrix's entries. Sorted layouts are built on first use."""

    def __init__(self, row: Tensor, column: Tensor, shape: tuple[int, int]) -> None:
        if max(row.numel(), *shape) > MAX_ENTRIES:
            raise InputError(
                f"A graph is limited to {MAX_ENTRIES:,} edges and nodes, got {row.numel():,} edges "
                f"and shape {shape}."
            )
        self.row, self.column, self.shape = row, column, shape

    @cached_tensors
    def _row_layout(self) -> CsrLayout:
        return CsrLayout.from_entries(self.row, self.column, self.shape)

    @cached_tensors
    def _column_layout(self) -> CsrLayout:
        return CsrLayout.from_entries(self.column, self.row, self.shape[::-1])

    def get_layout(self, transpose: bool = False) -> CsrLayout:
        return self._column_layout if transpose else self._row_layout

    def sample_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `<left[row], right[column]>` for every entry, with gradients for both."""
        dtype = _get_compute_dtype(left, right)
        products = _SampleProducts.apply(left.to(dtype), right.to(dtype), self, False)
        return products.to(torch.promote_types(left.dtype, right.dtype))


class SparseMatrix:
    """A pattern with one value per entry. Reuse an instance to sort its values only once."""

    def __init__(self, pattern: SparsePattern, values: Tensor) -> None:
        self.pattern, self.values = pattern, values

    @cached_tensors
    def _row_values(self) -> Tensor:
        return self.values.detach().index_select(0, self.pattern.get_layout(False).order)

    @cached_tensors
    def _column_values(self) -> Tensor:
        return self.values.detach().index_select(0, self.pattern.get_layout(True).order)

    def get_sorted_values(self, transpose: bool) -> Tensor:
        return self._column_values if transpose else self._row_values

    def multiply(self, x: Tensor, transpose: bool = False) -> Tensor:
        """Return `A @ x` or `A.T @ x` in the dtype of `x`, with gradients for `x` and `values`."""
        dtype = _get_compute_dtype(x)
        return _Multiply.apply(self.values, x.to(dtype), self, transpose).to(x.dtype)

    __matmul__ = multiply


def _get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """Half-precision inputs accumulate in float32."""
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, x: Tensor, matrix: SparseMatrix, transpose: bool) -> Tensor:
        sorted_values = matrix.get_sorted_values(transpose).to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return matrix.pattern.get_layout(transpose).multiply(sorted_values, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, x, ctx.matrix, ctx.transpose = inputs
        ctx.save_for_backward(x if values.requires_grad else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values_grad = x_grad = None
        if ctx.needs_input_grad[0]:
            (x,) = ctx.saved_tensors
            left, right = (x, grad) if ctx.transpose else (grad, x)
            values_grad = _SampleProducts.apply(left, right, ctx.matrix.pattern, ctx.transpose)
        if ctx.needs_input_grad[1]:
            x_grad = ctx.matrix.multiply(grad, not ctx.transpose)
        return values_grad, x_grad, None, None


class _SampleProducts(torch.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor, pattern: SparsePattern, transpose: bool) -> Tensor:
        layout = pattern.get_layout(transpose)
        with torch.autocast(left.device.type, enabled=False):
            products = layout.sample_products(*((right, left) if transpose else (left, right)))
        return torch.zeros_like(products).index_add_(0, layout.order, products)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        left, right, ctx.pattern, _ = inputs
        ctx.save_for_backward(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        matrix = SparseMatrix(ctx.pattern, grad)
        left_grad = matrix.multiply(right) if ctx.needs_input_grad[0] else None
        right_grad = matrix.multiply(left, transpose=True) if ctx.needs_input_grad[1] else None
        return left_grad, right_grad, None, None

"""Krylov solvers for ridge regression, in torch.

Each solves for all target columns and all penalties at once. A NaN target excludes its row from
that column's fit, so findings, unknown labels and inner folds share every matrix product. No
library shares that work.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xrayfuse.heads.matrix import split_rows
from xrayfuse.runtime.modules import CHUNK_ROWS

# The residual's norm, relative to that of the targets. Held-out scores only tune and calibrate.
FIT_TOLERANCE, VALIDATION_TOLERANCE = 1e-4, 0.02
MIN_AVERAGING_ROWS = 1000
MAX_DUAL_ITERATIONS, MAX_PRIMAL_ITERATIONS = 500, 40
CHECK_INTERVAL = 4  # Each convergence check waits for the device.
PRECONDITIONER_RANK, PRECONDITIONER_ROWS = 512, 8192
MAX_DOT_PRODUCT_COLUMNS = 4  # Up to this many, MKL is faster with the transposed matrix.
MIN_DIVISOR = 1e-30


def get_validation_tolerance(row_count: int) -> float:
    """The solver's errors average out over many held-out rows. Few rows cost little anyway."""
    return VALIDATION_TOLERANCE if row_count >= MIN_AVERAGING_ROWS else FIT_TOLERANCE


def solve_dual(
    kernel: Tensor, targets: Tensor, penalties: Sequence[float], tolerance: float
) -> Tensor:
    """Solve `(kernel + penalty * I) @ weights = targets`, for `targets` of shape (N, K).

    One Lanczos recurrence for each column serves all P penalties, since a shift of the diagonal
    does not change the Krylov subspace. Return weights of shape (P, N, K).
    """
    is_known, vector = (
        (~targets.isnan()).T.float().contiguous(),
        targets.nan_to_num().T.contiguous(),
    )
    shifts = kernel.new_tensor(penalties)[:, None, None]
    norms = vector.norm(dim=1, keepdim=True)
    vector, previous_vector = vector / norms.clamp(min=MIN_DIVISOR), torch.zeros_like(vector)
    weights, direction = kernel.new_zeros((2, len(penalties), *vector.shape))
    residuals, off_diagonal, pivots = norms, torch.zeros_like(norms), shifts
    if len(vector) <= MAX_DOT_PRODUCT_COLUMNS:
        kernel = kernel.T  # It is symmetric.
    for iteration in range(1, MAX_DUAL_ITERATIONS + 1):
        product = (vector @ kernel).mul_(is_known).addcmul_(off_diagonal, previous_vector, value=-1)
        diagonal = (product * vector).sum(dim=1, keepdim=True)
        product.addcmul_(diagonal, vector, value=-1)
        # Extend the LDL factorisation of each shifted tridiagonal matrix by one row.
        multipliers = off_diagonal / pivots
        pivots = torch.maximum(diagonal + shifts - multipliers * off_diagonal, shifts)
        torch.addcmul(vector, multipliers, direction, value=-1, out=direction)
        weights.addcmul_(residuals / pivots, direction)
        off_diagonal = product.norm(dim=1, keepdim=True)
        previous_vector, vector = vector, product / off_diagonal.clamp(min=MIN_DIVISOR)
        residuals = -residuals * off_diagonal / pivots
        residuals *= residuals.abs() > tolerance * norms
        if iteration % CHECK_INTERVAL == 0 and not residuals.any():
            break
    return weights.mT


def solve_primal(
    X: Tensor, targets: Tensor, penalties: Sequence[float], tolerance: float, bias_variance: float
) -> tuple[Tensor, Tensor]:
    """Return weights (P, D, K) and biases (P, 1, K), by preconditioned conjugate gradients.

    Each iteration reads `X` once, in chunks that it copies to the device of `targets`. The time
    is linear in the row count, and `X` may be memory-mapped.

    Args:
        bias_variance: The penalty of the bias is that of a weight, divided by this.
    """
    chunks, constant = split_rows(X, CHUNK_ROWS), bias_variance**0.5
    target_chunks = targets.split(len(chunks[0]))
    shifts = targets.new_tensor(penalties).repeat_interleave(targets.shape[1])[:, None]

    def sum_gradients(compute_errors: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Each row has D weights, and last that of a constant feature."""
        gradients = shifts.new_zeros(len(shifts), X.shape[1] + 1)
        for chunk, chunk_targets in zip(chunks, target_chunks, strict=True):
            chunk, repeated = chunk.to(targets.device), chunk_targets.T.repeat(len(penalties), 1)
            errors = compute_errors(chunk, repeated).masked_fill(repeated.isnan(), 0)
            gradients[:, :-1].addmm_(errors, chunk)
            gradients[:, -1] += constant * errors.sum(dim=1)
        return gradients

    def multiply_by_hessian(vectors: Tensor) -> Tensor:
        weights, biases = vectors[:, :-1], constant * vectors[:, -1:]
        return shifts * vectors + sum_gradients(lambda chunk, _: biases.addmm(weights, chunk.T))

    axes, variances = _estimate_principal_axes(X, targets.device)
    row_counts = (~targets.isnan()).sum(dim=0).repeat(len(penalties))[:, None]
    # The directions that `axes` do not span are taken to have the variance of the last axis.
    # The lower bound keeps the preconditioner positive definite in float32.
    variances = torch.cat([variances, variances.new_tensor([bias_variance])])
    variances = variances.clamp(min=1e-5 * bias_variance)
    curvatures = row_counts * variances + shifts
    gains, axes = curvatures[:, :1] / curvatures - 1, torch.block_diag(axes, axes.new_ones(1, 1))
    solution = _solve_conjugate_gradients(
        multiply_by_hessian,
        lambda vectors: vectors.addmm(vectors @ axes.T * gains, axes),
        sum_gradients(lambda _, chunk_targets: chunk_targets),
        tolerance,
    )
    solution = solution.unflatten(0, (len(penalties), -1)).mT
    return solution[:, :-1], constant * solution[:, -1:]


def _solve_conjugate_gradients(
    multiply: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    residuals: Tensor,
    tolerance: float,
) -> Tensor:
    """Solve one linear system for each row of `residuals`, which is overwritten."""
    solution, direction = torch.zeros_like(residuals), precondition(residuals)
    errors = (residuals * direction).sum(dim=1, keepdim=True)
    max_errors = tolerance**2 * errors
    for _ in range(MAX_PRIMAL_ITERATIONS):
        if not (is_active := errors > max_errors).any():
            break
        product = multiply(direction)
        steps = torch.where(is_active, errors / (direction * product).sum(dim=1, keepdim=True), 0)
        solution += steps * direction
        residuals -= steps * product
        preconditioned, previous_errors = precondition(residuals), errors
        errors = (residuals * preconditioned).sum(dim=1, keepdim=True)
        direction = preconditioned + torch.where(is_active, errors / previous_errors, 0) * direction
    return solution


def _estimate_principal_axes(X: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the leading axes of a sample as orthonormal rows, and their ascending mean squares."""
    sample = X[:: -(len(X) // -PRECONDITIONER_ROWS)]
    chunks = split_rows(sample, CHUNK_ROWS)
    generator = torch.Generator().manual_seed(0)
    shape = min(PRECONDITIONER_RANK, *X.shape), X.shape[1]
    probes = torch.randn(shape, generator=generator).to(device)
    sketch = torch.zeros_like(probes)
    for chunk in chunks:
        chunk = chunk.to(device)
        sketch.addmm_(probes @ chunk.T, chunk)
    basis = torch.linalg.qr(sketch.T).Q
    projected = torch.cat([chunk.to(device) @ basis for chunk in chunks]).double()
    variances, rotation = torch.linalg.eigh(projected.T @ projected / len(sample))
    return (basis @ rotation.float()).T, variances.float()

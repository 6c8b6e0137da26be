"""Roots and inverses of symmetric matrices, in stacks whose first axis is of groups."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from mmd_scale.arrays import TINY_ROOT, diagonal, nan_to_num, outer, times_vector
from mmd_scale.types import Array

# A triangle is inverted by halves if each has this many columns. With fewer, the further calls cost
# more than the arithmetic that they spare.
_LEAST_HALF = 32
_ROUNDING = 1e-14  # how far rounding may move an eigenvalue of a correlation matrix
_CLEAR = 1e-9  # an eigenvalue of a correlation matrix that is far over any rounding
_LEAST_SEARCHED = 200  # columns, under which finding blocks takes about as long as an inverse


def whitening(matrices: Array) -> Array:
    """Return some W with W M W' = I, for matrices M that are positive definite but for rounding.

    Each coordinate is first divided by the root of its diagonal entry, or by 1 if that is about 0.
    """
    sizes, correlations = _correlations(matrices)
    return _unit_whitening(correlations) / sizes[..., None, :]


def _unit_whitening(matrices: Array) -> Array:
    """Return the ``whitening`` of matrices whose entries were rounded at a size of about 1."""
    try:
        root = np.linalg.cholesky(matrices + _ROUNDING * np.eye(matrices.shape[-1]))
    except np.linalg.LinAlgError:  # an eigenvalue is negative, and only the slower way can raise it
        return _unit_principal_whitening(matrices)
    return _inverse_of_lower(root)


def _inverse_of_lower(triangles: Array) -> Array:
    """Return the inverses of lower triangular matrices, by halves where that spares work."""
    half = triangles.shape[-1] // 2
    if half < _LEAST_HALF:
        return np.linalg.inv(triangles)
    upper, lower = slice(half), slice(half, None)
    inverses = np.zeros(triangles.shape)
    first = inverses[..., upper, upper] = _inverse_of_lower(triangles[..., upper, upper])
    second = inverses[..., lower, lower] = _inverse_of_lower(triangles[..., lower, lower])
    inverses[..., lower, upper] = -second @ triangles[..., lower, upper] @ first
    return inverses


def clearly_positive(matrices: Array) -> bool:
    """Return whether all the symmetric matrices are positive definite, by far more than rounding.

    The test takes a tenth of the time of finding their eigenvalues.
    """
    _, correlations = _correlations(matrices)
    try:
        np.linalg.cholesky(correlations - _CLEAR * np.eye(matrices.shape[-1]))
    except np.linalg.LinAlgError:
        return False
    return True


def plain_inverse(matrices: Array) -> Array:
    """Return the inverses of square matrices, whose coordinates may have very different units."""
    sizes = _sizes(matrices)
    units = outer(sizes, sizes)
    return np.linalg.inv(matrices / units) / units


def principal_whitening(matrices: Array) -> Array:
    """Return the ``whitening`` whose rows are the principal axes of the correlations."""
    sizes, correlations = _correlations(matrices)
    return _unit_principal_whitening(correlations) / sizes[..., None, :]


def _unit_principal_whitening(matrices: Array) -> Array:
    values, axes = np.linalg.eigh(matrices)
    return (axes / np.sqrt(np.maximum(values, _ROUNDING))[..., None, :]).mT


def principal_root(matrices: Array) -> Array:
    """Return the R with R R' = M whose columns are the principal axes of M's correlations.

    A coordinate without variance keeps a row of zeros.
    """
    sizes, correlations = _correlations(matrices)
    values, axes = np.linalg.eigh(correlations)
    sizes = np.where(diagonal(correlations) > 0, sizes, 0.0)
    return sizes[..., None] * axes * np.sqrt(np.maximum(values, _ROUNDING))[..., None, :]


def _correlations(matrices: Array) -> tuple[Array, Array]:
    """Return some matrices' ``_sizes``, and the matrices in those units."""
    sizes = _sizes(matrices)
    return sizes, nan_to_num(matrices / outer(sizes, sizes))


def _sizes(matrices: Array) -> Array:
    """Return the roots of some matrices' diagonals, with 1 for any whose square would underflow."""
    sizes = np.sqrt(np.abs(diagonal(matrices)))
    return np.where(sizes > TINY_ROOT, sizes, 1.0)


def inverse_of_positive(matrices: Array) -> Array:
    """Return the inverses of such matrices as ``whitening`` takes.

    Columns that belong to different levels of a factor share no row, so their information is 0.
    A large matrix is therefore inverted by blocks, at a cost that follows its number of entries.
    """
    size = matrices.shape[-1]
    if size >= _LEAST_SEARCHED and matrices.size == size**2:
        return _inverse_by_blocks(matrices.reshape(size, size)).reshape(matrices.shape)
    return _dense_inverse(matrices)


def _dense_inverse(matrices: Array) -> Array:
    white = whitening(matrices)
    return white.mT @ white


def _inverse_by_blocks(matrix: Array) -> Array:
    """Return the inverse of one matrix, through the Schur complement of its border.

    The border's columns meet most others. Without them, the matrix falls into separate blocks.
    """
    meets = matrix != 0
    in_the_border = 2 * meets.sum(axis=0) > len(matrix)
    if 2 * in_the_border.sum() > len(matrix):
        return _dense_inverse(matrix)
    sizes = _sizes(matrix)
    border = np.flatnonzero(in_the_border)
    coupling = nan_to_num(matrix[:, border])
    blocks = [
        (columns, _dense_inverse(matrix[columns[:, :, None], columns[:, None]]))
        for columns in _separate_blocks(meets, np.flatnonzero(~in_the_border))
    ]
    # How each column moves with the border's, when every block follows them.
    following = np.zeros(coupling.shape)
    following[border] = np.eye(len(border))
    for columns, inverses in blocks:
        following[columns] = -inverses @ coupling[columns]
    # Rounding is relative to the border's own size, which the complement may be far under.
    complement = following.T @ coupling / outer(sizes[border], sizes[border])
    root = following / sizes[border] @ _unit_whitening(complement).T
    inverse = root @ root.T
    for columns, inverses in blocks:
        inverse[columns[:, :, None], columns[:, None]] += inverses
    return inverse


def _separate_blocks(meets: Array, columns: Array) -> Iterator[Array]:
    """Yield the sets of some columns that meet no other set, as (sets, size) for each size.

    ``meets`` is true for each pair of columns whose entry is not 0.
    """
    from scipy.sparse.csgraph import connected_components

    pairs = np.divmod(np.flatnonzero(meets[columns][:, columns]), len(columns))
    graph = sparse.coo_array((np.ones(len(pairs[0])), pairs), (len(columns), len(columns)))
    _, labels = connected_components(graph, directed=False)
    by_block = np.argsort(labels, kind="stable")
    block_sizes = np.bincount(labels)[labels[by_block]]
    for size in np.unique(block_sizes):
        yield columns[by_block[block_sizes == size]].reshape(-1, size)


def inverse_blocks(blocks: Array) -> Array:
    """Return the inverse of each square block.

    The diagonal is raised a little, so that a block stays invertible where one huge count swamps
    the rest.
    """
    size = blocks.shape[-1]
    if size == 1:
        return 1 / blocks
    return np.linalg.inv(blocks * (1 + 1e-14 * np.eye(size)))


def sandwiched(outside: Array, inside: Array) -> Array:
    """Return A M A', where A is ``outside`` and the symmetric M is ``inside``, from M's roots.

    The plain product squares A's condition, and so rounds away the well-determined directions of
    parameters that trade against each other.
    """
    inside = nan_to_num(inside)
    sizes = np.sqrt(np.abs(diagonal(inside)))
    sizes = np.where(sizes > 1e-10 * sizes.max(axis=-1, keepdims=True), sizes, 1.0)
    outside, inside = outside * sizes[..., None, :], inside / outer(sizes, sizes)
    if clearly_positive(inside):
        root = outside @ np.linalg.cholesky(inside)
        return root @ root.mT
    values, axes = np.linalg.eigh(inside)
    root = outside @ axes
    return (root * values[..., None, :]) @ root.mT


def chi_squared(vectors: Array, covariances: Array) -> Array:
    """Return each vector's squared Mahalanobis length under its covariance, as in a Wald test."""
    return np.vecdot(vectors, times_vector(inverse_of_positive(covariances), vectors))

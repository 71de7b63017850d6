"""The host half of csrc/sm90/shifting.cuh."""

from dist_gemm.jit.arguments import Pointer, Struct, TensorMap
from dist_gemm.matrices import Matrix, ceil_div
from dist_gemm.tiles import TILE_K, Tiling

_CLASSES, _SECTOR = 8, 16  # elements


def source_params(tiling: Tiling, weights: Matrix, activations: Struct) -> Struct:
    (batches, n, k), (_, pitch, step) = weights.shape, weights.strides
    assert batches == step == 1 and weights.dtype.itemsize == 2 and n >= _CLASSES
    box = TILE_K + _SECTOR, tiling.config.tile_m // _CLASSES, 1

    def class_map(first_row: int) -> TensorMap:
        lead = first_row * pitch % _SECTOR
        extents = lead + k, ceil_div(n - first_row, _CLASSES), 1
        stride, offset = 2 * _CLASSES * pitch, 2 * (first_row * pitch - lead)
        return TensorMap(
            Pointer("b"), weights.dtype, extents, (stride, stride), box, offset, swizzled=False
        )

    return {
        "m": [class_map(first_row) for first_row in range(_CLASSES)],
        "n": activations,
        "eviction": tiling.evictions[0],
        "second_lead": pitch % _SECTOR,
    }

"""The product of a matrix with a thin matrix. BLAS would first pack the matrix, which takes longer than the product."""

from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from collinea.core.arrays import Float32Array, FloatArray
from collinea.core.compiled import inline_helper

_DOUBLES_PER_REGISTER, _REGISTERS_PER_ROW = (8, 2) if get_host_cpu_features().get("avx512f") else (4, 3)
"""Doubles in a vector register, and the registers that hold one row of the product. More would not fit."""
THIN_MATRIX_WIDTH = _DOUBLES_PER_REGISTER * _REGISTERS_PER_ROW
"""The column count of the thin matrix and of the product. It is twice this in single precision."""
_TILE_ROWS = 4
"""The rows of the product that are accumulated in registers at once."""


def _build_tile_product_intrinsic(_context: Any, total: Any, matrix: Any, thin: Any, first_row: Any) -> Any:
    """Generate code that adds `_TILE_ROWS` rows of `matrix @ thin`, from `first_row` on, to `total`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args[:3], values)
        ]
        element_type, index_type = signature.args[0].dtype, values[3].type
        vector_type = ir.VectorType(
            context.get_value_type(element_type), _DOUBLES_PER_REGISTER * 64 // element_type.bitwidth
        )

        def get_element_pointer(array_index: int, row: Any, column: Any) -> Any:
            return cgutils.get_item_pointer(
                context, builder, signature.args[array_index], arrays[array_index], [row, column]
            )

        def get_vector_pointers(array_index: int, row: Any) -> list[Any]:
            start = builder.bitcast(get_element_pointer(array_index, row, index_type(0)), vector_type.as_pointer())
            return [builder.gep(start, [index_type(k)]) for k in range(_REGISTERS_PER_ROW)]

        height, depth = cgutils.unpack_tuple(builder, arrays[1].shape)
        # Rows past the end repeat the tile's first row, and so store the same values.
        rows = [builder.add(values[3], index_type(i)) for i in range(_TILE_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, height), row, rows[0]) for row in rows]
        sums = [
            [
                cgutils.alloca_once_value(builder, builder.load(pointer, align=4))
                for pointer in get_vector_pointers(0, i)
            ]
            for i in rows
        ]
        with cgutils.for_range(builder, depth) as loop:
            thin_row = [builder.load(pointer, align=4) for pointer in get_vector_pointers(2, loop.index)]
            broadcast_mask = ir.VectorType(ir.IntType(32), vector_type.count)(None)
            for row, row_sums in zip(rows, sums):
                factor = builder.insert_element(
                    vector_type(None), builder.load(get_element_pointer(1, row, loop.index)), index_type(0)
                )
                factor = builder.shuffle_vector(factor, factor, broadcast_mask)
                for thin_vector, accumulator in zip(thin_row, row_sums):
                    term = builder.fmul(factor, thin_vector, flags=["contract"])
                    builder.store(builder.fadd(builder.load(accumulator), term, flags=["contract"]), accumulator)
        for row, row_sums in zip(rows, sums):
            for accumulator, pointer in zip(row_sums, get_vector_pointers(0, row)):
                builder.store(builder.load(accumulator), pointer, align=4)

    return types.void(total, matrix, thin, types.intp), generate_code


_add_tile_product: Any = intrinsic(_build_tile_product_intrinsic)


@inline_helper
def add_thin_product[Array: (FloatArray, Float32Array)](total: Array, matrix: Array, thin: Array) -> None:
    """Compute `total += matrix @ thin`.

    Each row of `total` and of `thin` is `THIN_MATRIX_WIDTH` contiguous float64 values, or twice as many float32.
    """
    for first_row in range(0, len(matrix), _TILE_ROWS):
        _add_tile_product(total, matrix, thin, first_row)

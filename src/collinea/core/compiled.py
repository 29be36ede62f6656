"""numba decorators, LLVM intrinsics, and BLAS and LAPACK bindings for compiled kernels.

Kernels allocate nothing: callers pass the workspace. That lets them compile without reference counting, which would
otherwise cost more than the arithmetic on ten columns.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, event
from numba.extending import get_cython_function_address, intrinsic

from collinea.core.kernel_cache import KernelCache

_uncached_kernels: list[Callable[..., Any]] = []


def _make_jit_decorator[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function lazily with the numba `options`, and caches it on disk."""
    options |= {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

    def compile_lazily(function: Function) -> Function:
        compiled = njit(**options)(function)
        try:
            compiled._cache = KernelCache(function)
        except OSError, RuntimeError:  # the sources are not readable, or no cache directory is writable
            _uncached_kernels.append(function)
        return cast(Function, compiled)

    return compile_lazily


kernel = _make_jit_decorator(fastmath={"reassoc", "contract"})
strict_kernel = _make_jit_decorator(fastmath=False)
"""For arithmetic that must not be reassociated: differences from an origin, and double-double sums."""
inline_helper = _make_jit_decorator(fastmath={"reassoc", "contract"}, forceinline=True, no_cpython_wrapper=True)
strict_inline_helper = _make_jit_decorator(fastmath=False, forceinline=True, no_cpython_wrapper=True)
"""The two inline decorators are for functions that only kernels call."""
noninline_helper = _make_jit_decorator(fastmath={"reassoc", "contract"}, no_cpython_wrapper=True)
"""For a helper that does much work per call. Inlining would gain nothing, and double its caller's compile time."""


def can_cache_kernels() -> bool:
    """Return whether every kernel imported so far has a writable cache directory."""
    return not _uncached_kernels


def register_first_compilation_callback(callback: Callable[[], None]) -> None:
    """Call `callback` once, when the first kernel that is not in the disk cache starts to compile."""
    pending_callbacks = [callback]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _event: Any) -> None:
            while pending_callbacks:
                pending_callbacks.pop()()

        def on_end(self, _event: Any) -> None:
            pass

    event.register("numba:compile", Listener())


def _build_address_intrinsic(_context: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once_value(builder, arguments[0])
        return builder.bitcast(slot, context.get_value_type(types.voidptr))

    return types.voidptr(value), generate_code


def _build_fma_intrinsic(_context: Any, a: Any, b: Any, c: Any) -> Any:
    return types.float64(a, b, c), lambda _context, builder, _signature, values: builder.fma(*values)


def _build_power_of_two_intrinsic(_context: Any, exponent: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        int_type = context.get_value_type(types.int64)
        biased = builder.add(builder.sext(values[0], int_type), int_type(1023))
        return builder.bitcast(builder.shl(biased, int_type(52)), context.get_value_type(types.float64))

    return types.float64(types.int32), generate_code


def _build_prefetch_intrinsic(_context: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array_struct = context.make_array(signature.args[0])(context, builder, values[0])
        address = cgutils.get_item_pointer(context, builder, signature.args[0], array_struct, [values[1]])
        address = builder.bitcast(address, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch_flags = map(cgutils.int32_t, (0, 3, 1))
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"),
            [address, *prefetch_flags],
        )

    return types.void(array, types.intp), generate_code


def _build_vector_width_intrinsic(_context: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        # llvmlite's `add` accepts only attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate_code


def _bind_fortran_routine(library: str, name: str, argument_count: int) -> Any:
    # Bound by symbol, not by address, so that kernels which call it can be cached.
    binding.add_symbol(f"collinea_{name}", get_cython_function_address(f"scipy.linalg.cython_{library}", name))
    return types.ExternalFunction(f"collinea_{name}", types.void(*[types.voidptr] * argument_count))


as_int: Callable[[int], int] = np.int64  # type: ignore[assignment]
"""Initialises a counter. With an integer literal, every function that receives it would be compiled twice."""
pass_by_reference: Any = intrinsic(_build_address_intrinsic)
fused_multiply_add: Any = intrinsic(_build_fma_intrinsic)
compute_power_of_two: Any = intrinsic(_build_power_of_two_intrinsic)
"""Takes a 32-bit exponent within ±1022. Unlike a call to the C library, it lets a loop be vectorised."""
prefetch_element: Any = intrinsic(_build_prefetch_intrinsic)
"""Prefetches an element of a vector into the CPU cache."""
use_widest_vectors: Any = intrinsic(_build_vector_width_intrinsic)
"""Lets the calling kernel use AVX-512, which LLVM otherwise avoids. This speeds up long arithmetic loops."""
ssyrk = _bind_fortran_routine("blas", "ssyrk", 10)
dsyrk = _bind_fortran_routine("blas", "dsyrk", 10)
dpotrf = _bind_fortran_routine("lapack", "dpotrf", 5)

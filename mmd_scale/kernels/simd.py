"""Eight-lane float64 vectors for numba, and the one place that sets JIT options.

The loops are written in explicit vectors because numba does not vectorise ``exp``, and
because full ``fastmath`` would undo the rounding trick in ``split_exp2``. LLVM lowers a vector to
whatever the CPU has: one AVX-512 register, two of AVX2, or four of SSE2 or NEON.
"""

from __future__ import annotations

import contextlib
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from mmd_scale.kernels.notice import CompileNotice

event.register("numba:compile", CompileNotice())

LANES = 8  # the float64 values in one AVX-512 register

# The minimax polynomial for 2**f on [-1/2, 1/2]. Its relative error is under 2e-14, and it is exact
# at 0. With one more term the loop is a third slower on AVX2.
_EXP2 = (
    1.0,
    0.6931471805598851,
    0.24022650695722816,
    0.055504108668415764,
    0.009618129181164775,
    0.0013333557625469343,
    0.00015403440883780817,
    1.5252990014957052e-05,
    1.325833556394206e-06,
    1.0148340951499925e-07,
)
# Floats of this size are 1 apart, so adding it rounds to a whole number.
_ROUNDER = 1.5 * 2.0**52
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_WORDS = ir.VectorType(ir.IntType(64), LANES)
_SOURCE = Path(__file__).read_bytes()


def has_avx512() -> bool:
    """Return whether the CPU that numba compiles for holds a vector in one register."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features


class _Cache(FunctionCache):
    """A cache whose faults are ignored: if it is full, read-only or damaged, numba compiles."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):
            return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


def jit(function: Any, variant: str = "") -> Any:
    """Compile a serial loop that releases the GIL, cached on disk where that is writable."""
    # numba does not notice edits to this file. And two CPUs that write one index at once can
    # leave it pointing at each other's code. So the cache's file name carries a digest of both.
    cpu = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    digest = hashlib.sha256(_SOURCE + cpu).hexdigest()[:12]
    function.__qualname__ = f"{function.__name__}_{variant}_{digest}"
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # neither the package nor the home folder is writable
        compiled._cache = _Cache(function)
    return compiled


def helper(function: Any) -> Any:
    """Compile a loop that allocates nothing and is called from other loops."""
    return numba.njit(function, nogil=True, error_model="numpy", _nrt=False)


def inline(function: Any) -> Any:
    """Compile a helper that its callers absorb, so that constant arguments fold away."""
    return numba.njit(function, nogil=True, error_model="numpy", forceinline=True, _nrt=False)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="mmd_scale_vector")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


def _constant(value: float) -> Any:
    return ir.Constant(_DOUBLES, [value] * LANES)


def _call(builder: Any, name: str, *args: Any) -> Any:
    signature = ir.FunctionType(_DOUBLES, [_DOUBLES] * len(args))
    declare = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f64")
    return builder.call(declare, args)


def _widen(builder: Any, value: Any) -> Any:
    """Return a scalar as a vector with it in every lane, and a vector as it is."""
    if value.type == _DOUBLES:
        return value
    first = builder.insert_element(_constant(0.0), value, ir.IntType(32)(0))
    zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
    return builder.shuffle_vector(first, first, zeros)


def _lanewise(emit: Callable[..., Any], *operands: Any) -> Any:
    """Type and generate an operation whose scalar operands are broadcast."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_widen(builder, value) for value in args))

    return _vector(*(t if t == _vector else types.float64 for t in operands)), generate


def _register(operation: Any, instruction: str) -> None:
    """Make a Python operator on vectors compile to one of LLVM's instructions."""

    @intrinsic
    def apply(context: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    @overload(operation, jit_options={"forceinline": True})
    def choose(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        return (lambda a, b: apply(a, b)) if _vector in (a, b) else None


_register(operator.add, "fadd")
_register(operator.sub, "fsub")
_register(operator.mul, "fmul")
_register(operator.truediv, "fdiv")


@intrinsic
def splat(context: Any, a: Any) -> Any:
    """Return a vector with the scalar in every lane."""
    return _lanewise(lambda builder, x: x, a)


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, as one fused instruction where the CPU has it."""
    return _lanewise(lambda builder, *args: _call(builder, "fmuladd", *args), a, b, c)


@intrinsic
def sqrt(context: Any, a: Any) -> Any:
    """Return the square root of each lane."""
    return _lanewise(lambda builder, x: _call(builder, "sqrt", x), a)


def _choose(builder: Any, comparison: str, x: Any, y: Any) -> Any:
    """Return x in the lanes where it compares so with y, and y in the others."""
    return builder.select(builder.fcmp_ordered(comparison, x, y), x, y)


@intrinsic
def minimum(context: Any, a: Any, b: Any) -> Any:
    """Return the smaller of each pair of lanes."""
    return _lanewise(lambda builder, x, y: _choose(builder, "<", x, y), a, b)


@intrinsic
def split_exp2(context: Any, a: Any) -> Any:
    """Return (f, 2**k), where k is whole, |f| <= 1/2 and k + f = a.

    ``a`` must be under 1023. From -1023 down, 2**k is returned as 0.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = _choose(builder, ">", args[0], _constant(-1023.0))
        rounded = builder.fadd(x, _constant(_ROUNDER + 1023))  # its low bits are 2**k's exponent
        fraction = builder.fsub(x, builder.fsub(rounded, _constant(_ROUNDER + 1023)))
        bits = builder.shl(builder.bitcast(rounded, _WORDS), ir.Constant(_WORDS, [52] * LANES))
        parts = [fraction, builder.bitcast(bits, _DOUBLES)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_vector, 2)(a), generate


@intrinsic
def small_exp2(context: Any, f: Any) -> Any:
    """Return 2**f in each lane, for |f| <= 1/2."""

    def horner(builder: Any, x: Any) -> Any:
        value = _constant(_EXP2[-1])
        for coefficient in _EXP2[-2::-1]:
            value = _call(builder, "fmuladd", value, x, _constant(coefficient))
        return value

    return _lanewise(horner, f)


@intrinsic
def fence(context: Any) -> Any:
    """Emit no instruction, but stop LLVM from hoisting loads until it runs out of registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.none(), generate


@intrinsic
def total(context: Any, a: Any) -> Any:
    """Return the sum of the lanes, added pairwise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [builder.extract_element(args[0], ir.IntType(32)(i)) for i in range(LANES)]
        while len(lanes) > 1:
            half = len(lanes) // 2
            lanes = [builder.fadd(lanes[i], lanes[i + half]) for i in range(half)]
        return lanes[0]

    return types.float64(a), generate


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


@intrinsic
def item(context: Any, array: Any, index: Any) -> Any:
    """Return one element of a C-contiguous array by its flat index, which must not be negative."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args))

    return types.float64(array, types.intp), generate


@intrinsic
def load(context: Any, array: Any, index: Any) -> Any:
    """Return eight elements of a C-contiguous array as a vector, starting at a flat index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.load(builder.bitcast(address, _DOUBLES.as_pointer()), align=8)

    return _vector(array, types.intp), generate


@intrinsic
def store(context: Any, array: Any, index: Any, value: Any) -> Any:
    """Write eight elements of a C-contiguous array, from a flat index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, _DOUBLES.as_pointer()), align=8)

    return types.none(array, types.intp, _vector), generate

"""SIMD vectors of 16 numbers, as a Numba type. Unlike a loop that the compiler vectorises, they sum in a known order.

In a kernel, a vector supports +, −, ×, ≥, min and max with a vector or a number, and the intrinsics below. An intrinsic
returns its signature and an `emit` function, which writes LLVM's instructions at compile time.
"""

# mypy: disable-error-code="no-untyped-def"

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
I32, I64 = ir.IntType(32), ir.IntType(64)
_INTEGERS = ir.VectorType(I32, WIDTH)


def padded_to_vectors(count: int) -> int:
    return count + -count % WIDTH


class Vector(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector_type):
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, WIDTH))


def call_llvm(builder, name, result_type, *operands):
    """Call one of LLVM's own intrinsic functions."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), operands)


def broadcast(builder, value, lanes=WIDTH):
    one_lane = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return _pick_lanes(builder, one_lane, [0] * lanes)


def _pick_lanes(builder, vector, lanes):
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def _llvm_suffix(llvm_type):
    """Such as v16f32, by which LLVM tells a function's variants apart."""
    return f"v{WIDTH}{llvm_type.element.intrinsic_name}"


# Conversions


def _convert(context, builder, value, source, target):
    """A number or a vector of type `source`, as a vector of type `target`."""
    if not isinstance(source, Vector):
        return broadcast(builder, context.cast(builder, value, source, target.dtype))
    if source == target:
        return value
    result_type = context.get_value_type(target)
    if source.dtype in types.integer_domain:
        to_float = builder.sitofp if source.dtype.signed else builder.uitofp
        return to_float(value, result_type)
    if target.dtype in types.integer_domain:
        return builder.trunc(builder.fptosi(value, _INTEGERS), result_type)
    change_width = builder.fpext if target.dtype.bitwidth > source.dtype.bitwidth else builder.fptrunc
    return change_width(value, result_type)


def _emit_conversion(context, builder, signature, arguments):
    return _convert(context, builder, arguments[0], signature.args[0], signature.return_type)


def _widest(*operand_types):
    """The type in which operands are combined: float64 if any vector has it, else float32."""
    return Vector(types.float64 if Vector(types.float64) in operand_types else types.float32)


@intrinsic
def as_vector(_, value, dtype):
    return Vector(dtype.instance_type)(value, dtype), _emit_conversion


@intrinsic
def widen(_, vector, dtype):
    """`as_vector`, unless that would lose precision."""
    return _widest(vector, Vector(dtype.instance_type))(vector, dtype), _emit_conversion


# Loads and stores. An offset counts elements from the array's start, whatever its shape.


def _address(context, builder, array_type, array, offset):
    first = context.make_array(array_type)(context, builder, array).data
    llvm_type = context.get_value_type(Vector(array_type.dtype))
    return builder.bitcast(builder.gep(first, [offset]), llvm_type.as_pointer())


@intrinsic
def load(_, array, offset):
    """All 16 elements must exist."""

    def emit(context, builder, signature, arguments):
        return builder.load(_address(context, builder, array, *arguments), align=1)

    return Vector(array.dtype)(array, types.int64), emit


@intrinsic
def load_padded(_, array, offset):
    """With zeros beyond the array's end."""

    def emit(context, builder, signature, arguments):
        address = _address(context, builder, array, *arguments)
        llvm_type = context.get_value_type(signature.return_type)
        size = context.make_array(array)(context, builder, arguments[0]).nitems
        remaining = builder.sub(size, arguments[1])
        result = cgutils.alloca_once(builder, llvm_type)
        with builder.if_else(builder.icmp_signed(">=", remaining, I64(WIDTH)), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with partial:
                lanes = _INTEGERS(list(range(WIDTH)))
                exists = builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(remaining, I32)))
                name = f"masked.load.{_llvm_suffix(llvm_type)}.p0"
                alignment, zeros = I32(1), llvm_type(None)
                builder.store(call_llvm(builder, name, llvm_type, address, alignment, exists, zeros), result)
        return builder.load(result)

    return Vector(array.dtype)(array, types.int64), emit


@intrinsic
def store(_, array, offset, vector):
    """The vector is converted to the array's dtype."""

    def emit(context, builder, signature, arguments):
        value = _convert(context, builder, arguments[2], vector, Vector(array.dtype))
        builder.store(value, _address(context, builder, array, *arguments[:2]), align=1)

    return types.none(array, types.int64, vector), emit


# Arithmetic, lane by lane


def _lanewise(instruction):
    """An `emit` function that converts the operands to their widest type, and applies `instruction`."""

    def emit(context, builder, signature, arguments):
        widest = _widest(*signature.args)
        typed = zip(arguments, signature.args, strict=True)
        return instruction(builder, *(_convert(context, builder, value, source, widest) for value, source in typed))

    return emit


def _define(function, instruction, result_type=None):
    """Let kernels call `function(vector, vector or number)`."""

    def infer_type(left, right):
        if not isinstance(left, Vector):
            return None
        return result_type or _widest(left, right)

    type_callable(function)(lambda _context: infer_type)
    lower_builtin(function, Vector, types.Any)(_lanewise(instruction))


def _larger(builder, left, right):
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder, left, right):
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _at_least(builder, left, right):
    """An integer with one bit for each lane."""
    bits = builder.bitcast(builder.fcmp_ordered(">=", left, right), ir.IntType(WIDTH))
    return builder.zext(bits, I64)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.ge, _at_least, types.int64)
_define(max, _larger)
_define(min, _smaller)


def _llvm_lanewise(name):
    def instruction(builder, *operands):
        llvm_type = operands[0].type
        return call_llvm(builder, f"{name}.{_llvm_suffix(llvm_type)}", llvm_type, *operands)

    return _lanewise(instruction)


@intrinsic
def fma(_, left, right, addend):
    """left × right + addend, rounded once."""
    return _widest(left, right, addend)(left, right, addend), _llvm_lanewise("fma")


@intrinsic
def rint(_, vector):
    """The nearest whole numbers."""
    return vector(vector), _llvm_lanewise("rint")


@intrinsic
def power_of_two(_, exponents):
    """2ⁿ for float32 whole numbers from −126 to 127: in IEEE 754 its bits are (n + 127) << 23."""

    def emit(context, builder, signature, arguments):
        biased = builder.add(builder.fptosi(arguments[0], _INTEGERS), _INTEGERS(127))
        return builder.bitcast(builder.shl(biased, _INTEGERS(23)), arguments[0].type)

    return exponents(exponents), emit


# Reductions of a vector to a number


def _reduction(instruction):
    """An `emit` function that combines a vector's two halves until one lane is left."""

    def emit(context, builder, signature, arguments):
        (vector,) = arguments
        for half in 8, 4, 2, 1:
            lower = _pick_lanes(builder, vector, range(half))
            upper = _pick_lanes(builder, vector, range(half, 2 * half))
            vector = instruction(builder, lower, upper)
        return builder.extract_element(vector, I32(0))

    return emit


@intrinsic
def total(_, vector):
    return vector.dtype(vector), _reduction(ir.IRBuilder.fadd)


@intrinsic
def largest(_, vector):
    return vector.dtype(vector), _reduction(_larger)

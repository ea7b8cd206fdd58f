"""Vectors of 16 numbers as a Numba type. Unlike a loop that the compiler vectorises, they sum in one known order."""

# mypy: disable-error-code="no-untyped-def"

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
I32, I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype):
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def call(builder, name, result, *operands):
    """One of LLVM's own functions, which it tells apart by their types."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), operands)


def spread(builder, value, lanes=WIDTH):
    return _shuffle(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * lanes)


def _shuffle(builder, vector, lanes):
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def _suffix(vector):
    return f"v{WIDTH}{vector.element.intrinsic_name}"


def _convert(context, builder, value, kind, target):
    """A number or a vector of type `kind`, as a vector of type `target`."""
    if not isinstance(kind, Vector):
        return spread(builder, context.cast(builder, value, kind, target.dtype))
    result = context.get_value_type(target)
    if kind.dtype in types.integer_domain:
        return value if kind == target else (builder.sitofp if kind.dtype.signed else builder.uitofp)(value, result)
    if target.dtype in types.integer_domain:
        return builder.trunc(builder.fptosi(value, ir.VectorType(I32, WIDTH)), result)
    return (builder.fpext if target.dtype.bitwidth > kind.dtype.bitwidth else builder.fptrunc)(value, result)


def _cast(context, builder, signature, arguments):
    return _convert(context, builder, arguments[0], signature.args[0], signature.return_type)


@intrinsic
def as_vector(_, value, dtype):
    return Vector(dtype.instance_type)(value, dtype), _cast


@intrinsic
def widen(_, vector, dtype):
    """`as_vector`, unless that would lose precision."""
    return _common(vector, Vector(dtype.instance_type))(vector, dtype), _cast


def _address(context, builder, kind, array, at):
    vector = context.get_value_type(Vector(kind.dtype))
    return builder.bitcast(
        builder.gep(context.make_array(kind)(context, builder, array).data, [at]), vector.as_pointer()
    )


@intrinsic
def load(_, array, at):
    """`at` counts elements from the array's start, whatever its shape. All the lanes must be there."""

    def emit(context, builder, signature, arguments):
        return builder.load(_address(context, builder, array, *arguments), align=1)

    return Vector(array.dtype)(array, types.int64), emit


@intrinsic
def load_padded(_, array, at):
    """With zeros beyond the array's end."""

    def emit(context, builder, signature, arguments):
        address, vector = _address(context, builder, array, *arguments), context.get_value_type(signature.return_type)
        left = builder.sub(context.make_array(array)(context, builder, arguments[0]).nitems, arguments[1])
        result = cgutils.alloca_once(builder, vector)
        with builder.if_else(builder.icmp_signed(">=", left, I64(WIDTH)), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with partial:
                there = builder.icmp_signed(
                    "<", ir.VectorType(I32, WIDTH)(list(range(WIDTH))), spread(builder, builder.trunc(left, I32))
                )
                name = f"masked.load.{_suffix(vector)}.p0"
                builder.store(call(builder, name, vector, address, I32(1), there, vector(None)), result)
        return builder.load(result)

    return Vector(array.dtype)(array, types.int64), emit


@intrinsic
def store(_, array, at, vector):
    def emit(context, builder, signature, arguments):
        value = _convert(context, builder, arguments[2], vector, Vector(array.dtype))
        builder.store(value, _address(context, builder, array, *arguments[:2]), align=1)

    return types.none(array, types.int64, vector), emit


def _common(*kinds):
    """The widest float among the vectors."""
    return Vector(types.float64 if Vector(types.float64) in kinds else types.float32)


def _lanewise(instruction):
    def emit(context, builder, signature, arguments):
        common, pairs = _common(*signature.args), zip(arguments, signature.args, strict=True)
        return instruction(builder, *(_convert(context, builder, *pair, common) for pair in pairs))

    return emit


def _define(function, instruction, result=None):
    """`function(vector, vector or number)`."""
    type_callable(function)(
        lambda _: lambda left, right: result or _common(left, right) if isinstance(left, Vector) else None
    )
    lower_builtin(function, Vector, types.Any)(_lanewise(instruction))


def _larger(builder, left, right):
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder, left, right):
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _at_least(builder, left, right):
    """A bit for each lane."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", left, right), ir.IntType(WIDTH)), I64)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.ge, _at_least, types.int64)
_define(max, _larger)
_define(min, _smaller)


def _named(name):
    return _lanewise(
        lambda builder, *values: call(builder, f"{name}.{_suffix(values[0].type)}", values[0].type, *values)
    )


@intrinsic
def fma(_, left, right, addend):
    """left × right + addend, rounded once."""
    return _common(left, right, addend)(left, right, addend), _named("fma")


@intrinsic
def rint(_, vector):
    return vector(vector), _named("rint")


@intrinsic
def power_of_two(_, exponents):
    """For float32 whole numbers from −126 to 127."""

    def emit(context, builder, signature, arguments):
        words = ir.VectorType(I32, WIDTH)
        biased = builder.add(builder.fptosi(arguments[0], words), words(127))
        return builder.bitcast(builder.shl(biased, words(23)), arguments[0].type)

    return exponents(exponents), emit


def _across(instruction):
    def emit(context, builder, signature, arguments):
        (vector,) = arguments
        for half in 8, 4, 2, 1:
            vector = instruction(builder, *(_shuffle(builder, vector, range(at, at + half)) for at in (0, half)))
        return builder.extract_element(vector, I32(0))

    return emit


@intrinsic
def total(_, vector):
    return vector.dtype(vector), _across(ir.IRBuilder.fadd)


@intrinsic
def largest(_, vector):
    return vector.dtype(vector), _across(_larger)

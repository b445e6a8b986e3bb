/* Combines `parts` arrays, `stride` elements apart, into the first. OpenCL C 1.2.
 *
 * TYPE is the number that clferry.h gives the element type, and `operation` is that of the operation. Each
 * element is folded from the first part to the last, so the result has the same bits every time. */

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define SUM 11
#define PRODUCT 12
#define LEAST 13
#define MEAN 15

/* Only a NaN differs from itself. */
#define IS_NAN(value) ((value) != (value))

/* An element lies in memory as STORED, and is compared as VALUE. It is added and multiplied as WRAPPING, since
 * signed overflow is undefined in C and the unsigned result has the same bits. */
#if TYPE == 1
#define VALUE int
#define WRAPPING uint
#elif TYPE == 2
#define VALUE uint
#define WRAPPING uint
#elif TYPE == 3
#define VALUE long
#define WRAPPING ulong
#elif TYPE == 4
#define VALUE ulong
#define WRAPPING ulong
#elif TYPE == 6
#define VALUE double
#define WRAPPING double
#else
#define VALUE float
#define WRAPPING float
#endif

#if TYPE == 7
#define STORED half
#define LOAD(at) vload_half(0, at)
#define STORE(value, at) vstore_half_rte(value, 0, at)
#elif TYPE == 8
#define STORED ushort
#define LOAD(at) as_float((uint)*(at) << 16)
#define STORE(value, at) *(at) = to_bfloat16(value)
/* Rounds to the nearest even value. The carry would turn some NaNs into infinities. */
ushort to_bfloat16(float value)
{
    uint bits = as_uint(value);
    return (IS_NAN(value) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
#define STORED VALUE
#define LOAD(at) *(at)
#define STORE(value, at) *(at) = value
#endif

kernel void reduce(global STORED *values, uint count, uint parts, ulong stride, uint operation)
{
    /* A work-item has one element, unless the driver has to keep to one size of grid. */
    uint items = get_global_size(0), share = (count + items - 1) / items;
    uint first = get_global_id(0) * share;
    for (uint i = first; i < min(count, first + share); i++) {
        VALUE result = LOAD(values + i);
        for (uint part = 1; part < parts; part++) {
            VALUE next = LOAD(values + i + part * stride);
            if (operation == SUM || operation == MEAN) {
                result = (WRAPPING)result + (WRAPPING)next;
            } else if (operation == PRODUCT) {
                result = (WRAPPING)result * (WRAPPING)next;
            } else if ((operation == LEAST ? next < result : next > result) || IS_NAN(result)) {
                /* A NaN loses to any number. */
                result = next;
            }
        }
#if TYPE >= 5
        if (operation == MEAN) {
            /* OpenCL lets a division be 2.5 units off, so it is corrected by its remainder if that is a number. */
            VALUE divisor = parts, quotient = result / divisor, rest = fma(-quotient, divisor, result);
            result = rest < 0 || rest > 0 ? quotient + rest / divisor : quotient;
        }
#endif
        STORE(result, values + i);
    }
}

/* Combines `parts` arrays, `stride` elements apart, into the first. OpenCL C 1.2.
 *
 * T is the element type and OPERATION one of the macros below. Each element is folded from the
 * first part to the last, so the result has the same bits every time. */

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define SUM(a, b) ((a) + (b))
#define PRODUCT(a, b) ((a) * (b))
/* A NaN, which differs from itself, loses to any number. */
#define LEAST(a, b) ((b) < (a) || (a) != (a) ? (b) : (a))
#define GREATEST(a, b) ((b) > (a) || (a) != (a) ? (b) : (a))

kernel void reduce(global T *values, uint count, uint parts, ulong stride)
{
    /* A work-item has one element, unless the driver has to keep to one size of grid. */
    uint items = get_global_size(0), share = (count + items - 1) / items;
    uint first = get_global_id(0) * share;
    for (uint i = first; i < min(count, first + share); i++) {
        T result = values[i];
        for (uint part = 1; part < parts; part++) {
            T next = values[i + part * stride];
            result = OPERATION(result, next);
        }
        values[i] = result;
    }
}

/* Copies words, so that a probe sees memory as an app's kernels do. OpenCL C 1.2. */

kernel void copy_words(global const uint *src, global uint *dst, uint count)
{
    size_t i = get_global_id(0);
    if (i < count) {
        dst[i] = src[i];
    }
}

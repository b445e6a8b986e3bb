/* The few built-in types and functions of OpenCL C that our kernels use, for compiling them to PTX.
 * Grids have one dimension. */

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef unsigned long uintptr_t;
typedef uint uint4 __attribute__((ext_vector_type(4)));

#define get_global_id(axis) ((ulong)__nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#define get_global_size(axis) ((ulong)__nvvm_read_ptx_sreg_nctaid_x() * __nvvm_read_ptx_sreg_ntid_x())
#define min(a, b) ((a) < (b) ? (a) : (b))
#define as_float(bits) __builtin_astype(bits, float)
#define as_uint(value) __builtin_astype(value, uint)
#define fma(a, b, c) (sizeof(a) == sizeof(float) ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c))
#define vload_half(index, at) __builtin_load_halff((at) + (index))
#define vstore_half_rte(value, index, at) __builtin_store_halff(value, (at) + (index))

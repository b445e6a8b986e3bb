/* What the programs that move the same host memory again and again have in common. They know nothing of clferry. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 200
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define MIB ((size_t)1 << 20)
/* The longest range that is moved, and the rows of its rectangles and images. */
#define LONGEST MIB
#define ROW ((size_t)1024)

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define CHECK(call) REQUIRE((call) == CL_SUCCESS)

enum shape { LINEAR, RECTANGLE, IMAGE, SHAPES };
enum direction { UP, DOWN };

/* A queue with a buffer and an image of its own. */
struct side {
    cl_context context;
    cl_command_queue queue;
    cl_mem buffer, image;
    /* The device's bytes are set and checked through this memory. It is shared, so it is never pinned. */
    unsigned char *trusted;
};

static inline unsigned char *map_at(void *address, size_t len, int flags) {
    return mmap(address, len, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
}

/* Private memory between two guard pages, which keep it a mapping of its own. */
static inline unsigned char *allocate(size_t len) {
    unsigned char *all = mmap(NULL, len + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(all != MAP_FAILED);
    return map_at(all + PAGE, len, MAP_PRIVATE | MAP_FIXED);
}

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

/* No two calls give the same bytes. */
static inline void fill(unsigned char *bytes, size_t len) {
    static uint64_t calls;
    uint64_t word = __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) << 32;
    for (size_t at = 0; at < len; at += 8) {
        const uint64_t mixed = ++word * 0x9e3779b97f4a7c15u;
        memcpy(bytes + at, &mixed, len - at < 8 ? len - at : 8);
    }
}

/* A context on the first platform's device of this index, or on its last. */
static inline cl_context make_context(cl_uint index) {
    cl_platform_id platform;
    cl_device_id devices[16];
    cl_uint count;
    CHECK(clGetPlatformIDs(1, &platform, NULL));
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 16, devices, &count));
    return clCreateContext(NULL, 1, &devices[index < count ? index : count - 1], NULL, NULL, NULL);
}

static inline cl_mem make_image(cl_context context, cl_mem_flags flags, size_t len, void *host) {
    const cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D, ROW / 4, len / ROW, .image_row_pitch = host ? ROW : 0};
    return clCreateImage(context, flags, &(cl_image_format){CL_RGBA, CL_UNSIGNED_INT8}, &shape, host, NULL);
}

static inline struct side make_side(cl_context context) {
    cl_device_id device;
    CHECK(clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof device, &device, NULL));
    const struct side side = {context, clCreateCommandQueue(context, device, 0, NULL),
                              clCreateBuffer(context, 0, LONGEST, NULL, NULL), make_image(context, 0, LONGEST, NULL),
                              map_at(NULL, LONGEST, MAP_SHARED)};
    REQUIRE(side.queue && side.buffer && side.image);
    return side;
}

/* Moves `len` bytes between `host` and the start of the side's buffer or image, behind `gate` if there is one.
 * Unless the shape is linear, `len` is a multiple of ROW. */
static inline void move(const struct side *side, enum direction direction, enum shape shape, void *host, size_t len,
                        cl_bool blocks, cl_event gate, cl_event *event) {
    const size_t origin[3] = {0}, rows[3] = {ROW, len / ROW, 1}, pixels[3] = {ROW / 4, len / ROW, 1};
#define EITHER(kind, mem, ...)                                                                                      \
    (direction == UP ? clEnqueueWrite##kind(side->queue, mem, blocks, __VA_ARGS__, host, !!gate, gate ? &gate : NULL, event) \
                     : clEnqueueRead##kind(side->queue, mem, blocks, __VA_ARGS__, host, !!gate, gate ? &gate : NULL, event))
    CHECK(shape == LINEAR      ? EITHER(Buffer, side->buffer, 0, len)
          : shape == RECTANGLE ? EITHER(BufferRect, side->buffer, origin, origin, rows, 0, 0, 0, 0)
                               : EITHER(Image, side->image, origin, pixels, 0, 0));
}

static inline void move_now(const struct side *side, enum direction direction, enum shape shape, void *host, size_t len) {
    move(side, direction, shape, host, len, CL_TRUE, NULL, NULL);
}

/* Puts new bytes at the source of a move, and others at its destination on the host. */
static inline void prepare(const struct side *side, enum direction direction, enum shape shape, unsigned char *host,
                           size_t len) {
    fill(host, len);
    if (direction == DOWN) {
        fill(side->trusted, len);
        move_now(side, UP, shape, side->trusted, len);
    }
}

/* Whether both ends hold the same bytes, once the queue's commands have ended. */
static inline int has_arrived(const struct side *side, enum shape shape, const unsigned char *host, size_t len) {
    move_now(side, DOWN, shape, side->trusted, len);
    return memcmp(side->trusted, host, len) == 0;
}

static inline int moves_right(const struct side *side, enum direction direction, enum shape shape, unsigned char *host,
                              size_t len, cl_bool blocks) {
    prepare(side, direction, shape, host, len);
    move(side, direction, shape, host, len, blocks, NULL, NULL);
    return has_arrived(side, shape, host, len);
}

/* Whether a new buffer or image that is made from `host`, with these flags, gets its bytes. */
static inline int creates_right(const struct side *side, enum shape shape, cl_mem_flags flags, unsigned char *host,
                                size_t len) {
    struct side made = *side;
    fill(host, len);
    made.buffer = made.image =
        shape == IMAGE ? make_image(side->context, flags, len, host) : clCreateBuffer(side->context, flags, len, host, NULL);
    REQUIRE(made.buffer);
    const int is_right = has_arrived(&made, shape, host, len);
    CHECK(clReleaseMemObject(made.buffer));
    return is_right;
}

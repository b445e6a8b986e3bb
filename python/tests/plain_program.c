/* What PyOpenCL cannot do, in a program that knows nothing of clferry and links to no loader. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(loader, #name))(__VA_ARGS__)

static void *loader;
static cl_command_queue queue;
static cl_mem buffer;
static cl_event gate;
static char bytes[64 << 20];
static sem_t released;

/* Opens the loader, and makes `queue` in a new context. */
static cl_context open_context(void) {
    loader = dlopen("libOpenCL.so.1", RTLD_NOW);
    cl_platform_id platform;
    cl_device_id device;
    CALL(clGetPlatformIDs, 1, &platform, NULL);
    CALL(clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    cl_context context = CALL(clCreateContext, NULL, 1, &device, NULL, NULL, NULL);
    queue = CALL(clCreateCommandQueue, context, device, 0, NULL);
    return context;
}

/* Writes an image and reads it back, with a fourth word in each origin. Then it closes the loader. */
static void round_trip(void) {
    cl_context context = open_context();
    cl_image_format format = {CL_RGBA, CL_UNSIGNED_INT8};
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE3D, 2, 2, 2};
    cl_mem image = CALL(clCreateImage, context, 0, &format, &shape, NULL, NULL);
    const size_t origin[4] = {0, 0, 0, 3}, region[3] = {2, 2, 2};
    char pixels[32] = "eight pixels", back[32] = "";
    CALL(clEnqueueWriteImage, queue, image, CL_TRUE, origin, region, 0, 0, pixels, 0, NULL, NULL);
    CALL(clEnqueueReadImage, queue, image, CL_TRUE, origin, region, 0, 0, back, 0, NULL, NULL);
    puts(back);

    CALL(clReleaseMemObject, image);
    CALL(clReleaseCommandQueue, queue);
    CALL(clReleaseContext, context);
    dlclose(loader);
}

static void read_at_exit(void) {
    cl_int code = CALL(clEnqueueReadBuffer, queue, buffer, CL_TRUE, 0, sizeof bytes, bytes, 0, NULL, NULL);
    printf("%d %d\n", code, bytes[sizeof bytes - 1]);
}

static void finish_at_exit(void) {
    CALL(clSetUserEventStatus, gate, CL_COMPLETE);
    cl_int code = CALL(clFinish, queue);
    printf("%d %d\n", code, bytes[sizeof bytes - 1]);
}

static void CL_CALLBACK release_all(cl_mem gone, void *context) {
    CALL(clReleaseCommandQueue, queue);
    CALL(clReleaseContext, context);
    sem_post(&released);
}

/* Fills a buffer, and reads it as `how` says. */
static void read_late(const char *how) {
    cl_context context = open_context();
    buffer = CALL(clCreateBuffer, context, 0, sizeof bytes, NULL, NULL);
    if (strcmp(how, "read-at-exit") == 0) {
        atexit(read_at_exit);
        memset(bytes, 7, sizeof bytes);
        CALL(clEnqueueWriteBuffer, queue, buffer, CL_TRUE, 0, sizeof bytes, bytes, 0, NULL, NULL);
        memset(bytes, 0, sizeof bytes);
        return;
    }
    if (strcmp(how, "finish-at-exit") == 0) {
        atexit(finish_at_exit);
    }
    gate = CALL(clCreateUserEvent, context, NULL);
    CALL(clEnqueueFillBuffer, queue, buffer, "\7", 1, 0, sizeof bytes, 1, &gate, NULL);
    CALL(clEnqueueReadBuffer, queue, buffer, CL_FALSE, 0, sizeof bytes, bytes, 0, NULL, NULL);
    if (strcmp(how, "release-in-callback") == 0) {
        CALL(clSetMemObjectDestructorCallback, buffer, release_all, context);
        CALL(clReleaseMemObject, buffer);
        CALL(clSetUserEventStatus, gate, CL_COMPLETE);
        CALL(clReleaseEvent, gate);
        sem_wait(&released);
    }
}

int main(int argc, char **argv) {
    const char *how = argc > 1 ? argv[1] : "once";
    if (strcmp(how, "once") == 0) {
        round_trip();
    } else if (strcmp(how, "twice") == 0) {
        round_trip();
        /* These take the addresses that the loader had. */
        for (int i = 0; i < 64; i++) {
            mmap(NULL, 65536, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        }
        round_trip();
    } else {
        sem_init(&released, 0, 0);
        for (int round = 0; round < (argc > 2 ? atoi(argv[2]) : 1); round++) {
            read_late(how);
        }
    }
    return 0;
}

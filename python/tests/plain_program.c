/* What PyOpenCL cannot do, in a program that knows nothing of clferry and links to no loader. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(loader, #name))(__VA_ARGS__)

/* Writes an image and reads it back, with a fourth word in each origin. Then it closes the loader. */
static void round_trip(void) {
    void *loader = dlopen("libOpenCL.so.1", RTLD_NOW);
    cl_platform_id platform;
    cl_device_id device;
    CALL(clGetPlatformIDs, 1, &platform, NULL);
    CALL(clGetDeviceIDs, platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    cl_context context = CALL(clCreateContext, NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = CALL(clCreateCommandQueue, context, device, 0, NULL);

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

int main(int argc, char **argv) {
    round_trip();
    if (argc > 1 && strcmp(argv[1], "twice") == 0) {
        /* These take the addresses that the loader had. */
        for (int i = 0; i < 64; i++) {
            mmap(NULL, 65536, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        }
        round_trip();
    }
    return 0;
}

// A photo's two halves lie on two devices as images. They swap the rows that a blur would need at the
// seam, and the devices' sums of brightness are added up on the host.
//
//     c++ tiles.cpp $(pkg-config --cflags --libs clferry) && ./a.out [FROM [TO]]
//
// FROM and TO are indices from `clferry devices`.
#define CL_HPP_TARGET_OPENCL_VERSION 120
#define CL_HPP_MINIMUM_OPENCL_VERSION 120
#define CL_HPP_CL_1_2_DEFAULT_BUILD
#define CL_HPP_ENABLE_EXCEPTIONS
#include <clferry.hpp>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

// Each half has ROWS rows of its own, and a ghost row on the side of the seam.
constexpr size_t WIDTH = 640, ROWS = 240, PIXEL = sizeof(cl_uint);

const char *const SOURCE = R"(
    kernel void sum_rows(global const uchar4 *pixels, global uint *sums, uint width) {
        for (uint x = 0; x < width; x++) sums[get_global_id(0)] += pixels[get_global_id(0) * width + x].x;
    })";

struct Half {
    cl::Context context;
    cl::CommandQueue queue;
    cl::Image2D image;
    cl::Buffer pixels, sums;

    Half(const clferry::Engine &ferry, const cl::Device &device)
        : context(device), queue(context, device),
          image(context, CL_MEM_READ_WRITE, cl::ImageFormat(CL_RGBA, CL_UNSIGNED_INT8), WIDTH, ROWS + 1),
          pixels(ferry.alloc(queue, WIDTH * ROWS * PIXEL)), sums(ferry.alloc(queue, ROWS * sizeof(cl_uint))) {}

    clferry::Rect row(size_t y) const { return clferry::rect(clferry::place(queue, image), {{0, y, 0}}); }
};

std::vector<cl::Device> all_devices() {
    std::vector<cl::Platform> platforms;
    std::vector<cl::Device> all, own;
    cl::Platform::get(&platforms);
    for (const auto &platform : platforms) {
        platform.getDevices(CL_DEVICE_TYPE_ALL, &own);
        all.insert(all.end(), own.begin(), own.end());
    }
    return all;
}

bool run(const cl::Device &from, const cl::Device &to) {
    std::vector<cl_uint> photo(2 * ROWS * WIDTH), ghost(WIDTH), sums(ROWS);
    std::iota(photo.begin(), photo.end(), 0);
    const clferry::Engine ferry;
    const Half halves[] = {{ferry, from}, {ferry, to}};
    clferry::Exchange seam(ferry);
    seam.add_image(halves[0].row(ROWS - 1), halves[1].row(0), {{WIDTH, 1, 1}});
    seam.add_image(halves[1].row(1), halves[0].row(ROWS), {{WIDTH, 1, 1}});

    const clferry::Size own_rows = {{WIDTH, ROWS, 1}};
    std::vector<clferry::Place> partial_sums;
    for (size_t i = 0; i < 2; i++) {
        const Half &half = halves[i];
        ferry.copy_image(clferry::rect(clferry::host_place(&photo[i * ROWS * WIDTH])), half.row(i), own_rows);
        ferry.copy_image(half.row(i), clferry::rect(clferry::place(half.queue, half.pixels)), own_rows);
        cl::KernelFunctor<cl::Buffer, cl::Buffer, cl_uint> sum_rows(cl::Program(half.context, SOURCE, true), "sum_rows");
        cl::CommandQueue queue = half.queue;
        sum_rows(cl::EnqueueArgs(queue, cl::NDRange(ROWS)), half.pixels, half.sums, WIDTH);
        partial_sums.push_back(clferry::place(half.queue, half.sums));
    }
    seam.run();
    ferry.reduce<cl_uint>(partial_sums, clferry::host_place(sums.data()), ROWS, CLFERRY_SUM);
    ferry.copy_image(halves[0].row(ROWS), clferry::rect(clferry::host_place(ghost.data())), {{WIDTH, 1, 1}});

    const cl_uint brightness = std::accumulate(sums.begin(), sums.end(), 0u);
    std::cout << "the seam went by " << seam.report().route << ", and the brightness is " << brightness << "\n";
    const auto add_red = [](cl_uint sum, cl_uint pixel) { return sum + (pixel & 0xff); };
    return brightness == std::accumulate(photo.begin(), photo.end(), 0u, add_red) &&
           std::equal(ghost.begin(), ghost.end(), &photo[ROWS * WIDTH]);
}

} // namespace

int main(int argc, char **argv) try {
    const auto devices = all_devices();
    const auto chosen = [&](int i, size_t usual) { return devices.at(argc > i ? std::stoul(argv[i]) : usual); };
    if (!run(chosen(1, 0), chosen(2, devices.size() - 1))) throw std::runtime_error("the result is wrong");
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}

// clferry for C++11 and later: owning handles, exceptions, and the types of <CL/opencl.hpp>.
//
// Each function does what the C call of the same name does; clferry.h documents them. For a call that
// is not wrapped, pass `get()` to the C function, and its result to `clferry::check`.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef CLFERRY_HPP
#define CLFERRY_HPP

// An app that uses an older header, such as <CL/cl2.hpp>, includes that first.
#ifndef CL_HPP_
#include <CL/opencl.hpp>
#endif
#include <clferry.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace clferry {

// What every failed call throws. `what()` has the reason in words.
class Error : public std::runtime_error {
public:
    Error(cl_int code, const std::string &reason) : std::runtime_error(reason), code_(code) {}
    cl_int code() const noexcept { return code_; }

private:
    cl_int code_;
};

inline void check(cl_int code) {
    if (code != CL_SUCCESS) throw Error(code, clferry_last_error());
}

// An origin or a region.
using Size = std::array<size_t, 3>;

// A place retains nothing, so its queue and memory must outlive the call that it is given to.
using Place = clferry_place;
using Rect = clferry_rect;
using Piece = clferry_piece;
using Box = clferry_box;
using Block = clferry_block;

// A byte of a cl::Buffer, or a cl::Image.
inline Place place(const cl::CommandQueue &queue, const cl::Memory &memory, size_t offset = 0) {
    return {queue(), memory(), nullptr, offset};
}

inline Place host_place(const void *start) {
    return {nullptr, nullptr, const_cast<void *>(start), 0};
}

inline Place svm_place(const cl::CommandQueue &queue, const void *allocation, size_t offset = 0) {
    return {queue(), CLFERRY_SVM, const_cast<void *>(allocation), offset};
}

inline Place cuda_place(const void *start, void *stream = nullptr) {
    return {static_cast<cl_command_queue>(stream), CLFERRY_CUDA, const_cast<void *>(start), 0};
}

inline Rect rect(const Place &start, const Size &origin = Size(), size_t row_pitch = 0, size_t slice_pitch = 0) {
    return {start, {origin[0], origin[1], origin[2]}, row_pitch, slice_pitch};
}

// The `data_type` of a reduction on elements of T.
template <typename T> struct DataType;
template <> struct DataType<cl_int> { enum { value = CLFERRY_INT32 }; };
template <> struct DataType<cl_uint> { enum { value = CLFERRY_UINT32 }; };
template <> struct DataType<cl_long> { enum { value = CLFERRY_INT64 }; };
template <> struct DataType<cl_ulong> { enum { value = CLFERRY_UINT64 }; };
template <> struct DataType<cl_float> { enum { value = CLFERRY_FLOAT }; };
template <> struct DataType<cl_double> { enum { value = CLFERRY_DOUBLE }; };
// These two stand for the halves, which C++11 has no types for.
struct Float16 { cl_ushort bits; };
struct BFloat16 { cl_ushort bits; };
template <> struct DataType<Float16> { enum { value = CLFERRY_FLOAT16 }; };
template <> struct DataType<BFloat16> { enum { value = CLFERRY_BFLOAT16 }; };

class Engine {
public:
    using Places = std::vector<Place>;
    using Sizes = std::vector<size_t>;

    // `options` are pairs of key and value, such as {{CLFERRY_PINNED_BUDGET, 32 << 20}}.
    explicit Engine(const std::vector<std::pair<cl_ulong, cl_ulong>> &options = {}) : own_(nullptr, clferry_destroy) {
        std::vector<cl_ulong> list;
        for (const auto &option : options) list.insert(list.end(), {option.first, option.second});
        list.push_back(0);
        clferry_engine *made;
        check(clferry_create_with(&made, list.data()));
        own_.reset(made);
    }

    clferry_engine *get() const noexcept { return own_.get(); }

    cl::Buffer alloc(const cl::CommandQueue &queue, size_t size) const {
        cl_mem made;
        check(clferry_alloc(get(), queue(), size, nullptr, &made));
        return cl::Buffer(made);
    }

    void copy(const cl::CommandQueue &src_queue, const cl::Buffer &src, size_t src_offset,
              const cl::CommandQueue &dst_queue, const cl::Buffer &dst, size_t dst_offset, size_t size) const {
        check(clferry_copy(get(), src_queue(), src(), src_offset, dst_queue(), dst(), dst_offset, size));
    }

    cl::Event enqueue_copy(const cl::CommandQueue &src_queue, const cl::Buffer &src, size_t src_offset,
                           const cl::CommandQueue &dst_queue, const cl::Buffer &dst, size_t dst_offset,
                           size_t size, const std::vector<cl::Event> &wait_list = {}) const {
        std::vector<cl_event> events;
        for (const auto &event : wait_list) events.push_back(event());
        cl_event made;
        check(clferry_enqueue_copy(get(), src_queue(), src(), src_offset, dst_queue(), dst(), dst_offset, size,
                                   static_cast<cl_uint>(events.size()), events.empty() ? nullptr : events.data(), &made));
        return cl::Event(made);
    }

    void finish() const { check(clferry_finish(get())); }

    void write(const void *src, const cl::CommandQueue &queue, const cl::Buffer &dst, size_t offset, size_t size) const {
        check(clferry_write(get(), src, queue(), dst(), offset, size));
    }

    void read(const cl::CommandQueue &queue, const cl::Buffer &src, size_t offset, void *dst, size_t size) const {
        check(clferry_read(get(), queue(), src(), offset, dst, size));
    }

    void copy_rect(const Rect &src, const Rect &dst, const Size &region) const {
        check(clferry_copy_rect(get(), &src, &dst, region.data()));
    }

    // As clferry_copy_image_rect, so either end or both may be an image.
    void copy_image(const Rect &src, const Rect &dst, const Size &region) const {
        check(clferry_copy_image_rect(get(), &src, &dst, region.data()));
    }

    void copy_batch(const std::vector<Piece> &pieces) const {
        check(clferry_copy_batch(get(), pieces.data(), pieces.size()));
    }

    void broadcast(const Place &src, const Places &dsts, size_t size) const {
        check(clferry_broadcast(get(), &src, dsts.data(), dsts.size(), size));
    }

    void scatter(const Place &src, const Places &dsts, const Sizes &sizes) const {
        check(clferry_scatter(get(), &src, dsts.data(), ranks(dsts, sizes), sizes.data()));
    }

    void gather(const Places &srcs, const Place &dst, const Sizes &sizes) const {
        check(clferry_gather(get(), srcs.data(), &dst, ranks(srcs, sizes), sizes.data()));
    }

    void all_gather(const Places &srcs, const Places &dsts, const Sizes &sizes) const {
        ranks(srcs, dsts);
        check(clferry_all_gather(get(), srcs.data(), dsts.data(), ranks(srcs, sizes), sizes.data()));
    }

    void all_to_all(const Places &srcs, const Places &dsts, size_t size) const {
        check(clferry_all_to_all(get(), srcs.data(), dsts.data(), ranks(srcs, dsts), size));
    }

    template <typename T> void reduce(const Places &srcs, const Place &dst, size_t length, cl_uint operation) const {
        check(clferry_reduce(get(), srcs.data(), &dst, srcs.size(), length, DataType<T>::value, operation));
    }

    template <typename T> void all_reduce(const Places &srcs, const Places &dsts, size_t length, cl_uint operation) const {
        check(clferry_all_reduce(get(), srcs.data(), dsts.data(), ranks(srcs, dsts), length, DataType<T>::value, operation));
    }

    template <typename T>
    void reduce_scatter(const Places &srcs, const Places &dsts, const Sizes &lengths, cl_uint operation) const {
        ranks(srcs, dsts);
        check(clferry_reduce_scatter(get(), srcs.data(), dsts.data(), ranks(srcs, lengths), lengths.data(),
                                     DataType<T>::value, operation));
    }

private:
    template <typename A, typename B> static size_t ranks(const A &one, const B &other) {
        if (one.size() != other.size()) throw Error(CL_INVALID_VALUE, "the lists of a collective differ in length");
        return one.size();
    }

    std::unique_ptr<clferry_engine, void (*)(clferry_engine *)> own_;
};

class Exchange {
public:
    struct Report {
        const char *route;
        size_t bytes;
        double seconds;
    };

    explicit Exchange(const Engine &engine) : own_(nullptr, clferry_exchange_destroy) {
        clferry_exchange *made;
        check(clferry_exchange_create(engine.get(), &made));
        own_.reset(made);
    }

    clferry_exchange *get() const noexcept { return own_.get(); }

    void add(const Place &src, const Place &dst, size_t size) {
        const Piece piece = {src, dst, size};
        check(clferry_exchange_add(get(), &piece, 1));
    }

    void add_rect(const Rect &src, const Rect &dst, const Size &region) {
        check(clferry_exchange_add_rect(get(), &src, &dst, region.data()));
    }

    void add_image(const Rect &src, const Rect &dst, const Size &region) {
        check(clferry_exchange_add_image(get(), &src, &dst, region.data()));
    }

    void add_blocks(const std::vector<Block> &blocks, size_t cell_size, const Size &period = Size(), bool corners = false) {
        check(clferry_exchange_add_blocks(get(), blocks.data(), blocks.size(), cell_size, period.data(), corners));
    }

    void add_halos(const clferry_grid &grid, size_t cell_size, const std::vector<Place> &blocks) {
        size_t count = 1;
        for (size_t along_axis : grid.blocks) count *= along_axis ? along_axis : 1;
        if (blocks.size() != count) throw Error(CL_INVALID_VALUE, "there must be one place for each block of the grid");
        check(clferry_exchange_add_halos(get(), &grid, cell_size, blocks.data()));
    }

    void start() { check(clferry_exchange_start(get())); }
    void join() { check(clferry_exchange_join(get())); }
    void wait() { check(clferry_exchange_wait(get())); }
    void run() { check(clferry_exchange_run(get())); }
    void cancel() { check(clferry_exchange_cancel(get())); }

    bool test() {
        cl_bool ended;
        check(clferry_exchange_test(get(), &ended));
        return ended != CL_FALSE;
    }

    Report report() const {
        Report found;
        check(clferry_exchange_report(get(), &found.route, &found.bytes, &found.seconds));
        return found;
    }

private:
    std::unique_ptr<clferry_exchange, void (*)(clferry_exchange *)> own_;
};

} // namespace clferry

#endif // CLFERRY_HPP

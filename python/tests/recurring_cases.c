/* Each case moves host memory until it is pinned, and then does something that a pin must survive.
 * The argument names the case. Output means wrong bytes, unless the case says otherwise. */
#include "recurring.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* `malloc` grows the heap by this much at once, and so leaves its end alone. It maps a longer block by itself. */
#define HEAP (128 * MIB)

static struct side sides[2];

/* A MiB pays for its pin with 11 calls, so the last five of these are on pinned memory. */
static void recur(const struct side *side, unsigned char *host, size_t len) {
    fill(host, len);
    for (int i = 0; i < 16; i++) move_now(side, UP, LINEAR, host, len);
}

static void pin_by_hand(const struct side *side, unsigned char *host, size_t len) {
    fill(host, len);
    cl_mem pin = clCreateBuffer(side->context, CL_MEM_USE_HOST_PTR, len, host, NULL);
    REQUIRE(clEnqueueMapBuffer(side->queue, pin, CL_TRUE, CL_MAP_WRITE_INVALIDATE_REGION, 0, len, 0, NULL, NULL, NULL));
}

/* Ways in which a MiB of memory is got, and then gets new pages at the same address. */
static int file;
static unsigned char *anonymous(void) { return allocate(MIB); }
static unsigned char *from_malloc(void) { return malloc(2 * HEAP); }
static unsigned char *from_brk(void) {
    REQUIRE(sbrk(-(uintptr_t)sbrk(0) % PAGE) != (void *)-1);
    return sbrk(MIB);
}
static unsigned char *from_file(int flags) {
    file = memfd_create("file", 0);
    REQUIRE(ftruncate(file, MIB) == 0);
    return mmap(NULL, MIB, PROT_READ | PROT_WRITE, flags, file, 0);
}
static unsigned char *private_file(void) { return from_file(MAP_PRIVATE); }
static unsigned char *shared_file(void) { return from_file(MAP_SHARED); }

static unsigned char *map_over(unsigned char *at) { return map_at(at, MIB, MAP_PRIVATE | MAP_FIXED); }
static unsigned char *map_over_a_page(unsigned char *at) {
    return map_at(at + 3 * PAGE, PAGE, MAP_PRIVATE | MAP_FIXED) - 3 * PAGE;
}
static unsigned char *unmap(unsigned char *at) { return munmap(at, MIB) ? NULL : map_over(at); }
static unsigned char *discard(unsigned char *at) { return madvise(at + PAGE, PAGE, MADV_DONTNEED) ? NULL : at; }
static unsigned char *move_onto(unsigned char *at) { return mremap(allocate(MIB), MIB, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, at); }
static unsigned char *move_away(unsigned char *at) {
    return mremap(at, MIB, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, allocate(MIB)) == MAP_FAILED ? NULL : map_over(at);
}
static unsigned char *free_and_malloc(unsigned char *at) { return free(at), from_malloc(); }
static unsigned char *shrink_heap(unsigned char *at) { return brk(at) ? NULL : sbrk(MIB); }
static unsigned char *truncate_file(unsigned char *at) { return ftruncate(file, 0) || ftruncate(file, MIB) ? NULL : at; }
static unsigned char *attach_over(unsigned char *at) {
    const int segment = shmget(IPC_PRIVATE, MIB, 0600);
    unsigned char *attached = shmat(segment, at, SHM_REMAP);
    return shmctl(segment, IPC_RMID, NULL) ? NULL : attached;
}

static const struct way {
    const char *name;
    unsigned char *(*get)(void);
    unsigned char *(*replace)(unsigned char *);
} WAYS[] = {
    {"munmap", anonymous, unmap},          {"mmap", anonymous, map_over},
    {"page", anonymous, map_over_a_page},  {"madvise", anonymous, discard},
    {"mremap-away", anonymous, move_away}, {"mremap-onto", anonymous, move_onto},
    {"shmat", anonymous, attach_over},     {"brk", from_brk, shrink_heap},
    {"free", from_malloc, free_and_malloc}, {"private-file", private_file, truncate_file},
    {"shared-file", shared_file, truncate_file},
};

/* The calls that take a host pointer: a move of each shape in each direction, and then the others. */
enum { COPIED_BUFFER = 2 * SHAPES, COPIED_IMAGE, WRAPPING_BUFFER, SVM_COPY, CALLS };

static int calls_right(const struct side *side, int call, unsigned char *host, size_t len) {
    if (call < COPIED_BUFFER) return moves_right(side, call % 2, call / 2, host, len, CL_TRUE);
    if (call != SVM_COPY) {
        const cl_mem_flags flags = call == WRAPPING_BUFFER ? CL_MEM_USE_HOST_PTR : CL_MEM_COPY_HOST_PTR;
        return creates_right(side, call == COPIED_IMAGE ? IMAGE : LINEAR, flags, host, len);
    }
    void *svm = clSVMAlloc(side->context, CL_MEM_READ_WRITE, len, 0);
    fill(host, len);
    CHECK(clEnqueueSVMMemcpy(side->queue, CL_FALSE, svm, host, len, 0, NULL, NULL));
    CHECK(clEnqueueSVMMemcpy(side->queue, CL_TRUE, side->trusted, svm, len, 0, NULL, NULL));
    clSVMFree(side->context, svm);
    return memcmp(side->trusted, host, len) == 0;
}

static void replace_after(void (*pin)(const struct side *, unsigned char *, size_t)) {
    for (const struct way *way = WAYS; way < WAYS + COUNT(WAYS); way++) {
        for (int call = 0; call < CALLS; call++) {
            unsigned char *host = way->get();
            pin(sides, host, MIB);
            host = way->replace(host);
            if (!calls_right(sides, call, host, MIB)) printf("%s %d\n", way->name, call);
        }
    }
}

static void replaced(void) { replace_after(recur); }
static void replaced_under_a_pin_by_hand(void) { replace_after(pin_by_hand); }

/* A read into one half waits for an event, while the other half is replaced and used. */
static void half_replaced(void) {
    const struct side other = make_side(sides[0].context);
    for (int reader = 0; reader < 2; reader++) {
        for (int call = 0; call < CALLS; call++) {
            /* These would wait for the other context's read, as the manual says. */
            if (reader == 1 && call > COPIED_BUFFER) continue;
            unsigned char *host = allocate(MIB), *half = host + MIB / 2;
            recur(sides, host, MIB);
            cl_event gate = clCreateUserEvent(sides[reader].context, NULL), event;
            prepare(&sides[reader], DOWN, LINEAR, host, MIB / 2);
            move(&sides[reader], DOWN, LINEAR, host, MIB / 2, CL_FALSE, gate, NULL);
            REQUIRE(map_at(half, MIB / 2, MAP_PRIVATE | MAP_FIXED) == half);
            if (!calls_right(&other, call, half, MIB / 2)) printf("call %d beside context %d\n", call, reader);

            /* This call's length is only bounded, and its memory has nothing to do with the pin. */
            const cl_image_desc layers = {CL_MEM_OBJECT_IMAGE1D_ARRAY, 4, .image_array_size = 4};
            cl_mem array = clCreateImage(other.context, 0, &(cl_image_format){CL_RGBA, CL_UNSIGNED_INT8}, &layers, NULL, NULL);
            static char lower[64];
            CHECK(clEnqueueWriteImage(other.queue, array, CL_TRUE, (size_t[3]){0}, (size_t[]){4, 1, 1}, 16, 16, lower, 0, NULL, NULL));

            /* A write must send what the read before it brings, and neither may block. */
            cl_event second_gate = clCreateUserEvent(other.context, NULL);
            prepare(&other, DOWN, LINEAR, half, MIB / 2);
            move(&other, DOWN, LINEAR, half, MIB / 2, CL_FALSE, second_gate, &event);
            move(&other, UP, IMAGE, half, MIB / 2, CL_FALSE, NULL, NULL);
            CHECK(clSetUserEventStatus(second_gate, CL_COMPLETE));
            CHECK(clWaitForEvents(1, &event));
            cl_command_type type;
            CHECK(clGetEventInfo(event, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL));
            REQUIRE(type == CL_COMMAND_READ_BUFFER && memcmp(half, other.trusted, MIB / 2) == 0);
            REQUIRE(has_arrived(&other, IMAGE, half, MIB / 2));
            CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
            REQUIRE(has_arrived(&sides[reader], LINEAR, host, MIB / 2));
        }
    }
}

/* Six ranges recur, one for each shape and direction, between both contexts and without blocking. */
static void shapes(void) {
    for (int call = 0; call < 2 * SHAPES; call++) {
        unsigned char *host = allocate(2 * MIB) + 16;
        for (int round = 0; round < 60; round++) {
            REQUIRE(moves_right(&sides[round % 2], call % 2, call / 2, host, MIB, CL_FALSE));
        }
    }
}

/* No part recurs exactly. The mapping then grows, which fails if the watch has split it. */
static void parts(void) {
    unsigned char *host = allocate(4 * MIB);
    uint64_t random = 1;
    for (int round = 0; round < 400; round++) {
        const size_t start = MIB + next_random(&random) % MIB, len = MIB / 4 + next_random(&random) % (MIB / 2);
        REQUIRE(moves_right(sides, round % 2, LINEAR, host + start, len, CL_TRUE));
    }
    REQUIRE(mremap(host, 4 * MIB, 8 * MIB, MREMAP_MAYMOVE) != MAP_FAILED);
}

/* A longer range takes over from a pin that calls keep busy without a pause. */
static void growing(void) {
    unsigned char *host = allocate(MIB);
    for (int round = 0; round < 40; round++) move_now(sides, UP, LINEAR, host, MIB / 2);
    for (int round = 0; round < 40; round++) move_now(sides, UP, LINEAR, host, MIB);
}

/* The rows of a rectangle lie far apart, and the bytes between them stay as they are. */
static void far_rows(void) {
    unsigned char *host = allocate(MIB);
    const size_t origin[3] = {0}, host_origin[3] = {7, 1, 0}, region[3] = {ROW, 255, 1};
    for (int round = 0; round < 100; round++) {
        prepare(sides, DOWN, LINEAR, host, MIB);
        memset(host + 6 * ROW, round, ROW);
        CHECK(clEnqueueReadBufferRect(sides->queue, sides->buffer, CL_TRUE, origin, host_origin, region, 0, 0, 4 * ROW, 0,
                                      host, 0, NULL, NULL));
        for (size_t row = 0; row < 255; row++) REQUIRE(!memcmp(host + (row + 1) * 4 * ROW + 7, sides->trusted + row * ROW, ROW));
        REQUIRE(host[6 * ROW] == round);
    }
}

/* A call of each shape starts in a pin and ends past it, while another context's read is pending on the pin. */
static void overrun(void) {
    for (int call = 0; call < 4 * SHAPES; call++) {
        unsigned char *host = allocate(2 * MIB);
        recur(sides, host, MIB);
        cl_event gate = clCreateUserEvent(sides[1].context, NULL);
        prepare(&sides[1], DOWN, LINEAR, host, MIB / 2);
        move(&sides[1], DOWN, LINEAR, host, MIB / 2, CL_FALSE, gate, NULL);
        REQUIRE(moves_right(sides, call % 2, call / 4, host + MIB / 2, MIB, call / 2 % 2));
        CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
        REQUIRE(has_arrived(&sides[1], LINEAR, host, MIB / 2));
    }
}

/* The other context's write has ended, unfinished and with no event, before its queue is held for other work. */
static void replaced_behind_other_work(void) {
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    REQUIRE(moves_right(&sides[1], UP, LINEAR, host, MIB, CL_FALSE));
    cl_event gate = clCreateUserEvent(sides[1].context, NULL);
    CHECK(clEnqueueMarkerWithWaitList(sides[1].queue, 1, &gate, NULL));
    REQUIRE(unmap(host) && creates_right(sides, IMAGE, CL_MEM_COPY_HOST_PTR, host, MIB));
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(clFinish(sides[1].queue));
}

/* The other context's write is still running, with no event, when another part of its pin is replaced. */
static void replaced_beside_a_running_command(void) {
    for (int round = 0; round < 10; round++) {
        unsigned char *host = allocate(MIB), *half = host + MIB / 2;
        recur(sides, host, MIB);
        for (int i = 0; i < 50; i++) CHECK(clEnqueueFillBuffer(sides[1].queue, sides[1].buffer, "", 1, 0, MIB, 0, NULL, NULL));
        move(&sides[1], UP, LINEAR, host, MIB / 2, CL_FALSE, NULL, NULL);
        REQUIRE(map_at(half, MIB / 2, MAP_PRIVATE | MAP_FIXED) == half && moves_right(sides, UP, LINEAR, half, MIB / 2, CL_TRUE));
        REQUIRE(has_arrived(&sides[1], LINEAR, host, MIB / 2));
    }
}

/* Calls that the driver refuses start in a pin on which another context's write is pending. */
static void refused(void) {
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    cl_event gate = clCreateUserEvent(sides[1].context, NULL);
    move(&sides[1], UP, LINEAR, host, MIB, CL_FALSE, gate, NULL);
    const size_t origin[3] = {0}, regions[][3] = {{ROW, 0, 1}, {ROW, (size_t)1 << 50, 1}};
    for (size_t i = 0; i < COUNT(regions); i++) {
        REQUIRE(clEnqueueReadBufferRect(sides->queue, sides->buffer, CL_FALSE, origin, origin, regions[i], 0, 0, 0, 0, host,
                                        0, NULL, NULL) == CL_INVALID_VALUE);
    }
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(clFinish(sides[1].queue));

    host = allocate(MIB);
    recur(sides, host, MIB);
    cl_int code;
    REQUIRE(!clCreateBuffer(sides->context, CL_MEM_COPY_HOST_PTR, 64 * MIB, host, &code) && code == CL_INVALID_BUFFER_SIZE);
}

static sem_t called;

static void CL_CALLBACK write_past_the_pin(cl_event event, cl_int status, void *host) {
    REQUIRE(event && status == CL_COMPLETE);
    move(sides, UP, LINEAR, (unsigned char *)host + MIB / 2, MIB, CL_FALSE, NULL, NULL);
    sem_post(&called);
}

/* The driver is given one thread, which the callback keeps busy. */
static void overrun_in_a_callback(void) {
    unsigned char *host = allocate(2 * MIB);
    fill(host, 2 * MIB);
    recur(sides, host, MIB);
    cl_event gate = clCreateUserEvent(sides->context, NULL), read;
    move(sides, DOWN, LINEAR, sides->trusted, ROW, CL_FALSE, gate, &read);
    sem_init(&called, 0, 0);
    CHECK(clSetEventCallback(read, CL_COMPLETE, write_past_the_pin, host));
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    sem_wait(&called);
    REQUIRE(has_arrived(sides, LINEAR, host + MIB / 2, MIB));
}

/* Longer writes follow a pin's, and one of them is always in flight. */
static void pipeline(void) {
    unsigned char *host = allocate(MIB);
    for (int round = 0; round < 30; round++) move_now(sides, UP, LINEAR, host, MIB / 2);
    cl_event gates[2] = {NULL, NULL}, writes[2];
    for (int round = 0; round < 100; round++) {
        const int now = round % 2, before = !now;
        gates[now] = clCreateUserEvent(sides[1].context, NULL);
        move(&sides[1], UP, LINEAR, host, MIB, CL_FALSE, gates[now], &writes[now]);
        if (!gates[before]) continue;
        CHECK(clSetUserEventStatus(gates[before], CL_COMPLETE));
        CHECK(clWaitForEvents(1, &writes[before]));
        usleep(1000);
    }
    CHECK(clSetUserEventStatus(gates[1], CL_COMPLETE));
    CHECK(clFinish(sides[1].queue));
}

/* A read that was enqueued before any pin is still pending, in a queue that the program keeps or releases. */
static void earlier_command(void) {
    for (int releases = 0; releases < 2; releases++) {
        unsigned char *host = allocate(2 * MIB);
        const struct side side = make_side(sides[1].context);
        cl_event gate = clCreateUserEvent(side.context, NULL), read;
        move(&side, DOWN, IMAGE, host + MIB / 2, MIB, CL_FALSE, gate, &read);
        if (releases) CHECK(clReleaseCommandQueue(side.queue));
        recur(sides, host, MIB);
        CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
        CHECK(clWaitForEvents(1, &read));
    }
}

/* Pages have been discarded on both sides of ranges that then recur: a first half, and the rows of an image. */
static void after_discards(void) {
    unsigned char *all = allocate(8 * MIB);
    const size_t origin[3] = {0}, pixels[3] = {ROW / 8, 1024, 1};
    recur(sides, all, MIB);
    REQUIRE(discard(all) && discard(all + 7 * MIB));
    for (int round = 0; round < 11; round++) move_now(sides, UP, LINEAR, all + 2 * MIB, MIB);
    for (int round = 0; round < 200; round++) {
        move_now(sides, UP, LINEAR, all + 2 * MIB, MIB / 2);
        CHECK(clEnqueueReadImage(sides->queue, sides->image, CL_TRUE, origin, pixels, ROW, 0, all + 4 * MIB, 0, NULL, NULL));
    }
}

static int stops_discarding;

static void *keep_discarding(void *memory) {
    while (!__atomic_load_n(&stops_discarding, __ATOMIC_RELAXED)) REQUIRE(discard(memory));
    return NULL;
}

/* Threads discard pages of the pin's mapping without a pause, until the calls have been made. */
static void beside_discards(void) {
    unsigned char *host = allocate(2 * MIB);
    pthread_t threads[8];
    recur(sides, host, MIB);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], NULL, keep_discarding, host + MIB);
    for (int round = 0; round < 20; round++) REQUIRE(moves_right(sides, round % 2, LINEAR, host, PAGE, CL_TRUE));
    __atomic_store_n(&stops_discarding, 1, __ATOMIC_RELAXED);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static void many_ranges(void) {
    unsigned char *hot = allocate(PAGE), *cold = allocate(700 * PAGE);
    for (size_t range = 0; range < 700; range++) {
        for (int i = 0; i < 3; i++) move_now(sides, UP, LINEAR, cold + range * PAGE, 64);
        move_now(sides, UP, LINEAR, hot, 64);
    }
}

static void allocated_anew(void) {
    unsigned char *host = allocate(MIB);
    for (int round = 0; round < 300; round++) {
        REQUIRE(map_over(host));
        for (int i = 0; i < 2; i++) move_now(sides, UP, LINEAR, host, MIB);
    }
}

static void released_contexts(void) {
    for (int round = 0; round < 6; round++) {
        const struct side side = make_side(make_context(0));
        unsigned char *host = allocate(MIB);
        recur(&side, host, MIB);
        REQUIRE(moves_right(&side, DOWN, LINEAR, host, MIB, CL_FALSE));
        clReleaseMemObject(side.buffer), clReleaseMemObject(side.image);
        clReleaseCommandQueue(side.queue), clReleaseContext(side.context);
    }
}

/* The pin's context goes while another context's read is pending on the pin. */
static void released_under_another_context(void) {
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    cl_event gate = clCreateUserEvent(sides[1].context, NULL);
    prepare(&sides[1], DOWN, LINEAR, host, MIB);
    move(&sides[1], DOWN, LINEAR, host, MIB, CL_FALSE, gate, NULL);
    clReleaseMemObject(sides->buffer), clReleaseMemObject(sides->image);
    clReleaseCommandQueue(sides->queue), clReleaseContext(sides->context);
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    REQUIRE(has_arrived(&sides[1], LINEAR, host, MIB));
}

/* The driver is told to hold the pin's map for good. */
static void never_blocking(void) {
    unsigned char *host = allocate(MIB);
    for (int round = 0; round < 40; round++) REQUIRE(moves_right(sides, UP, LINEAR, host, MIB, CL_FALSE));
    _exit(0);
}

static void forked(void) {
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    memset(host, 7, MIB);
    int parent_has_written[2], status;
    REQUIRE(pipe(parent_has_written) == 0);
    const pid_t child = fork();
    if (child == 0) {
        REQUIRE(read(parent_has_written[0], &status, 1) == 1 && host[MIB / 2] == 7);
        _exit(munmap(host, MIB));
    }
    REQUIRE(moves_right(sides, UP, LINEAR, host, MIB, CL_TRUE) && moves_right(sides, DOWN, LINEAR, host, MIB, CL_TRUE));
    REQUIRE(write(parent_has_written[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    recur(sides, host, MIB);
}

/* The signal was blocked when the drivers made their threads, but not when the layer made its own. */
static void signalled(void) {
    sigset_t only;
    sigemptyset(&only), sigaddset(&only, SIGUSR1);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    recur(sides, allocate(MIB), MIB);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
    kill(getpid(), SIGUSR1);
    usleep(50000);
    REQUIRE(sigwaitinfo(&only, NULL) == SIGUSR1);
}

static void own_userfaultfd(void) {
    const int own = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    REQUIRE(ioctl(own, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    REQUIRE(ioctl(own, UFFDIO_REGISTER, &(struct uffdio_register){{(uintptr_t)host, MIB}, UFFDIO_REGISTER_MODE_MISSING, 0}) == 0);
}

/* The filter refuses the call as a container's does. */
static void in_a_container(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog filter = {COUNT(rules), rules};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    REQUIRE(unmap(host));
    REQUIRE(moves_right(sides, UP, LINEAR, host, MIB, CL_TRUE));
}

/* A buffer of the program's own comes to lie over a pin, and no pin is made while it lives. */
static void wrapped_by_the_program(void) {
    unsigned char *host = allocate(MIB);
    recur(sides, host, MIB);
    cl_mem own = clCreateBuffer(sides->context, CL_MEM_USE_HOST_PTR, MIB / 2, host + PAGE, NULL);
    for (int round = 0; round < 5; round++) recur(sides, host, MIB);
    CHECK(clReleaseMemObject(own));
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(replaced), CASE(replaced_under_a_pin_by_hand), CASE(half_replaced), CASE(shapes), CASE(parts),
        CASE(growing), CASE(far_rows), CASE(overrun), CASE(replaced_behind_other_work),
        CASE(replaced_beside_a_running_command), CASE(refused), CASE(overrun_in_a_callback), CASE(pipeline),
        CASE(earlier_command), CASE(after_discards), CASE(beside_discards), CASE(many_ranges), CASE(allocated_anew), CASE(released_contexts),
        CASE(released_under_another_context), CASE(never_blocking), CASE(forked), CASE(signalled),
        CASE(own_userfaultfd), CASE(in_a_container), CASE(wrapped_by_the_program),
    };
    sigset_t only;
    sigemptyset(&only), sigaddset(&only, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
    mallopt(M_TOP_PAD, HEAP), mallopt(M_TRIM_THRESHOLD, -1);
    for (int i = 0; i < 2; i++) sides[i] = make_side(make_context(i));
    for (size_t i = 0; i < COUNT(cases); i++) {
        if (argc == 2 && strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    return 2;
}

/* Threads move random parts of their memory, in two contexts, and replace it in random ways in between.
 * Each takes addresses that another has just given up. The arguments are a seed and the rounds of each thread. */
#include "recurring.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>

#define THREADS 4
#define REGION (MIB / 2)

static cl_context contexts[2];
static int rounds;

struct worker {
    pthread_t thread;
    uint64_t random;
    struct side sides[2], slow_sides[2];
    unsigned char *region;
    int is_from_malloc;
};

static size_t below(struct worker *worker, size_t limit) { return next_random(&worker->random) % limit; }

/* The kernel hands out the addresses that were given up last, whichever thread had them. */
static void renew(struct worker *worker) {
    if (worker->is_from_malloc) {
        free(worker->region);
    } else if (worker->region) {
        REQUIRE(munmap(worker->region, REGION) == 0);
    }
    worker->is_from_malloc = below(worker, 2);
    worker->region = worker->is_from_malloc ? aligned_alloc(PAGE, REGION) : map_at(NULL, REGION, MAP_PRIVATE);
    REQUIRE(worker->region && worker->region != MAP_FAILED);
}

/* Gives some pages in the second half of the region new ones in their place. */
static void replace_pages(struct worker *worker) {
    const size_t pages = REGION / 2 / PAGE, first = below(worker, pages), len = (1 + below(worker, pages - first)) * PAGE;
    unsigned char *at = worker->region + REGION / 2 + first * PAGE;
    switch (worker->is_from_malloc ? 0 : below(worker, 3)) {
    case 0: REQUIRE(madvise(at, len, MADV_DONTNEED) == 0); break;
    case 1: REQUIRE(map_at(at, len, MAP_PRIVATE | MAP_FIXED) == at); break;
    default: REQUIRE(mremap(map_at(NULL, len, MAP_PRIVATE), len, len, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
    }
}

/* Moves the whole of a range, or a part, several times. */
static void move_some(struct worker *worker, unsigned char *start, size_t len) {
    if (below(worker, 2)) {
        const size_t part = (1 + below(worker, len / ROW)) * ROW;
        start += below(worker, len - part + 1), len = part;
    }
    for (size_t count = 1 + below(worker, 8); count > 0; count--) {
        const struct side *side = &worker->sides[below(worker, 2)];
        const enum shape shape = below(worker, SHAPES);
        const enum direction direction = below(worker, 2);
        const size_t kind = below(worker, 24);
        REQUIRE(kind == 0 ? creates_right(side, shape, CL_MEM_COPY_HOST_PTR, start, len)
                          : moves_right(side, direction, shape, start, len, kind % 2));
    }
}

/* A move of the first half is pending, perhaps behind an event, while the second half is replaced and moved. */
static void replace_beside_a_pending_move(struct worker *worker) {
    const struct side *side = &worker->slow_sides[below(worker, 2)];
    const enum direction direction = below(worker, 2);
    cl_event gate = below(worker, 2) ? clCreateUserEvent(side->context, NULL) : NULL;
    prepare(side, direction, LINEAR, worker->region, REGION / 2);
    move(side, direction, LINEAR, worker->region, REGION / 2, CL_FALSE, gate, NULL);
    replace_pages(worker);
    for (int i = 0; i < 3; i++) {
        const struct side *other = &worker->sides[below(worker, 2)];
        const enum shape shape = below(worker, SHAPES);
        REQUIRE(moves_right(other, i % 2, shape, worker->region + REGION / 2, REGION / 2, below(worker, 2)));
    }
    if (gate) {
        CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
        CHECK(clReleaseEvent(gate));
    }
    REQUIRE(has_arrived(side, LINEAR, worker->region, REGION / 2));
}

static void *work(void *argument) {
    struct worker *worker = argument;
    renew(worker);
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < 3; i++) move_some(worker, worker->region, REGION);
        switch (below(worker, 16)) {
        case 0 ... 3: renew(worker); break;
        case 4 ... 6: replace_pages(worker); break;
        case 7 ... 9: replace_beside_a_pending_move(worker); break;
        case 10: malloc_trim(0); break;
        case 11: {
            const pid_t child = fork();
            if (child == 0) _exit(munmap(worker->region, REGION));
            int status;
            REQUIRE(waitpid(child, &status, 0) == child && status == 0);
        }
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    static struct worker workers[THREADS];
    REQUIRE(argc == 3);
    rounds = atoi(argv[2]);
    for (int i = 0; i < 2; i++) contexts[i] = make_context(i);
    for (int i = 0; i < THREADS; i++) {
        workers[i].random = strtoull(argv[1], NULL, 10) * THREADS + i;
        for (int j = 0; j < 2; j++) {
            workers[i].sides[j] = make_side(contexts[j]);
            workers[i].slow_sides[j] = make_side(contexts[j]);
        }
    }
    for (int i = 0; i < THREADS; i++) REQUIRE(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(workers[i].thread, NULL);
    return 0;
}

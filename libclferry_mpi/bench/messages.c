/* The rows for contiguous bytes: faces, a long message and an all-reduce. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench.h"

static const device *own;
/* The second belongs to an engine that compresses. */
static clferry_comm *plain, *compressing;
static clferry_exchange *exchange, *compressed_exchange;
/* Of a face, a message or a reduction. */
static size_t size;
/* The file's bytes, or NULL. */
static cl_uint *data;

static size_t longest_face(size_t most) { return most < 16 * MIB ? most : 16 * MIB; }

size_t room_for_messages(size_t most) {
    const size_t faces = FACES * (longest_face(most) + 4096);
    return most > faces ? most : faces;
}

static clferry_place place(int end, size_t offset) {
    clferry_place found = own->ends[end];
    found.offset = offset;
    return found;
}

/* A gap follows each face, so that no two can be moved as one. */
static size_t face(int number) { return number * (size + 4096); }

static void swap_faces(const char *from, char *to) {
    MPI_Request requests[2 * FACES];
    MPI_Status statuses[2 * FACES];
    for (int i = 0; i < FACES; i++) MPI_Irecv(to + face(i), (int)size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[i]);
    own->finish();
    const double began = MPI_Wtime();
    for (int i = 0; i < FACES; i++) MPI_Isend(from + face(i), (int)size, MPI_BYTE, peer, i, MPI_COMM_WORLD, &requests[FACES + i]);
    MPI_Waitall(2 * FACES, requests, statuses);
    if (from == (char *)own->pinned[SOURCE]) seconds_in_mpi = MPI_Wtime() - began;
}

static void exchange_by_hand(void) {
    for (int i = 0; i < FACES; i++) own->read(SOURCE, face(i), size);
    swap_faces((char *)own->pinned[SOURCE], (char *)own->pinned[DESTINATION]);
    for (int i = 0; i < FACES; i++) own->write(DESTINATION, face(i), size);
    own->finish();
}

static void exchange_by_mpi(void) { swap_faces(own->ends[SOURCE].host, own->ends[DESTINATION].host); }

static void exchange_by_clferry(void) { check(clferry_exchange_run(exchange)); }

static void exchange_compressed(void) { check(clferry_exchange_run(compressed_exchange)); }

static void read_source(void) { own->read(SOURCE, 0, size), own->finish(); }

static void write_destination(void) { own->write(DESTINATION, 0, size), own->finish(); }

static void send(const void *from) { MPI_Send(from, (int)size, MPI_BYTE, peer, 0, MPI_COMM_WORLD); }

static void receive(void *to) { MPI_Recv(to, (int)size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

/* A message goes there, and another comes back. */
static void messages_by_hand(void) {
    for (int sender = 0; sender < 2; sender++) {
        if (sender == rank) read_source(), send(own->pinned[SOURCE]);
        else receive(own->pinned[DESTINATION]), write_destination();
    }
}

static void messages_by_mpi(void) {
    for (int sender = 0; sender < 2; sender++) {
        if (sender == rank) send(own->ends[SOURCE].host);
        else receive(own->ends[DESTINATION].host);
    }
}

static void messages_over(clferry_comm *over) {
    const clferry_place *src = &own->ends[SOURCE], *dst = &own->ends[DESTINATION];
    for (int sender = 0; sender < 2; sender++) {
        check(sender == rank ? clferry_send(over, src, size, peer, 0) : clferry_recv(over, dst, size, peer, 0, NULL));
    }
}

static void messages_by_clferry(void) { messages_over(plain); }

static void messages_compressed(void) { messages_over(compressing); }

static void sum(const void *from, void *to) { MPI_Allreduce(from, to, (int)(size / 4), MPI_UINT32_T, MPI_SUM, MPI_COMM_WORLD); }

static void reduce_by_hand(void) { read_source(), sum(own->pinned[SOURCE], own->pinned[DESTINATION]), write_destination(); }

static void reduce_by_mpi(void) { sum(own->ends[SOURCE].host, own->ends[DESTINATION].host); }

static void reduce_by_clferry(void) {
    check(clferry_comm_all_reduce(plain, &own->ends[SOURCE], &own->ends[DESTINATION], size / 4, CLFERRY_UINT32, CLFERRY_SUM));
}

static cl_uint value(int of_rank, size_t index, cl_uint seed) {
    return data ? data[index] : (cl_uint)(index + seed) * 2654435761u + of_rank;
}

static void verify(way *work, int faces, int is_sum) {
    static cl_uint seed;
    const size_t span = face(faces - 1) + size;
    seed += 1000003;
    for (size_t i = 0; i < span / 4; i++) own->pinned[SOURCE][i] = value(rank, i, seed), own->pinned[DESTINATION][i] = seed;
    own->write(SOURCE, 0, span), own->write(DESTINATION, 0, span), own->finish();
    work();
    own->read(DESTINATION, 0, span), own->finish();
    for (int number = 0; number < faces; number++) {
        for (size_t i = face(number) / 4; i < (face(number) + size) / 4; i++) {
            const cl_uint expected = value(peer, i, seed) + (is_sum ? value(rank, i, seed) : 0);
            if (own->pinned[DESTINATION][i] != expected) fail("a wrong value arrived");
        }
    }
}

static void verify_faces(way *work) { verify(work, FACES, 0); }

static void verify_message(way *work) { verify(work, 1, 0); }

static void verify_sum(way *work) { verify(work, 1, 1); }

static clferry_exchange *exchange_of_faces(clferry_engine *ferry, clferry_comm *over, int faces) {
    const size_t region[] = {size, 1, 1};
    clferry_exchange *made;
    check(clferry_exchange_create(ferry, &made));
    for (int i = 0; i < faces; i++) {
        check(clferry_exchange_add_send(made, over, &(clferry_rect){.place = place(SOURCE, face(i))}, region, peer, i));
        check(clferry_exchange_add_recv(made, over, &(clferry_rect){.place = place(DESTINATION, face(i))}, region, peer, i));
    }
    return made;
}

static void print_ways(const char *name, way *baseline, way *ours, way *by_mpi, void (*verify_way)(way *)) {
    print_row(name, size, (way *const[]){baseline, ours, own->is_known_to_mpi ? by_mpi : NULL}, verify_way, 1);
}

void time_messages(const device *on, clferry_engine *ferry, clferry_comm *comm, size_t most) {
    own = on, plain = comm, size = most;
    /* Long messages of OpenCL buffers start the probes of the peer route, and are staged until those have ended. */
    for (int probe = 0; probe < 3 && on->ends[SOURCE].mem != CLFERRY_CUDA; probe++) {
        messages_by_clferry();
        if (strcmp(clferry_last_route(), "shared-device") == 0) sleep(3);
    }
    print_header("by hand, us", "clferry, us");
    for (size = 16 << 10; size <= longest_face(most); size *= 4) {
        exchange = exchange_of_faces(ferry, plain, FACES);
        print_ways("three faces each way", exchange_by_hand, exchange_by_clferry, exchange_by_mpi, verify_faces);
        clferry_exchange_destroy(exchange);
    }
    size = most;
    print_ways("a message and a reply", messages_by_hand, messages_by_clferry, messages_by_mpi, verify_message);
    size = most < 64 * MIB ? most : 64 * MIB;
    print_ways("all-reduce", reduce_by_hand, reduce_by_clferry, reduce_by_mpi, verify_sum);
}

void time_compression(const device *on, clferry_engine *plain_engine, clferry_comm *comm, size_t most, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) perror(path), fail("the file cannot be opened");
    char *bytes = malloc(most);
    const size_t len = bytes ? fread(bytes, 1, most, file) : 0;
    fclose(file);
    if (len == 0) fail("the file is empty, or cannot be read");
    for (size_t i = len; i < most; i++) bytes[i] = bytes[i - len];
    own = on, plain = comm, data = (cl_uint *)bytes, size = most;

    clferry_engine *ferry;
    check(clferry_create_with(&ferry, (const cl_ulong[]){CLFERRY_COMPRESS, CLFERRY_COMPRESS_ALWAYS, 0}));
    check(clferry_comm_create(ferry, MPI_COMM_WORLD, &compressing));
    print_header("plain, us", "always, us");
    print_ways("a message and a reply", messages_by_clferry, messages_compressed, NULL, verify_message);
    if (rank == 0) printf("The compression ratio is %.3f.\n", (double)size / clferry_last_link_bytes());
    exchange = exchange_of_faces(plain_engine, plain, 1), compressed_exchange = exchange_of_faces(ferry, compressing, 1);
    print_ways("one face each way", exchange_by_clferry, exchange_compressed, NULL, verify_message);
    if (rank == 0) printf("The compression ratio is %.3f.\n", 2.0 * size / clferry_last_link_bytes());
    clferry_exchange_destroy(exchange), clferry_exchange_destroy(compressed_exchange);
    clferry_comm_destroy(compressing);
    clferry_destroy(ferry);
    free(bytes);
}

/* Packs scattered bytes into one tight run, or unpacks them again. OpenCL C 1.1.
 *
 * No work-item loops over more than a few thousand bytes, since some drivers end long loops early
 * and report success. The host splits long pieces, and `move_rows` splits wide rows. */

/* Runs over this work-item's share of `count` parts, of which `lanes` work-items copy each. That is at most
 * one part, unless the driver has to keep to one size of grid. */
#define FOR_OWN_PARTS(index)                                                  \
    uint teams = (uint)get_global_size(0) / lanes;                            \
    uint share = (count + teams - 1) / teams;                                 \
    uint own_first = (uint)get_global_id(0) / lanes * share;                  \
    for (uint index = own_first; index < min(count, own_first + share); index++)

/* `lanes` work-items copy `len` bytes together, each access as wide as both addresses allow. */
#define COPY_IN(type)                                                         \
    {                                                                         \
        head = min(len, (uint)(-(uintptr_t)to & (sizeof(type) - 1)));         \
        uint words = (len - head) / sizeof(type);                             \
        global type *wide_to = (global type *)(to + head);                    \
        global const type *wide_from = (global const type *)(from + head);    \
        for (uint i = lane; i < words; i += lanes) {                          \
            wide_to[i] = wide_from[i];                                        \
        }                                                                     \
        tail = head + words * sizeof(type);                                   \
    }

void copy_bytes(global uchar *to, global const uchar *from, uint len, uint lane, uint lanes)
{
    uintptr_t skew = (uintptr_t)to ^ (uintptr_t)from;
    uint head = 0, tail = 0;
    if (skew % 16 == 0 && len >= 16) {
        COPY_IN(uint4)
    } else if (skew % 4 == 0) {
        COPY_IN(uint)
    }
    for (uint i = lane; i < head; i += lanes) {
        to[i] = from[i];
    }
    for (uint i = tail + lane; i < len; i += lanes) {
        to[i] = from[i];
    }
}

/* Rows of `width` bytes, `height` of them to a slice. Each row is cut into parts of at most `longest`
 * bytes, and there are `count` parts in all. */
kernel void move_rows(uint lanes, uint count, uint width, uint height, uint longest,
                      global const uchar *from, ulong from_offset, ulong from_row_pitch, ulong from_slice_pitch,
                      global uchar *to, ulong to_offset, ulong to_row_pitch, ulong to_slice_pitch)
{
    uint parts = (width + longest - 1) / longest, lane = (uint)get_global_id(0) % lanes;
    FOR_OWN_PARTS(index) {
        uint row = index / parts, x = index % parts * longest;
        uint y = row % height, z = row / height;
        copy_bytes(to + to_offset + z * to_slice_pitch + y * to_row_pitch + x,
                   from + from_offset + z * from_slice_pitch + y * from_row_pitch + x,
                   min(longest, width - x), lane, lanes);
    }
}

/* The top byte of `place` says which buffer, and the rest where in it. */
typedef struct {
    ulong place;
    uint packed;
    uint len;
} piece;

#define FOUR(name, prefix) prefix name##0, prefix name##1, prefix name##2, prefix name##3
#define SIXTEEN(prefix) FOUR(a, prefix), FOUR(b, prefix), FOUR(c, prefix), FOUR(d, prefix)

/* `count` pieces of the table, from `first` on. */
kernel void move_pieces(global uchar *packed, uint unpack, uint lanes, uint count,
                        global const piece *table, uint first, SIXTEEN(global uchar *))
{
    uint lane = (uint)get_global_id(0) % lanes;
    FOR_OWN_PARTS(index) {
        global uchar *buffers[] = {SIXTEEN((global uchar *))};
        ulong place = table[first + index].place;
        global uchar *own = buffers[place >> 56] + (place << 8 >> 8);
        global uchar *tight = packed + table[first + index].packed;
        copy_bytes(unpack ? own : tight, unpack ? tight : own, table[first + index].len, lane, lanes);
    }
}

/* Rows at a source and at a destination. Each place is as in a `piece`. */
typedef struct {
    ulong from, to, from_pitch, to_pitch;
    uint width;
    ushort rows, lanes_per_row;
} tile;

/* Copies `count` tiles between any of the buffers, with `lanes` work-items for each. */
kernel void move_tiles(global const tile *table, uint lanes, uint count, SIXTEEN(global uchar *))
{
    uint lane = get_global_id(0) % lanes;
    FOR_OWN_PARTS(index) {
        global uchar *buffers[] = {SIXTEEN((global uchar *))};
        global const tile *own = table + index;
        global const uchar *from = buffers[own->from >> 56] + (own->from << 8 >> 8);
        global uchar *to = buffers[own->to >> 56] + (own->to << 8 >> 8);
        ulong from_pitch = own->from_pitch, to_pitch = own->to_pitch;
        uint width = own->width, rows = own->rows, across = own->lanes_per_row;
        for (uint row = lane / across; row < rows; row += lanes / across) {
            copy_bytes(to + row * to_pitch, from + row * from_pitch, width, lane % across, across);
        }
    }
}

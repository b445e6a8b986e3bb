/* Lossless compression of elements of BITS bits, which is 8, 16, 32 or 64. OpenCL C 1.1.
 *
 * `src/planner/codec.rs` describes the format, and holds the model that these kernels are tested against.
 * A work-group handles one block, and each of its work-items one row. The block passes through local
 * memory, so that neighbouring work-items use neighbouring words of global memory. */

#if BITS == 8
typedef uchar element;
#define WIDTH_BITS 4
#elif BITS == 16
typedef ushort element;
#define WIDTH_BITS 5
#elif BITS == 32
typedef uint element;
#define WIDTH_BITS 6
#else
typedef ulong element;
#define WIDTH_BITS 7
#endif

#define ROWS 64
#define ROW_BYTES 128
#define ROW_WORDS (ROW_BYTES / 4)
#define ROW_ELEMENTS (ROW_BYTES * 8 / BITS)
#define BLOCK_BYTES (ROWS * ROW_BYTES)
#define GROUP 8
#define EXPONENT_BITS (BITS == 64 ? 11 : 8)
#define REST_BITS (BITS - EXPONENT_BITS)

/* Rows lie this many words apart in local memory, so that they begin in different banks. */
#define PITCH (ROW_WORDS + (BITS == 64 ? 2 : 1))
/* A damaged row can make the decoder read up to this many words from where the row begins. */
#define OVERRUN_WORDS 44
#define PACKED_WORDS ((ROWS + BLOCK_BYTES) / 4 + OVERRUN_WORDS)

/* The codes from 1 to MAX_STRIDE are differences with that stride. */
#define CODE_BITS 3
#define MAX_STRIDE 4
#define SPARSE 5
#define EXPONENT 6
#define ESCAPE 7

/* The words of a stream's header. The table of blocks follows them. */
#define PAYLOAD_WORDS 0
#define DAMAGED 1
#define TABLE 2

/* ---- Bits ---- */

typedef struct {
    local uint *word;
    ulong pending;
    uint count;
} Writer;

/* Rows share words at their ends, which is why the bits are merged atomically. */
void put(Writer *writer, uint value, uint bits)
{
    writer->pending |= (value & (((ulong)1 << bits) - 1)) << writer->count;
    writer->count += bits;
    if (writer->count >= 32) {
        atomic_or(writer->word++, (uint)writer->pending);
        writer->pending >>= 32;
        writer->count -= 32;
    }
}

void put_element(Writer *writer, element value, uint bits)
{
#if BITS == 64
    put(writer, (uint)value, min(bits, 32u));
    put(writer, (uint)(value >> 32), sub_sat(bits, 32u));
#else
    put(writer, value, bits);
#endif
}

typedef struct {
    local const uint *words;
    uint bit;
} Reader;

uint get(Reader *reader, uint bits)
{
    local const uint *word = reader->words + reader->bit / 32;
    ulong both = ((ulong)word[1] << 32 | word[0]) >> reader->bit % 32;
    reader->bit += bits;
    return (uint)(both & (((ulong)1 << bits) - 1));
}

element get_element(Reader *reader, uint bits)
{
#if BITS == 64
    ulong low = get(reader, min(bits, 32u));
    return low | (ulong)get(reader, sub_sat(bits, 32u)) << 32;
#else
    return (element)get(reader, bits);
#endif
}

/* ---- Rows ---- */

/* Its highest set bit is the last that `difference` needs as a signed number. */
element significant(element difference) { return (element)(difference ^ difference << 1); }

uint width_of(element bits) { return BITS - (uint)clz(bits); }

uint exponent_of(element value) { return (uint)((element)(value << 1) >> REST_BITS); }

/* Finds the shortest code for a row, and returns the row's length in bytes. */
uint choose_code(local const element *row, uint *code, uint *top_exponent)
{
    uint sizes[EXPONENT + 1] = {0}, nonzero = 0, top = 0;
    element before[MAX_STRIDE] = {0};
    for (uint first = 0; first < ROW_ELEMENTS; first += GROUP) {
        element used[MAX_STRIDE] = {0};
#pragma unroll
        for (uint i = 0; i < GROUP; i++) {
            element value = row[first + i];
#pragma unroll
            for (uint stride = MAX_STRIDE; stride > 0; stride--) {
                if (first > 0 || i >= stride)
                    used[stride - 1] |= significant((element)(value - before[stride - 1]));
                before[stride - 1] = stride > 1 ? before[stride - 2] : value;
            }
            nonzero += value != 0;
            top = max(top, exponent_of(value));
        }
#pragma unroll
        for (uint stride = 1; stride <= MAX_STRIDE; stride++) {
            uint whole = first == 0 ? stride : 0;
            sizes[stride] += WIDTH_BITS + whole * BITS + (GROUP - whole) * width_of(used[stride - 1]);
        }
    }
    sizes[SPARSE] = ROW_ELEMENTS + nonzero * BITS;
    sizes[EXPONENT] = EXPONENT_BITS + ROW_ELEMENTS * (CODE_BITS + REST_BITS);
    for (uint i = 0; BITS > 8 && i < ROW_ELEMENTS; i++)
        sizes[EXPONENT] += top - exponent_of(row[i]) >= ESCAPE ? EXPONENT_BITS : 0;

    uint best = UINT_MAX;
#pragma unroll
    for (uint candidate = 1; candidate <= (BITS > 8 ? EXPONENT : SPARSE); candidate++) {
        if (sizes[candidate] < best) {
            best = sizes[candidate];
            *code = candidate;
        }
    }
    *top_exponent = top;
    return nonzero ? min((CODE_BITS + best + 7) / 8, (uint)ROW_BYTES) : 0;
}

void put_differences(Writer *writer, local const element *row, uint stride)
{
    for (uint first = 0; first < ROW_ELEMENTS; first += GROUP) {
        element values[GROUP], used = 0;
#pragma unroll
        for (uint i = 0; i < GROUP; i++) {
            values[i] = row[first + i];
            if (i >= MAX_STRIDE || first + i >= stride) {
                values[i] -= row[first + i - stride];
                used |= significant(values[i]);
            }
        }
        uint width = width_of(used);
        put(writer, width, WIDTH_BITS);
#pragma unroll
        for (uint i = 0; i < GROUP; i++)
            put_element(writer, values[i], i >= MAX_STRIDE || first + i >= stride ? width : BITS);
    }
}

void get_differences(Reader *reader, local element *row, uint stride)
{
    for (uint first = 0; first < ROW_ELEMENTS; first += GROUP) {
        uint width = min(get(reader, WIDTH_BITS), (uint)BITS);
        element sign = width ? (element)((element)1 << (width - 1)) : 0;
#pragma unroll
        for (uint i = 0; i < GROUP; i++) {
            if (i >= MAX_STRIDE || first + i >= stride)
                row[first + i] = row[first + i - stride] + ((get_element(reader, width) ^ sign) - sign);
            else
                row[first + i] = get_element(reader, BITS);
        }
    }
}

void put_row(Writer *writer, local const element *row, uint len, uint code, uint top_exponent)
{
    if (len == ROW_BYTES) {
        for (uint i = 0; i < ROW_ELEMENTS; i++)
            put_element(writer, row[i], BITS);
        return;
    }
    put(writer, code, CODE_BITS);
    if (code <= MAX_STRIDE) {
        put_differences(writer, row, code);
    } else if (code == SPARSE) {
        for (uint i = 0; i < ROW_ELEMENTS; i++) {
            put(writer, row[i] != 0, 1);
            put_element(writer, row[i], row[i] ? BITS : 0);
        }
    } else {
        put(writer, top_exponent, EXPONENT_BITS);
        for (uint i = 0; i < ROW_ELEMENTS; i++) {
            uint distance = min(top_exponent - exponent_of(row[i]), (uint)ESCAPE);
            put(writer, distance, CODE_BITS);
            put_element(writer, rotate(row[i], (element)1), distance == ESCAPE ? BITS : REST_BITS);
        }
    }
}

/* Returns whether the row was valid, and had the length `len`. */
bool get_row(Reader *reader, local element *row, uint len)
{
    uint began = reader->bit;
    if (len == 0 || len == ROW_BYTES) {
        for (uint i = 0; i < ROW_ELEMENTS; i++)
            row[i] = len ? get_element(reader, BITS) : 0;
        return true;
    }
    uint code = get(reader, CODE_BITS);
    if (code >= 1 && code <= MAX_STRIDE) {
        get_differences(reader, row, code);
    } else if (code == SPARSE) {
        for (uint i = 0; i < ROW_ELEMENTS; i++)
            row[i] = get_element(reader, get(reader, 1) * BITS);
    } else if (BITS > 8 && code == EXPONENT) {
        uint top_exponent = get(reader, EXPONENT_BITS);
        for (uint i = 0; i < ROW_ELEMENTS; i++) {
            uint distance = get(reader, CODE_BITS);
            element value = get_element(reader, distance == ESCAPE ? BITS : REST_BITS);
            value |= distance == ESCAPE ? 0 : (element)((element)(top_exponent - distance) << REST_BITS);
            row[i] = rotate(value, (element)(BITS - 1));
        }
    } else {
        return false;
    }
    return (reader->bit - began + 7) / 8 == len;
}

/* ---- Blocks ---- */

/* Where this work-item's row begins among the block's bytes. `words` gets the block's length. */
uint locate_row(local const uchar *lengths, uint *words)
{
    uint start = ROWS, end = ROWS;
    for (uint row = 0; row < ROWS; row++) {
        uint len = min((uint)lengths[row], (uint)ROW_BYTES);
        start += row < get_local_id(0) ? len : 0;
        end += len;
    }
    *words = (end + 3) / 4;
    return start;
}

/* A block's checksum is its seed plus this for each of its words. */
uint checksum_term(uint word, uint index) { return (word ^ word >> 15) * (2 * index + 1) * 0x9e3779b1u; }

uint checksum_seed(uint len) { return len + BITS + (uint)get_group_id(0) * 0x85ebca6bu; }

/* Where a word of the block lies in local memory. */
uint padded(uint word) { return word / ROW_WORDS * PITCH + word % ROW_WORDS; }

bool is_whole_and_aligned(global const uchar *block, uint left)
{
    return left >= BLOCK_BYTES && (uintptr_t)block % 4 == 0;
}

/* The stream's header must be zero beforehand. Blocks that would end past `capacity` words are counted
 * in the header and not written. */
kernel __attribute__((reqd_work_group_size(ROWS, 1, 1))) void
encode(global const uchar *plain, ulong offset, uint len, global uint *stream, uint capacity)
{
    local ulong aligned_rows[ROWS * PITCH / 2];
    local uint packed[PACKED_WORDS], checksum, block_start;
    local uint *rows = (local uint *)aligned_rows;
    uint id = get_local_id(0), block = get_group_id(0), left = len - block * BLOCK_BYTES;
    plain += offset + block * BLOCK_BYTES;

    if (is_whole_and_aligned(plain, left)) {
#pragma unroll 16
        for (uint i = 0; i < ROW_WORDS; i++)
            rows[padded(i * ROWS + id)] = ((global const uint *)plain)[i * ROWS + id];
    } else {
        for (uint at = id; at < BLOCK_BYTES; at += ROWS)
            ((local uchar *)rows)[padded(at / 4) * 4 + at % 4] = at < left ? plain[at] : 0;
    }
    for (uint i = id; i < PACKED_WORDS; i += ROWS)
        packed[i] = 0;
    if (id == 0)
        checksum = checksum_seed(len);
    barrier(CLK_LOCAL_MEM_FENCE);

    local const element *row = (local const element *)(rows + id * PITCH);
    uint code = 0, top_exponent, words, row_len = choose_code(row, &code, &top_exponent);
    local uchar *lengths = (local uchar *)packed;
    lengths[id] = (uchar)row_len;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint start = locate_row(lengths, &words);
    if (id == 0)
        block_start = TABLE + 2 * (uint)get_num_groups(0) + atomic_add(stream + PAYLOAD_WORDS, words);
    if (row_len > 0) {
        Writer writer = {packed + start / 4, 0, start % 4 * 8};
        put_row(&writer, row, row_len, code, top_exponent);
        atomic_or(writer.word, (uint)writer.pending);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    uint sum = 0;
    for (uint i = id; i < words && block_start + words <= capacity; i += ROWS) {
        stream[block_start + i] = packed[i];
        sum += checksum_term(packed[i], i);
    }
    atomic_add(&checksum, sum);
    barrier(CLK_LOCAL_MEM_FENCE);

    if (id == 0 && block_start + words <= capacity) {
        stream[TABLE + 2 * block] = block_start;
        stream[TABLE + 2 * block + 1] = checksum;
    }
}

/* It trusts nothing in the stream, whose length is `stream_words`. A damaged block is not written, and sets
 * the word DAMAGED of the header. */
kernel __attribute__((reqd_work_group_size(ROWS, 1, 1))) void
decode(global uchar *plain, ulong offset, uint len, global uint *stream, uint stream_words)
{
    local ulong aligned_rows[ROWS * PITCH / 2];
    local uint packed[PACKED_WORDS], checksum, faults;
    local uint *rows = (local uint *)aligned_rows;
    uint id = get_local_id(0), block = get_group_id(0), left = len - block * BLOCK_BYTES;
    plain += offset + block * BLOCK_BYTES;

    uint table_end = TABLE + 2 * (uint)get_num_groups(0);
    bool has_table = table_end <= stream_words && stream[PAYLOAD_WORDS] == stream_words - table_end;
    uint block_start = has_table ? stream[TABLE + 2 * block] : 0;
    uint available = block_start >= table_end ? sub_sat(stream_words, block_start) : 0;
    packed[id] = id < available ? stream[block_start + id] : 0;
    if (id == 0) {
        checksum = checksum_seed(len) - (has_table ? stream[TABLE + 2 * block + 1] : 0);
        faults = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    uint words, start = locate_row((local const uchar *)packed, &words), sum = 0;
    uint row_len = ((local const uchar *)packed)[id], readable = min(words, available);
#pragma unroll 4
    for (uint i = id; i < words + OVERRUN_WORDS; i += ROWS) {
        uint word = i < readable ? stream[block_start + i] : 0;
        sum += checksum_term(word, i);
        if (i >= ROWS / 4)
            packed[i] = word;
    }
    atomic_add(&checksum, sum);
    barrier(CLK_LOCAL_MEM_FENCE);

    Reader reader = {packed, start * 8};
    if (checksum != 0 || words > available || row_len > ROW_BYTES ||
        !get_row(&reader, (local element *)(rows + id * PITCH), row_len))
        atomic_or(&faults, 1u);
    barrier(CLK_LOCAL_MEM_FENCE);

    if (faults) {
        atomic_or(stream + DAMAGED, 1u);
    } else if (is_whole_and_aligned(plain, left)) {
#pragma unroll 8
        for (uint i = 0; i < ROW_WORDS; i++)
            ((global uint *)plain)[i * ROWS + id] = rows[padded(i * ROWS + id)];
    } else {
        for (uint at = id; at < min(left, (uint)BLOCK_BYTES); at += ROWS)
            plain[at] = ((local const uchar *)rows)[padded(at / 4) * 4 + at % 4];
    }
}

/* The kernels of a stencil code that moves its halos by hand. An array has nx x ny x nz cells of its own, and
 * one ghost cell on each side. */

kernel void stencil(global const uint *now, global uint *next, uint nx, uint ny, uint nz)
{
    uint cell = get_global_id(0), row = nx + 2, slice = row * (ny + 2);
    if (cell < nx * ny * nz) {
        uint at = cell % nx + 1 + (cell / nx % ny + 1) * row + (cell / nx / ny + 1) * slice;
        next[at] = now[at] + 3 * now[at - 1] + 5 * now[at + 1] + 7 * now[at - row] + 11 * now[at + row] +
                   13 * now[at - slice] + 17 * now[at + slice];
    }
}

/* Packs, or unpacks, two faces of width x width cells, which start at `first` and `apart` cells further on. */
kernel void move_faces(global uint *cells, global uint *packed, uint unpack, uint width, uint first, uint apart,
                       uint column_step, uint row_step)
{
    uint cell = get_global_id(0);
    if (cell < 2 * width * width) {
        uint at = first + cell % width * column_step + cell / width % width * row_step + cell / width / width * apart;
        if (unpack) cells[at] = packed[cell];
        else packed[cell] = cells[at];
    }
}

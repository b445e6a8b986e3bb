//! One slab of the block in `heat` and `mpi_heat`: its buffers and its kernels.

use std::ops::Range;

use anyhow::{Context, Result};
use clferry::{Buffer, Decomposition, Device, GridBlock, Kernel, KernelArg, Transfer};
use rayon::prelude::*;

use crate::support;

/// Outside the block it is 0 degrees. The weights are powers of two, so devices agree exactly.
const SOURCE: &str = "
    kernel void warm(global const float *now, global float *next, uint first_plane) {
        size_t x = get_global_id(0), y = get_global_id(1);
        size_t nx = get_global_size(0), ny = get_global_size(1);
        size_t i = ((first_plane + get_global_id(2)) * ny + y) * nx + x;
        float sides = (x > 0 ? now[i - 1] : 0) + (x + 1 < nx ? now[i + 1] : 0);
        float ends = (y > 0 ? now[i - nx] : 0) + (y + 1 < ny ? now[i + nx] : 0);
        next[i] = now[i] * 0.25f + (sides + ends + (now[i - nx * ny] + now[i + nx * ny])) * 0.125f;
    }";

/// Cuts a block of `size` along z, and gives each slab a ghost plane below and above.
pub fn decomposition(size: [usize; 3], slabs: usize) -> Result<Decomposition> {
    Ok(Decomposition::new(size, [1, 1, slabs], [0, 0, 1])?)
}

pub struct Slab {
    /// This step's temperatures, and room for the next. Planes 1 to `size[2]` are the slab's own.
    pub fields: [Buffer<f32>; 2],
    pub size: [usize; 3],
    kernel: Kernel,
}

impl Slab {
    pub fn new(device: &Device, whole: &[f32], part: GridBlock) -> Result<Self> {
        let field = || device.alloc(part.padded.iter().product());
        let slab = Self {
            fields: [field()?, field()?],
            size: part.size,
            kernel: device.build_kernel(SOURCE, "warm")?,
        };
        let own = slab.own_planes()?;
        own.write(&whole[part.origin[2] * part.size[0] * part.size[1]..][..own.len()])?;
        Ok(slab)
    }

    fn planes_of(&self, field: usize, planes: Range<usize>) -> Result<Buffer<f32>> {
        let plane = self.size[0] * self.size[1];
        Ok(self.fields[field].slice(planes.start * plane..planes.end * plane)?)
    }

    /// Some planes of this step's temperatures.
    pub fn planes(&self, planes: Range<usize>) -> Result<Buffer<f32>> {
        self.planes_of(0, planes)
    }

    pub fn own_planes(&self) -> Result<Buffer<f32>> {
        self.planes(1..self.size[2] + 1)
    }

    /// The engine is told exactly which planes the kernel uses, so it waits for nothing else.
    fn compute(&self, planes: Range<usize>) -> Result<Transfer> {
        let (read, written) =
            (self.planes(planes.start - 1..planes.end + 1)?, self.planes_of(1, planes.clone())?);
        let args = [
            KernelArg::read(&read),
            KernelArg::write(&written),
            KernelArg::value(planes.start as u32),
        ];
        // SAFETY: the kernel reads and writes only the planes that are declared.
        Ok(unsafe { self.kernel.launch(&args, &[self.size[0], self.size[1], planes.len()]) }?)
    }

    /// The planes that do not depend on the ghost planes.
    pub fn compute_interior(&self) -> Result<Transfer> {
        self.compute(if self.size[2] > 2 { 2..self.size[2] } else { 1..1 })
    }

    /// Computes the first and the last plane, which completes the step.
    pub fn compute_faces(&mut self) -> Result<[Transfer; 2]> {
        let launched = [self.compute(1..2)?, self.compute(self.size[2]..self.size[2] + 1)?];
        self.fields.swap(0, 1);
        Ok(launched)
    }
}

/// The arguments `--size=X,Y,Z` and `--steps=N`.
pub fn size_and_steps() -> Result<([usize; 3], usize)> {
    let size = support::option("size").unwrap_or("128,128,96".into());
    let size: Vec<usize> = size.split(',').map(str::parse).collect::<Result<_, _>>()?;
    let steps = support::option("steps").map_or(Ok(15), |steps| steps.parse())?;
    Ok((*size.as_array().context("--size takes three numbers")?, steps))
}

/// A hot ball in a block that is lukewarm in patches.
pub fn initial_block([nx, ny, nz]: [usize; 3]) -> Vec<f32> {
    let initial = |i: usize| {
        let at = [(i % nx, nx), (i / nx % ny, ny), (i / nx / ny, nz)];
        let distance: f32 =
            at.iter().map(|&(at, count)| (at as f32 / count as f32 - 0.5).powi(2)).sum();
        if distance < 0.08 {
            100.0
        } else {
            (at.iter().map(|at| at.0 / 8).sum::<usize>() % 2 * 20) as f32
        }
    };
    (0..nx * ny * nz).into_par_iter().map(initial).collect()
}

//! Solves Poisson's equation by conjugate gradients on two devices, in an app that has its own
//! `opencl3` contexts, queues and buffers. clferry moves the halo and adds up the dot products.
//!
//! No call of clferry's is `unsafe`, and the app never waits for a queue: each transfer follows them.
#![allow(unsafe_code, reason = "`opencl3` makes buffers and launches kernels by unsafe calls")]

mod support;

use anyhow::{Result, anyhow, ensure};
use clferry::{Decomposition, Engine, Reduction};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR};
use opencl3::program::Program;

/// The grid's edge. Each device has half of the rows, with a ghost row below and above them.
const N: usize = 64;
const OWN: usize = N * N / 2;

const SOURCE: &str = "
    kernel void laplacian(global float *to, global const float *from, float unused) {
        int x = get_global_id(0) % N, i = N + get_global_id(0);
        float sides = (x > 0 ? from[i - 1] : 0) + (x + 1 < N ? from[i + 1] : 0);
        to[i] = 4 * from[i] - sides - from[i - N] - from[i + N];
    }
    kernel void add_scaled(global float *to, global const float *from, float factor) {
        to[N + get_global_id(0)] += factor * from[N + get_global_id(0)];
    }
    kernel void scale_and_add(global float *to, global const float *from, float factor) {
        to[N + get_global_id(0)] = factor * to[N + get_global_id(0)] + from[N + get_global_id(0)];
    }
    kernel void column_dots(global const float *a, global const float *b, global float *sums) {
        float sum = 0;
        for (int i = N + get_global_id(0); i < N + N * N / 2; i += N) sum += a[i] * b[i];
        sums[get_global_id(0)] = sum;
    }";

/// The solution, the residual, the search direction, and the matrix times that direction.
const X: usize = 0;
const R: usize = 1;
const P: usize = 2;
const Q: usize = 3;

/// The app's own objects on one device.
struct Half {
    queue: CommandQueue,
    program: Program,
    vectors: Vec<Buffer<f32>>,
    sums: Buffer<f32>,
}

impl Half {
    fn new(selector: &str, right_side: &[f32]) -> Result<Self> {
        // clferry only looks the device up here; an app has its own way.
        let device = Engine::new()?.open(selector)?.raw_device();
        let context = Context::from_device(&device.into())?;
        let program = Program::create_and_build_from_source(&context, SOURCE, &format!("-DN={N}"));
        let buffer = |values: &[f32]| {
            // SAFETY: the driver copies the values before the call returns.
            unsafe {
                Buffer::create(
                    &context,
                    CL_MEM_COPY_HOST_PTR,
                    values.len(),
                    values.as_ptr().cast_mut().cast(),
                )
            }
        };
        let (zeros, padded) = ([0.0; OWN + 2 * N], [&[0.0; N], right_side, &[0.0; N]].concat());
        Ok(Self {
            queue: CommandQueue::create_default(&context, 0)?,
            program: program.map_err(|log| anyhow!(log))?,
            vectors: vec![buffer(&zeros)?, buffer(&padded)?, buffer(&padded)?, buffer(&zeros)?],
            sums: buffer(&[0.0; N])?,
        })
    }

    /// Launches a kernel on two vectors, with a third argument, and does not wait for it.
    fn launch<T>(&self, name: &str, [a, b]: [usize; 2], third: &T, items: usize) -> Result<()> {
        let kernel = Kernel::create(&self.program, name)?;
        let mut launch = ExecuteKernel::new(&kernel);
        // SAFETY: each kernel takes these arguments, and stays within the vectors.
        unsafe {
            launch.set_arg(&self.vectors[a]).set_arg(&self.vectors[b]).set_arg(third);
            launch.set_global_work_size(items).enqueue_nd_range(&self.queue)?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let selectors = support::selectors(2)?;
    let right_side: Vec<f32> =
        (0..N * N).map(|i| (i % 7) as f32 - 3.0 + (i / OWN) as f32).collect();
    let halves = [
        Half::new(&selectors[0], &right_side[..OWN])?,
        Half::new(&selectors[1], &right_side[OWN..])?,
    ];
    let on_both = |name, vectors, factor: f32| {
        halves.iter().try_for_each(|half| half.launch(name, vectors, &factor, OWN))
    };

    let engine = Engine::new()?;
    let queues = [engine.queue(&halves[0].queue)?, engine.queue(&halves[1].queue)?];
    let both = |of: &dyn Fn(&Half) -> &Buffer<f32>| {
        anyhow::Ok([queues[0].buffer(of(&halves[0]))?, queues[1].buffer(of(&halves[1]))?])
    };
    let mut halo = engine.exchange();
    halo.add_halos(
        &Decomposition::new([N, N, 1], [1, 2, 1], [0, 1, 0])?,
        &both(&|half| &half.vectors[P])?,
    )?;
    let group = engine.group(&queues.each_ref().map(|queue| queue.device().clone()))?;
    let sums = both(&|half| &half.sums)?;
    let dot = |a, b| {
        halves.iter().try_for_each(|half| half.launch("column_dots", [a, b], &half.sums, N))?;
        group.reduce(Reduction::Sum, &sums, &sums[0])?;
        anyhow::Ok(sums[0].to_vec()?.iter().sum::<f32>())
    };

    let (mut residual, mut steps) = (dot(R, R)?, 0);
    while residual > 1e-6 {
        ensure!(steps < 10 * N, "the solver does not converge");
        halo.run()?;
        on_both("laplacian", [Q, P], 0.0)?;
        let length = residual / dot(P, Q)?;
        on_both("add_scaled", [X, P], length)?;
        on_both("add_scaled", [R, Q], -length)?;
        let previous = std::mem::replace(&mut residual, dot(R, R)?);
        on_both("scale_and_add", [P, R], residual / previous)?;
        steps += 1;
    }

    let [lower, upper] =
        both(&|half| &half.vectors[X])?.map(|half| half.slice(N..N + OWN)?.to_vec());
    let x = [lower?, upper?].concat();
    let at =
        |column: usize, row: usize| if column < N && row < N { x[row * N + column] } else { 0.0 };
    let error = |i: usize| {
        let (column, row) = (i % N, i / N);
        let around = at(column.wrapping_sub(1), row)
            + at(column + 1, row)
            + at(column, row.wrapping_sub(1))
            + at(column, row + 1);
        (4.0 * x[i] - around - right_side[i]).abs()
    };
    ensure!((0..N * N).all(|i| error(i) < 1e-2), "the solution does not satisfy the equation");
    println!("{N} × {N} unknowns were solved in {steps} steps, and the host agrees");
    Ok(())
}

//! Feeds a device with batches that the host prepares meanwhile, and prints where the time went.
#![allow(unsafe_code)]

mod support;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clferry::{Engine, KernelArg};

const LEN: usize = 1 << 21;
const BATCHES: u32 = 64;
const SOURCE: &str = "
    kernel void accumulate(global const uint *batch, global uint *totals) {
        totals[get_global_id(0)] += batch[get_global_id(0)];
    }";

/// Stands for reading and decoding a sample.
fn sample(batch: u32, index: usize) -> u32 {
    (index as u32 ^ batch).wrapping_mul(2_654_435_761) >> 8
}

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let device = support::open(&engine, 1)?.remove(0);
    let (kernel, totals) = (device.build_kernel(SOURCE, "accumulate")?, device.alloc::<u32>(LEN)?);

    let preparing = Arc::new(Mutex::new(Duration::ZERO));
    let (clock, mut numbers) = (preparing.clone(), 0..BATCHES);
    let feed = device.feed(LEN, 2, move |batch: &mut [u32]| {
        let (began, Some(number)) = (Instant::now(), numbers.next()) else { return Ok(0) };
        batch.iter_mut().enumerate().for_each(|(index, value)| *value = sample(number, index));
        *clock.lock().map_err(|error| error.to_string())? += began.elapsed();
        Ok(batch.len())
    })?;

    let (began, mut computing) = (Instant::now(), Duration::ZERO);
    for batch in feed {
        let batch = batch?;

        // SAFETY: the kernel reads each element of both buffers, and writes those of `totals`.
        let step = unsafe {
            kernel.launch(&[KernelArg::read(&batch), KernelArg::update(&totals)], &[LEN])
        }?;
        computing += step.wait()?.elapsed;
    }
    let (all, preparing) = (began.elapsed(), preparing.lock().map_or(Duration::ZERO, |time| *time));

    println!("{BATCHES} batches of {} MiB in {all:.1?}", (LEN * 4) >> 20);
    println!("  in kernels:            {computing:.1?}");
    println!("  waiting for a batch:   {:.1?}", all.saturating_sub(computing));
    println!("  preparing, meanwhile:  {preparing:.1?}");
    let expected =
        (0..LEN).map(|index| (0..BATCHES).map(|batch| sample(batch, index)).sum::<u32>());
    ensure!(totals.to_vec()?.into_iter().eq(expected), "the totals are wrong");
    Ok(())
}

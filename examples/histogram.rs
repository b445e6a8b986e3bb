//! The histogram of an image whose tiles lie on several devices, in two ways: each device counts
//! its own tile and the counts are combined, or every tile is shipped to one device.
#![allow(unsafe_code)]

mod support;

use std::time::Instant;

use anyhow::{Result, ensure};
use clferry::{Buffer, Engine, Kernel, KernelArg, Reduction};

const PIXELS: usize = 8191 * 8191;
const BINS: usize = 256;

/// Each work-group counts in local memory, and adds that to the whole.
const SOURCE: &str = "
    kernel void count(global const uchar *pixels, global uint *bins, uint len) {
        local uint own[256];
        for (uint i = get_local_id(0); i < 256; i += get_local_size(0)) own[i] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        uint first = get_global_id(0) * 256;
        for (uint i = first; i < min(first + 256, len); i++) atomic_inc(own + pixels[i]);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint i = get_local_id(0); i < 256; i += get_local_size(0)) atomic_add(bins + i, own[i]);
    }";

fn count(kernel: &Kernel, pixels: &Buffer<u8>) -> Result<Buffer<u32>> {
    let bins = pixels.device().alloc(BINS)?;
    let args =
        [KernelArg::read(pixels), KernelArg::update(&bins), KernelArg::value(pixels.len() as u32)];
    // SAFETY: the kernel reads the pixels and updates the bins, both of which are whole buffers.
    unsafe { kernel.launch(&args, &[pixels.len().div_ceil(256).next_multiple_of(256)]) }?;
    Ok(bins)
}

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let devices = support::open_any(&engine)?;
    let group = engine.group(&devices)?;
    let kernels: Vec<_> = devices
        .iter()
        .map(|device| device.build_kernel(SOURCE, "count"))
        .collect::<Result<_, _>>()?;

    let image: Vec<u8> = (0..PIXELS).map(|i| ((i % 8191) * (i / 8191) / 4099) as u8).collect();
    let mut expected = vec![0u32; BINS];
    image.iter().for_each(|&pixel| expected[pixel as usize] += 1);
    let tile = |(rank, device): (usize, &clferry::Device)| {
        device.upload(&image[group.share(PIXELS, rank)])
    };
    let tiles: Vec<_> = devices.iter().enumerate().map(tile).collect::<Result<_, _>>()?;
    let whole = devices[0].alloc(PIXELS)?;

    let count_first = || -> Result<_> {
        let bins: Vec<_> = kernels
            .iter()
            .zip(&tiles)
            .map(|(kernel, tile)| count(kernel, tile))
            .collect::<Result<_>>()?;
        let moved = group.reduce(Reduction::Sum, &bins, &bins[0])?;
        Ok((bins[0].to_vec()?, moved.wait()?.bytes))
    };
    let ship_first = || -> Result<_> {
        let moved = group.gather(&tiles, &whole)?;
        Ok((count(&kernels[0], &whole)?.to_vec()?, moved.wait()?.bytes))
    };
    let ways: [(_, &dyn Fn() -> Result<_>); 2] =
        [("count, then combine", &count_first), ("ship, then count", &ship_first)];
    for (name, way) in ways {
        way()?; // builds kernels and pins memory
        let began = Instant::now();
        let (bins, bytes) = way()?;
        println!("{name:<20} {bytes:>9} bytes copied, {:.2?}", began.elapsed());
        ensure!(bins == expected, "the histogram is wrong");
    }
    Ok(())
}

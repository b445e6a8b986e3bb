//! A kernel on one device, a copy, and a kernel on the other, with no wait between them.
#![allow(unsafe_code)]

mod support;

use anyhow::{Result, ensure};
use clferry::{Buffer, Engine, KernelArg};

const SOURCE: &str = "
    kernel void scale_and_add(global uint *values, uint factor, uint term) {
        size_t i = get_global_id(0);
        values[i] = values[i] * factor + term;
    }";

fn scale_and_add(values: &Buffer<u32>, factor: u32, term: u32) -> Result<()> {
    let kernel = values.device().build_kernel(SOURCE, "scale_and_add")?;
    let args = [KernelArg::update(values), KernelArg::value(factor), KernelArg::value(term)];
    // SAFETY: the kernel reads and writes each element of `values`, a whole buffer, and no more.
    unsafe { kernel.launch(&args, &[values.len()]) }?;
    Ok(())
}

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let devices = support::open(&engine, 2)?;
    let input: Vec<u32> = (0..1 << 22).collect();
    let x = devices[0].upload(&input)?;
    let y = devices[1].alloc::<u32>(x.len())?;

    // Each step waits for the one before it, because they name the same bytes.
    scale_and_add(&x, 3, 1)?;
    let copy = engine.copy(&x, &y)?;
    scale_and_add(&y, 2, 5)?;

    let expected: Vec<_> = input.iter().map(|value| (value * 3 + 1) * 2 + 5).collect();
    ensure!(y.to_vec()? == expected, "the result is wrong");
    println!("{} values are right; the copy went by {}", y.len(), copy.wait()?.route);
    Ok(())
}

//! Heat spreading through a 3D block that is cut into slabs, one for each device. Each step's halo
//! exchange runs while the slabs' interiors are computed.
//!
//! Arguments: device selectors, `--size=X,Y,Z`, `--steps=N`, and `--png=FILE` for a slice.
#![allow(unsafe_code)]

#[path = "support/slab.rs"]
mod slab;
mod support;

use std::time::Instant;

use anyhow::{Result, ensure};
use clferry::{Engine, Exchange};
use rayon::prelude::*;
use slab::Slab;

/// `halos` has an exchange for each of a slab's two fields, in the same order.
fn step(slabs: &mut [Slab], halos: &mut [Exchange; 2], overlap: bool) -> Result<()> {
    halos[0].start()?;
    if !overlap {
        halos[0].join()?;
    }
    let mut kernels: Vec<_> = slabs.iter().map(Slab::compute_interior).collect::<Result<_>>()?;
    halos[0].join()?;
    for slab in slabs {
        kernels.extend(slab.compute_faces()?);
    }
    halos.swap(0, 1);
    Ok(kernels.iter().try_for_each(|kernel| kernel.wait().map(drop))?)
}

fn step_on_host(now: &[f32], next: &mut [f32], [nx, ny, nz]: [usize; 3]) {
    next.par_chunks_mut(nx).enumerate().for_each(|(row, values)| {
        for (x, value) in values.iter_mut().enumerate() {
            let i = row * nx + x;
            let pair = |at: usize, count: usize, stride: usize| {
                (if at > 0 { now[i - stride] } else { 0.0 })
                    + (if at + 1 < count { now[i + stride] } else { 0.0 })
            };
            *value = now[i] * 0.25
                + (pair(x, nx, 1) + pair(row % ny, ny, nx) + pair(row / ny, nz, nx * ny)) * 0.125;
        }
    });
}

/// The slice at the middle of y, which crosses every slab.
fn write_png(path: &str, block: &[f32], [nx, ny, nz]: [usize; 3]) -> Result<()> {
    let values = (0..nz).flat_map(|z| &block[(z * ny + ny / 2) * nx..][..nx]);
    let pixels: Vec<_> = values
        .flat_map(|heat| [0.0, 1.0, 2.0].map(|from| ((heat * 0.03 - from) * 255.0) as u8))
        .collect();
    let mut encoder = png::Encoder::new(std::fs::File::create(path)?, nx as u32, nz as u32);
    encoder.set_color(png::ColorType::Rgb);
    Ok(encoder.write_header()?.write_image_data(&pixels)?)
}

fn main() -> Result<()> {
    let engine = Engine::new()?;
    let devices = support::open_any(&engine)?;
    let (size @ [nx, ny, nz], steps) = slab::size_and_steps()?;
    ensure!(
        nx * ny * steps > 0 && nz >= devices.len(),
        "it takes a step, and a plane for each device"
    );

    let mut expected = slab::initial_block(size);
    let grid = slab::decomposition(size, devices.len())?;
    let slab = |(device, part)| Slab::new(device, &expected, part);
    let mut slabs: Vec<_> = devices.iter().zip(grid.blocks()).map(slab).collect::<Result<_>>()?;
    let mut halos = [engine.exchange(), engine.exchange()];
    for (field, exchange) in halos.iter_mut().enumerate() {
        let buffers: Vec<_> = slabs.iter().map(|slab| slab.fields[field].clone()).collect();
        exchange.add_halos(&grid, &buffers)?;
    }

    // The three take turns. An exchange alone sends the same planes again, which changes nothing.
    step(&mut slabs, &mut halos, true)?; // drivers finish building kernels at their first launch
    let mut times = [const { Vec::new() }; 3];
    for which in (0..steps).flat_map(|_| 0..3) {
        let began = Instant::now();
        if which < 2 {
            step(&mut slabs, &mut halos, which == 0)?;
        } else {
            halos[0].run()?;
        }
        times[which].push(began.elapsed().as_secs_f64() * 1e3);
    }
    let [with, without, alone] =
        times.map(|mut times| *times.select_nth_unstable_by(steps / 2, f64::total_cmp).1);
    println!("{nx} × {ny} × {nz} in {} slabs; median time per step:", slabs.len());
    println!("  with overlap:        {with:.3} ms\n  without overlap:     {without:.3} ms");
    if slabs.len() > 1 {
        println!(
            "  the exchange alone:  {alone:.3} ms, of which overlap hides {:.0}%",
            100.0 * (without - with) / alone
        );
    }

    let mut spare = expected.clone();
    for _ in 0..=2 * steps {
        step_on_host(&expected, &mut spare, size);
        std::mem::swap(&mut expected, &mut spare);
    }
    let found = slabs
        .iter()
        .map(|slab| Ok(slab.own_planes()?.to_vec()?))
        .collect::<Result<Vec<_>>>()?
        .concat();
    // Only a device that flushes tiny values to zero differs at all.
    ensure!(
        found.par_iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-20),
        "the result differs from the host's"
    );
    support::option("png").map_or(Ok(()), |path| write_png(&path, &found, size))
}

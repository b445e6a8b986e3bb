//! The solver of `heat`, with a slab for each MPI rank. Rank 0 then gathers the block, and compares
//! it with what a single process computes.
//!
//! Run it with `mpiexec -n 4`. Arguments: device selectors, `--size=X,Y,Z` and `--steps=N`.
#![allow(unsafe_code)]

#[path = "support/slab.rs"]
mod slab;
mod support;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clferry::Engine;
use clferry::mpi::Communicator;
use slab::Slab;

/// `neighbours` are the ranks below and above. The halos travel while the interior is computed.
fn step(comm: &Communicator, slab: &mut Slab, neighbours: [Option<i32>; 2]) -> Result<()> {
    let (mut requests, last) = (Vec::new(), slab.size[2]);
    for (rank, [ghost, own]) in neighbours.into_iter().zip([[0, 1], [last + 1, last]]) {
        if let Some(rank) = rank {
            requests.push(comm.irecv(&slab.planes(ghost..ghost + 1)?, rank, 0)?);
            requests.push(comm.isend(&slab.planes(own..own + 1)?, rank, 0)?);
        }
    }
    slab.compute_interior()?;
    requests.iter().try_for_each(|request| request.wait().map(drop))?;
    Ok(slab.compute_faces()?.iter().try_for_each(|kernel| kernel.wait().map(drop))?)
}

fn main() -> Result<()> {
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("no MPI")?;
    let engine = Engine::new()?;
    let comm = Communicator::new(&engine, &universe.world())?;
    let device = support::open_for_rank(&engine, &comm)?;
    let (rank, ranks) = (comm.rank(), comm.size());
    let (size @ [nx, ny, nz], steps) = slab::size_and_steps()?;
    ensure!(
        nx * ny * steps > 0 && nz >= ranks as usize,
        "it takes a step, and a plane for each rank"
    );

    let parts: Vec<_> = slab::decomposition(size, ranks as usize)?.blocks().collect();
    let block = slab::initial_block(size);
    let mut slab = Slab::new(&device, &block, parts[rank as usize])?;
    let neighbours = [rank - 1, rank + 1].map(|other| (0..ranks).contains(&other).then_some(other));
    let mut times = Vec::new();
    for _ in 0..steps {
        let began = Instant::now();
        step(&comm, &mut slab, neighbours)?;
        times.push(began.elapsed());
    }
    let own = comm.isend(&slab.own_planes()?, 0, 1)?;
    if rank > 0 {
        return Ok(own.wait().map(drop)?);
    }

    let gathered = device.alloc::<f32>(block.len())?;
    for (from, part) in (0..).zip(parts) {
        let planes = part.origin[2] * nx * ny..(part.origin[2] + part.size[2]) * nx * ny;
        comm.recv(&gathered.slice(planes)?, from, 1)?;
    }
    own.wait()?;
    let mut whole = Slab::new(
        &device,
        &block,
        slab::decomposition(size, 1)?.blocks().next().context("no block")?,
    )?;
    (0..steps).try_for_each(|_| step(&comm, &mut whole, [None; 2]))?;
    // Only a device that flushes tiny values to zero differs at all.
    let (found, expected) = (gathered.to_vec()?, whole.own_planes()?.to_vec()?);
    ensure!(
        found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-20) && expected != block,
        "the result differs from a single process's"
    );
    let median = times.select_nth_unstable(steps / 2).1;
    println!(
        "{nx} × {ny} × {nz} on {ranks} ranks: {median:.2?} a step, and the result of a single process"
    );
    Ok(())
}

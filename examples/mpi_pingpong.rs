//! Bounces a device buffer between ranks 0 and 1, by each path and in the usual way: a blocking read
//! into pinned memory, `MPI_Send`, `MPI_Recv` and a blocking write. A time is half a round trip.
//!
//! Run it with `mpiexec -n 2`. Arguments: device selectors, and `--sizes=BYTES,BYTES`.
#![allow(unsafe_code)]

mod support;

use std::ptr::{null, null_mut};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cl_sys::*;
use clferry::mpi::{Communicator, Path};
use clferry::{Buffer, Device, Engine};
use mpi::point_to_point::{send_receive, send_receive_into};
use mpi::topology::Process;
use mpi::traits::{Communicator as _, Destination, Source};

const ROUNDS: u64 = 5;

/// What an app without clferry has: a queue, and memory that stays mapped. Both last until exit.
struct Usual {
    queue: cl_command_queue,
    pinned: &'static mut [u64],
}

impl Usual {
    fn new(device: &Device, len: usize) -> Result<Self> {
        let (context, mut code) = (device.raw_context(), 0);
        // SAFETY: the handles are live, and the mapping is checked before it is used.
        unsafe {
            let queue = clCreateCommandQueue(context, device.raw_device(), 0, &raw mut code);
            let mem =
                clCreateBuffer(context, CL_MEM_ALLOC_HOST_PTR, 8 * len, null_mut(), &raw mut code);
            let access = CL_MAP_READ | CL_MAP_WRITE;
            let start = clEnqueueMapBuffer(
                queue,
                mem,
                1,
                access,
                0,
                8 * len,
                0,
                null(),
                null_mut(),
                &raw mut code,
            );
            ensure!(code == 0, "pinning gave {code}");
            start.write_bytes(0, 8 * len);
            Ok(Self { queue, pinned: std::slice::from_raw_parts_mut(start.cast(), len) })
        }
    }

    fn pass(&mut self, buffer: &Buffer<u64>, other: &Process<'_>, sending: bool) -> Result<()> {
        let (queue, mem, host) = (self.queue, buffer.raw(), &mut self.pinned[..buffer.len()]);
        let (bytes, mut code) = (size_of_val(host), 0);
        if sending {
            // SAFETY: the call blocks, and the engine has no work on the buffer.
            code |= unsafe {
                clEnqueueReadBuffer(
                    queue,
                    mem,
                    1,
                    0,
                    bytes,
                    host.as_mut_ptr().cast(),
                    0,
                    null(),
                    null_mut(),
                )
            };
            other.send(host);
        } else {
            other.receive_into(host);
            // SAFETY: as above.
            code |= unsafe {
                clEnqueueWriteBuffer(
                    queue,
                    mem,
                    1,
                    0,
                    bytes,
                    host.as_ptr().cast(),
                    0,
                    null(),
                    null_mut(),
                )
            };
        }
        ensure!(code == 0, "OpenCL gave {code}");
        Ok(())
    }
}

enum Method<'a> {
    Usual,
    /// No device: what MPI itself can carry.
    HostToHost,
    Clferry(&'a Communicator, Path),
}

fn main() -> Result<()> {
    // A path that fails its probe says why.
    env_logger::init_from_env(env_logger::Env::default().default_filter_or("warn"));
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("no MPI")?;
    let world = universe.world();
    ensure!(
        world.size() == 2,
        "it takes 2 ranks, not {}: run it with `mpiexec -n 2`",
        world.size()
    );
    let (rank, other) = (world.rank(), world.process_at_rank(1 - world.rank()));
    let sizes = support::option("sizes").unwrap_or("8,4096,65536,1048576,16777216".into());
    let lens: Vec<_> = sizes
        .split(',')
        .map(|bytes| Ok(bytes.parse::<usize>()?.div_ceil(8).max(1)))
        .collect::<Result<_>>()?;

    let engine = Engine::new()?;
    let paths = [Path::Network, Path::SharedRing, Path::SharedDevice];
    let comms: Vec<_> = paths
        .iter()
        .map(|&path| Communicator::with_path(&engine, &world, path))
        .collect::<Result<_, _>>()?;
    let device = support::open_for_rank(&engine, &comms[0])?;
    let longest = lens.iter().copied().max().unwrap_or(1);
    let (mut usual, both) =
        (Usual::new(&device, longest)?, [device.alloc::<u64>(longest)?, device.alloc(longest)?]);
    let (own, mut others) =
        (format!("{:36}", device.info().uuid.as_deref().unwrap_or_default()), [0; 36]);
    send_receive_into(own.as_bytes(), &other, &mut others[..], &other);
    let same_gpu =
        !device.info().shares_host_memory && !own.trim().is_empty() && own.as_bytes() == others;

    if rank == 0 {
        println!("{:>10}  {:24}{:>12}{:>10}{:>10}", "bytes", "method", "µs", "GB/s", "vs usual");
    }
    for len in lens {
        // Rank 0 sends the first and gets the second back. Rank 1 uses only the first.
        let ends = [both[0].slice(..len)?, both[1 - rank as usize].slice(..len)?];
        let mut host = vec![1u64; len];
        let mut methods = vec![Method::Usual, Method::HostToHost];
        for (comm, limit) in comms.iter().zip(paths) {
            // Each direction has its own probe, so the ranks compare what they got.
            let took =
                comm.send_recv(&ends[0], 1 - rank, &both[1].slice(..len)?, 1 - rank, 0)?.path;
            let (agreed, _): (bool, _) = send_receive(&(took == limit), &other, &other);
            if took == limit && agreed {
                methods.push(Method::Clferry(comm, limit));
            }
        }
        let mut times = vec![Vec::new(); methods.len()];
        for (round, index) in
            (0..ROUNDS).flat_map(|round| (0..methods.len()).map(move |index| (round, index)))
        {
            let stamp = (round << 48) + ((index as u64 + 1) << 40);
            host.iter_mut().zip(stamp..).for_each(|(word, number)| *word = number);
            if rank == 0 {
                ends[0].write(&host)?;
            }
            for _ in 0..((4 << 20) / len).clamp(2, 200) {
                let began = Instant::now();
                for (end, sending) in ends.iter().zip([rank == 0, rank != 0]) {
                    match (&methods[index], sending) {
                        (Method::Usual, _) => usual.pass(end, &other, sending)?,
                        (Method::HostToHost, true) => other.send(&host[..]),
                        (Method::HostToHost, false) => _ = other.receive_into(&mut host[..]),
                        (Method::Clferry(comm, _), true) => _ = comm.send(end, 1 - rank, 0)?,
                        (Method::Clferry(comm, _), false) => _ = comm.recv(end, 1 - rank, 0)?,
                    }
                }
                times[index].push(began.elapsed().as_secs_f64() / 2.0);
            }
            if !matches!(methods[index], Method::HostToHost) {
                host.fill(0);
                ends[1].read(&mut host)?;
                ensure!(
                    host.iter().zip(stamp..).all(|(&word, number)| word == number),
                    "wrong bytes arrived"
                );
            }
        }
        let median = |mut times: Vec<f64>| {
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        };
        let times: Vec<_> = times.into_iter().map(median).collect();
        for (method, time) in methods.iter().zip(&times).filter(|_| rank == 0) {
            let (name, label) = match method {
                Method::Usual => ("usual".into(), ""),
                Method::HostToHost => ("MPI, host to host".into(), ""),
                Method::Clferry(_, path) => {
                    (format!("clferry, {path}"), if same_gpu { "  same GPU" } else { "" })
                }
            };
            let (bytes, ratio) = (8 * len, times[0] / time);
            println!(
                "{bytes:>10}  {name:24}{:>12.1}{:>10.2}{ratio:>9.2}×{label}",
                time * 1e6,
                bytes as f64 / time / 1e9
            );
        }
    }
    Ok(())
}

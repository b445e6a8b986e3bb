//! The case `exchange`: each device sends faces to the other, from and to an app's own buffers.
#![allow(unsafe_code)]

use std::cell::RefCell;

use anyhow::Result;
use clferry::{DeviceKind, Engine, Exchange, Route};

use crate::bench::app::device::AppDevice;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::pattern::Pattern;
use crate::raw::{Kernel, Mem, Pinned};

/// It reads and writes a byte of each page. With a mask of 0 it changes nothing.
const SOURCE: &str =
    "kernel void touch(global uchar *all, uint mask) { all[get_global_id(0) * 4096] ^= mask; }";

/// One device's buffer, in which each face that it sends is followed by one that it receives.
struct Side<'a> {
    device: &'a AppDevice,
    mem: Mem,
    kernel: Kernel,
    pageable: RefCell<Vec<u8>>,
    pinned: RefCell<Pinned>,
}

struct Faces<'a> {
    sides: [Side<'a>; 2],
    count: usize,
    len: usize,
}

impl<'a> Faces<'a> {
    fn new(devices: [&'a AppDevice; 2], count: usize, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(count);
        // The memory is pinned by a GPU if there is one, which is the best that the baseline can do.
        let [a, b] = [0, 1].map(|side| {
            let (device, other) = (devices[side], devices[1 - side]);
            let pinner = if device.device.info().kind == DeviceKind::Cpu { other } else { device };
            anyhow::Ok(Side {
                device,
                mem: device.queue.alloc(bytes.saturating_mul(2))?,
                kernel: Kernel::build(&device.device, SOURCE, c"touch")?,
                pageable: vec![1; bytes].into(),
                pinned: pinner.queue.alloc_pinned(bytes)?.into(),
            })
        });
        Ok(Self { sides: [a?, b?], count, len })
    }

    fn buffer_len(&self) -> usize {
        2 * self.count * self.len
    }

    /// Where each face that is sent starts. The face that it becomes starts `len` bytes later.
    fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.buffer_len()).step_by(2 * self.len)
    }

    /// Each side, and the one that it sends to.
    fn directions(&self) -> [(&Side<'a>, &Side<'a>); 2] {
        [(&self.sides[0], &self.sides[1]), (&self.sides[1], &self.sides[0])]
    }

    fn exchange(&self, engine: &Engine) -> Result<Exchange> {
        // SAFETY: the handles are live, and each buffer is used in its own queue alone.
        let adopt = |side: &Side<'_>| unsafe {
            engine.adopt_queue(side.device.queue.handle)?.adopt_buffer::<u8>(side.mem.0)
        };
        let (mut exchange, len) = (engine.exchange(), self.len);
        for (from, to) in self.directions() {
            let (src, dst) = (adopt(from)?, adopt(to)?);
            for at in self.offsets() {
                exchange.add(&src.slice(at..at + len)?, &dst.slice(at + len..at + 2 * len)?)?;
            }
        }
        Ok(exchange)
    }

    fn by_hand_pageable(&self) -> Result<()> {
        for (from, to) in self.directions() {
            for (at, host) in self.offsets().zip(from.pageable.borrow_mut().chunks_mut(self.len)) {
                from.device.queue.read(&from.mem, at, host)?;
                to.device.queue.write(&to.mem, at + self.len, host)?;
            }
        }
        self.finish()
    }

    fn by_hand_pinned(&self) -> Result<()> {
        let enqueue_all = |write: bool| {
            self.directions().into_iter().try_for_each(|(from, to)| {
                for (at, host) in self.offsets().zip(from.pinned.borrow_mut().chunks_mut(self.len))
                {
                    // SAFETY: the host leaves the memory alone until the queues have finished.
                    unsafe {
                        match write {
                            false => from.device.queue.enqueue_read(false, &from.mem, at, host),
                            true => {
                                to.device.queue.enqueue_write(false, &to.mem, at + self.len, host)
                            }
                        }
                    }?;
                }
                if write { to } else { from }.device.queue.flush()
            })
        };
        [false, true].into_iter().try_for_each(|write| enqueue_all(write).and(self.finish()))
    }

    fn finish(&self) -> Result<()> {
        self.sides.iter().try_for_each(|side| side.device.wait())
    }

    fn method<'m>(
        &'m self,
        name: &'static str,
        after_kernel: bool,
        run: impl Fn() -> Result<Option<Route>> + 'm,
    ) -> Method<'m> {
        let (size, len) = (self.buffer_len(), self.len);
        let patterns = |pattern: Pattern| [pattern, pattern.other()];
        let prepare = move |pattern| {
            self.sides
                .iter()
                .zip(patterns(pattern))
                .try_for_each(|(side, own)| side.device.fill(&side.mem, size, own))
        };
        let run = move || {
            for Side { device, mem, kernel, .. } in self.sides.iter().filter(|_| after_kernel) {
                // SAFETY: the kernel touches the first byte of each page of the buffer.
                unsafe { kernel.launch(device.queue.handle, &[mem.0], &[0], size.div_ceil(4096)) }
                    .and(device.queue.flush())?;
            }
            run()
        };
        let verify = move |pattern| {
            let (mut found, mut right) = (vec![0; size], true);
            for ((_, to), sent) in self.directions().into_iter().zip(patterns(pattern)) {
                to.device.queue.read(&to.mem, 0, &mut found)?;
                right &= self.offsets().all(|at| sent.matches(at, &found[at + len..][..len]));
            }
            Ok(right)
        };
        Method { name, prepare: Box::new(prepare), run: Box::new(run), verify: Box::new(verify) }
    }
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    // These wait for the peer probes, which would otherwise run beside the first measurements.
    for [from, to] in [[bench.from, bench.to], [bench.to, bench.from]] {
        bench.engine.estimate(&from.device, &to.device, 3 * len)?;
    }
    for count in [1, 3] {
        let faces = Faces::new([bench.from, bench.to], count, len)?;
        let exchange = faces.exchange(bench.engine)?;
        for after_kernel in [false, true] {
            let timings = measure(&[
                faces.method("clferry", after_kernel, || Ok(Some(exchange.run()?.route))),
                faces.method("clferry-start-wait", after_kernel, || {
                    Ok(Some(exchange.start().and_then(|()| exchange.wait())?.route))
                }),
                faces.method("by-hand-pageable", after_kernel, || {
                    faces.by_hand_pageable().map(|()| None)
                }),
                faces.method("by-hand-pinned", after_kernel, || {
                    faces.by_hand_pinned().map(|()| None)
                }),
            ])?;
            let work = Work::between(
                "exchange",
                bench.from,
                bench.to,
                faces.buffer_len(),
                "by-hand-pinned",
            );
            bench.results.add(
                &Work { shape: Some(Shape::Faces { count, len, after_kernel }), ..work },
                &timings,
            );
        }
    }
    Ok(())
}

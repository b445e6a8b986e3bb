//! One more thread of a soak, which is an app with queues of its own. It changes its buffers in those queues,
//! and joins an exchange at each step, with no wait until the loop has ended.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use clferry::{Buffer, Device, Engine, Exchange};

use super::shapes::{self, MAX_EXTENT};
use crate::check::shape::Shape;
use crate::pattern::{Pattern, Random, compare};
use crate::raw::{Mem, Queue};

const STEPS: usize = 12;

/// The most bytes that the app writes before a step.
const CHANGED: usize = 256;

struct Side {
    buffer: Buffer<u8>,
    mem: Mem,
    queue: Queue,
    model: Vec<u8>,
}

pub struct TimeLoop<'a> {
    engine: &'a Engine,
    sides: [Side; 2],
    random: Random,
}

impl Side {
    fn on(engine: &Engine, device: &Device, random: &mut Random) -> Result<Self> {
        let (queue, model) = (Queue::on(device)?, Pattern::random(random).bytes(0, MAX_EXTENT));
        let mem = queue.alloc(MAX_EXTENT)?;
        queue.write(&mem, 0, &model)?;
        // SAFETY: the handles are live, and the buffer is used in this queue alone.
        let buffer = unsafe { engine.adopt_queue(queue.handle)?.adopt_buffer(mem.0) }?;
        Ok(Self { buffer, mem, queue, model })
    }
}

impl<'a> TimeLoop<'a> {
    /// It is `None` if a driver takes one thread at a time, since this thread makes OpenCL calls itself.
    pub fn between(engine: &'a Engine, devices: &[Device], seed: u64) -> Result<Option<Self>> {
        if devices.iter().any(|device| device.info().is_single_threaded()) {
            return Ok(None);
        }
        let mut random = Random::new(seed);
        let [a, b] = [0, devices.len() - 1].map(|at| Side::on(engine, &devices[at], &mut random));
        Ok(Some(Self { engine, sides: [a?, b?], random }))
    }

    /// Swaps a random shape between the two sides a few times, and compares the bytes that it spans.
    pub fn run(&mut self) -> Result<()> {
        let random = &mut self.random;
        let shape = [shapes::linear, shapes::rect, shapes::batch][random.below(3)](random);
        let extent = shape.extents().into_iter().max().unwrap_or(1);
        let changes = Pattern::random(random).bytes(0, STEPS * CHANGED);
        let exchange = self.exchange(&shape)?;
        let stepped = changes.chunks(CHANGED).try_for_each(|change| {
            self.change(&change[..CHANGED.min(extent)], extent)?;
            exchange.start().and_then(|()| exchange.join())?;
            let [a, b] = self.sides.each_ref().map(|side| side.model[..extent].to_vec());
            shape.apply(&a, &mut self.sides[1].model[..extent]);
            shape.apply(&b, &mut self.sides[0].model[..extent]);
            Ok(())
        });
        // These reads block, so no write of `changes` outlasts it.
        let compared = self.sides.each_ref().map(|Side { mem, queue, model, .. }| {
            let mut found = vec![0; extent];
            queue.read(mem, 0, &mut found)?;
            compare(&found, &model[..extent], 0).context("after a joined exchange")
        });
        compared.into_iter().fold(stepped, Result::and)?;
        Ok(exchange.wait().map(drop)?)
    }

    fn exchange(&self, shape: &Shape) -> Result<Exchange> {
        let mut exchange = self.engine.exchange();
        for [from, to] in [[0, 1], [1, 0]].map(|ends| ends.map(|side| &self.sides[side].buffer)) {
            if let Shape::Rect { size, src, dst } = shape {
                exchange.add_rect(from, src.grid(), to, dst.grid(), *size)?;
                continue;
            }
            for piece in shape.pieces() {
                exchange.add(&from.slice(piece.source())?, &to.slice(piece.destination())?)?;
            }
        }
        Ok(exchange)
    }

    /// Enqueues a write of `bytes` to one side, somewhere within `extent`.
    fn change(&mut self, bytes: &[u8], extent: usize) -> Result<()> {
        let at = self.random.below(extent - bytes.len() + 1);
        let Side { mem, queue, model, .. } = &mut self.sides[self.random.below(2)];
        model[at..][..bytes.len()].copy_from_slice(bytes);
        // SAFETY: `run` keeps the bytes until it has read from this queue.
        unsafe { queue.enqueue_write(false, mem, at, bytes) }
    }
}

//! One thread of a soak: it submits random work, and repeats it on a model in host memory.
//!
//! Each thread owns one stripe of every shared buffer. So the threads use the same `cl_mem`s,
//! queues and pool, and each can still know exactly what its own bytes should be.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use clferry::{Buffer, Engine, Error, Transfer};

use super::shapes;
use crate::check::shape::Shape;
use crate::pattern::{Pattern, Random, compare};
use crate::size::KIB;

/// The bytes of each buffer that belong to one thread.
pub const STRIPE: usize = shapes::MAX_EXTENT;

/// A thread submits this many operations before it waits for them and compares the results.
const BURST: usize = 24;

/// This many bytes on each side of a written range are compared too.
const MARGIN: usize = 64;

/// Some bytes of one of the thread's stripes.
#[derive(Clone)]
struct Region {
    stripe: usize,
    bytes: Range<usize>,
}

pub struct Worker<'a> {
    engine: &'a Engine,
    stripes: Vec<Buffer<u8>>,
    /// What each stripe should hold once all submitted work has ended.
    models: Vec<Vec<u8>>,
    random: Random,
    /// What has been written since the last comparison.
    written: Vec<Region>,
    /// A route that has been forced could not serve a copy within one device.
    keeps_ends_apart: bool,
}

impl<'a> Worker<'a> {
    /// Takes stripe number `index` of each of the new buffers in `shared`.
    pub fn new(engine: &'a Engine, shared: &[Buffer<u8>], index: usize, seed: u64) -> Result<Self> {
        let stripes =
            shared.iter().map(|buffer| buffer.slice(index * STRIPE..(index + 1) * STRIPE));
        let mut worker = Self {
            engine,
            stripes: stripes.collect::<Result<_, _>>()?,
            models: vec![vec![0; STRIPE]; shared.len()],
            random: Random::new(seed),
            written: Vec::new(),
            keeps_ends_apart: std::env::var_os("CLFERRY_ROUTE").is_some(),
        };
        // New buffers hold zeros. Those are replaced, since a lost copy of zeros would not show.
        worker.compare_all()?;
        for stripe in 0..shared.len() {
            worker.upload(&Region { stripe, bytes: 0..STRIPE })?;
        }
        Ok(worker)
    }

    /// Submits several operations, waits for them, and compares what they wrote.
    pub fn burst(&mut self) -> Result<()> {
        let mut kept = Vec::new();
        for _ in 0..BURST {
            // Half the handles are dropped at once, with their work in flight.
            kept.extend(self.operation()?.filter(|_| self.random.one_in(2)));
        }
        kept.iter().try_for_each(|transfer| transfer.wait().map(drop))?;
        for Region { stripe, bytes } in std::mem::take(&mut self.written) {
            let bytes = bytes.start.saturating_sub(MARGIN)..STRIPE.min(bytes.end + MARGIN);
            self.compare(&Region { stripe, bytes })?;
        }
        Ok(())
    }

    /// Also covers the bytes that nothing should have written.
    pub fn compare_all(&self) -> Result<()> {
        (0..self.stripes.len())
            .try_for_each(|stripe| self.compare(&Region { stripe, bytes: 0..STRIPE }))
    }

    fn operation(&mut self) -> Result<Option<Transfer>> {
        let choice = self.random.below(10);
        let shape = match choice {
            0 => shapes::rect(&mut self.random),
            1 => shapes::batch(&mut self.random),
            _ => shapes::linear(&mut self.random),
        };
        let (from, to) = self.place(&shape);
        let (src, dst) = (self.buffer(&from)?, self.buffer(&to)?);
        self.written.push(to.clone());
        let transfer = match choice {
            6 => return self.swap(&from, &to).map(|()| None),
            2 | 3 => return self.upload(&to).map(|()| None),
            4 => return self.copy_and_cancel(&shape, &from, &to).map(|()| None),
            5 if !self.keeps_ends_apart => {
                // The buffer in between is dropped while both copies are in flight.
                let between = dst.device().alloc(src.len())?;
                self.engine.copy(&src, &between)?;
                self.engine.copy(&between, &dst)?
            }
            _ => shape.submit(self.engine, &src, &dst)?,
        };
        self.update_model(&shape, &from, &to);
        Ok(Some(transfer))
    }

    /// Chooses a source and a destination in different stripes. Most lie near the start of their
    /// stripe, so that operations often depend on each other.
    fn place(&mut self, shape: &Shape) -> (Region, Region) {
        let (count, random) = (self.stripes.len(), &mut self.random);
        let src = random.below(count);
        let dst = match self.keeps_ends_apart {
            // Each device has two stripes in a row.
            true => ((src | 1) + 1 + random.below(count - 2)) % count,
            false => (src + 1 + random.below(count - 1)) % count,
        };
        let mut region = |stripe, len: usize| {
            let last = if random.one_in(4) { STRIPE - len } else { (STRIPE - len).min(32 * KIB) };
            let start = random.below(last + 1);
            Region { stripe, bytes: start..start + len }
        };
        let [src_len, dst_len] = shape.extents();
        (region(src, src_len), region(dst, dst_len))
    }

    fn buffer(&self, region: &Region) -> clferry::Result<Buffer<u8>> {
        self.stripes[region.stripe].slice(region.bytes.clone())
    }

    fn update_model(&mut self, shape: &Shape, from: &Region, to: &Region) {
        let [src, dst] =
            self.models.get_disjoint_mut([from.stripe, to.stripe]).expect("the stripes differ");
        shape.apply(&src[from.bytes.clone()], &mut dst[to.bytes.clone()]);
    }

    fn upload(&mut self, region: &Region) -> Result<()> {
        let buffer = self.buffer(region)?;
        let model = &mut self.models[region.stripe][region.bytes.clone()];
        Pattern::random(&mut self.random).fill(0, model);
        Ok(buffer.write(model).map(drop)?)
    }

    /// An exchange reads each source before it overwrites it.
    fn swap(&mut self, a: &Region, b: &Region) -> Result<()> {
        let (x, y, mut exchange) = (self.buffer(a)?, self.buffer(b)?, self.engine.exchange());
        exchange.add(&x, &y).and_then(|()| exchange.add(&y, &x)).and_then(|()| exchange.start())?;
        let [at_a, at_b] =
            self.models.get_disjoint_mut([a.stripe, b.stripe]).expect("the stripes differ");
        at_a[a.bytes.clone()].swap_with_slice(&mut at_b[b.bytes.clone()]);
        self.written.push(a.clone());
        Ok(exchange.wait().map(drop)?)
    }

    /// A cancelled copy must arrive whole, leave the old bytes, or leave the range unreadable.
    fn copy_and_cancel(&mut self, shape: &Shape, from: &Region, to: &Region) -> Result<()> {
        let (src, dst) = (self.buffer(from)?, self.buffer(to)?);
        let copy = shape.submit(self.engine, &src, &dst)?;
        std::thread::sleep(Duration::from_micros(self.random.below(3) as u64 * 20));
        copy.cancel();
        match copy.wait() {
            Ok(_) => self.update_model(shape, from, to),
            Err(Error::Cancelled) if matches!(dst.to_vec(), Err(Error::Damaged { .. })) => {
                self.upload(to)?
            }
            Err(Error::Cancelled) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn compare(&self, region: &Region) -> Result<()> {
        let buffer = self.buffer(region)?;
        let found = buffer.to_vec().context("reading back")?;
        compare(&found, &self.models[region.stripe][region.bytes.clone()], region.bytes.start)
            .with_context(|| format!("on {}", buffer.device().info()))
    }
}

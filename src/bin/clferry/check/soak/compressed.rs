//! One more thread of a soak, which makes compressed copies through an engine of its own.
//!
//! It makes no OpenCL calls itself, because some drivers take one thread at a time.

use anyhow::{Context, Result};
use clferry::{Compression, Device, Engine, Route};

use crate::pattern::{Pattern, Random, compare, make_compressible};
use crate::size::{KIB, MIB};

pub struct CompressedCopies {
    engine: Engine,
    devices: Vec<Device>,
    random: Random,
    count: usize,
}

impl CompressedCopies {
    pub fn between(devices: &[Device], seed: u64) -> Result<Self> {
        let engine =
            Engine::builder().route(Route::Staged).compression(Compression::Always).build()?;
        let devices = devices.iter().map(|device| engine.open(&device.info().index.to_string()));
        let devices = devices.collect::<Result<_, _>>()?;
        Ok(Self { engine, devices, random: Random::new(seed), count: 0 })
    }

    /// Makes one copy, and compares every byte.
    pub fn copy(&mut self) -> Result<()> {
        let random = &mut self.random;
        self.count += 1;
        // The long copies have several chunks. A simulator is too slow ever to reach the first.
        let len = 33 * KIB
            + random.below(if self.count.is_multiple_of(40) { 24 * MIB } else { 16 * KIB });
        let mut end = || {
            let (device, offset) =
                (&self.devices[random.below(self.devices.len())], random.below(16));
            let mut bytes = Pattern::random(random).bytes(0, len + 32);
            make_compressible(&mut bytes, 1 << random.below(4));
            device.upload(&bytes).map(|buffer| (buffer, bytes, offset..offset + len))
        };
        let ((src, sent, from), (dst, mut expected, to)) = (end()?, end()?);
        self.engine.copy(&src.slice(from.clone())?, &dst.slice(to.clone())?)?.wait()?;
        expected[to].copy_from_slice(&sent[from]);
        compare(&dst.to_vec()?, &expected, 0)
            .with_context(|| format!("in a compressed copy to {}", dst.device().info()))
    }
}

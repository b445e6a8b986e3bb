//! Makes a list of transfers between two buffers, and compares every byte of both after each.

use anyhow::{Context, Result};
use clferry::{Engine, Route};

use super::memory::{Kind, Memory};
use super::shape::Shape;
use crate::pattern::{Pattern, compare, make_compressible};
use crate::size::KIB;

/// How far past a transfer's last byte the comparison goes. It always starts at the first byte of
/// the allocation.
const MARGIN: usize = 64 * KIB;

/// What came of one list of transfers.
#[derive(Default)]
pub struct Outcome {
    /// The route of each transfer that the library completed.
    pub routes: Vec<Route>,
    pub bytes: usize,
    /// Whether any of them was compressed.
    pub compressed: bool,
    /// The first failure, which ended the list.
    pub error: Option<anyhow::Error>,
}

impl Outcome {
    pub fn failed(error: anyhow::Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

/// Keeps its host memory from one list to the next, since page faults take longer than the copies.
#[derive(Default)]
pub struct Verifier {
    /// What the source and the destination should hold.
    expected: [Vec<u8>; 2],
    found: Vec<u8>,
    /// If the data is to be compressible, the size of its elements. It changes with each transfer.
    element_size: Option<usize>,
}

impl Verifier {
    pub fn compressible() -> Self {
        Self { element_size: Some(1), ..Self::default() }
    }
    /// Gives `None` if the engine's forced route does not apply to these ends.
    pub fn run(
        &mut self,
        engine: &Engine,
        ends: [Kind<'_>; 2],
        shapes: &[Shape],
    ) -> Option<Outcome> {
        let mut outcome = Outcome::default();
        let mut run_all = || {
            let len = MARGIN + shapes.iter().flat_map(Shape::extents).max().unwrap_or(0);
            let (mut src, mut dst) = (Memory::new(ends[0], len)?, Memory::new(ends[1], len)?);
            if !src.has_route_to(engine, &dst)? {
                return Ok(false);
            }
            for shape in shapes {
                log::debug!("checking {shape}");
                self.run_one(engine, shape, [&mut src, &mut dst], &mut outcome)
                    .with_context(|| shape.to_string())?;
            }
            Ok(true)
        };
        match run_all() {
            Ok(applies) => applies.then_some(outcome),
            Err(error) => Some(Outcome { error: Some(error), ..outcome }),
        }
    }

    fn run_one(
        &mut self,
        engine: &Engine,
        shape: &Shape,
        mut ends: [&mut Memory; 2],
        outcome: &mut Outcome,
    ) -> Result<()> {
        for ((memory, expected), extent) in
            ends.iter_mut().zip(&mut self.expected).zip(shape.extents())
        {
            expected.resize(memory.origin() + extent + MARGIN, 0);
            Pattern::fresh().fill(0, expected);
            self.element_size.inspect(|&size| make_compressible(expected, size));
            memory.write(expected)?;
        }
        self.element_size = self.element_size.map(|size| if size == 8 { 1 } else { 2 * size });
        let ([src, dst], [in_src, in_dst]) = (ends, &mut self.expected);
        let report = src.transfer(engine, shape, dst)?;
        outcome.routes.push(report.route);
        outcome.compressed |= report.link_bytes < report.bytes;
        outcome.bytes += shape.pieces().iter().map(|piece| piece.len).sum::<usize>();
        shape.apply(&in_src[src.origin()..], &mut in_dst[dst.origin()..]);

        for (name, memory, expected) in [("destination", dst, in_dst), ("source", src, in_src)] {
            // Cleared, so that a read which does nothing cannot leave the right bytes behind.
            self.found.clear();
            self.found.resize(expected.len(), 0);
            memory.read(&mut self.found)?;
            compare(&self.found, expected, 0).with_context(|| format!("in the {name}"))?;
        }
        Ok(())
    }
}

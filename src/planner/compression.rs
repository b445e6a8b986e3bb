//! Decides whether a chunk is compressed, from a sample of it and from the speeds seen so far.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::units::{KIB, MIB};
use crate::driver::rect::Rect;
use crate::planner::chunks::Chunking;
use crate::planner::codec::{Element, ROW_LEN};

/// When to compress on the device, without loss, before the bytes cross a link.
///
/// It applies to contiguous moves of more than 32 KiB between OpenCL buffers: staged copies, also in
/// batches and exchanges, and the messages and exchanges between ranks. [`Report::link_bytes`](crate::Report::link_bytes)
/// shows what it saved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Compression {
    /// Never.
    #[default]
    Off,
    /// For each chunk of which a sample shrinks enough to make up for the time of the kernels.
    Auto,
    /// For each chunk that gets any shorter.
    Always,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "off" | "0" => Ok(Self::Off),
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            _ => Err(Error::Invalid(format!("'{text}' is none of off, auto and always"))),
        }
    }
}

impl Compression {
    /// Whether a move or a chunk of this length is considered at all.
    pub(crate) fn applies_to(self, len: usize) -> bool {
        match self {
            Self::Off => false,
            // Below this, reading the sample would slow a plain copy noticeably.
            Self::Auto => len >= MIB,
            Self::Always => len > 32 * KIB,
        }
    }
}

/// The chunks that are compressed one by one. They are long, because each costs several waits for the
/// device. With fewer than four in flight, the link sometimes waits for a kernel.
pub fn chunking(len: usize) -> Chunking {
    Chunking { chunk: (len / 4).next_power_of_two().clamp(8 * MIB, 64 * MIB), depth: 4 }
}

/// The ranges that lie in both lists, each of which is in rising order.
pub fn common_ranges(mut first: &[Range<usize>], mut second: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut common = Vec::new();
    while let ([a, after_a @ ..], [b, after_b @ ..]) = (first, second) {
        let both = a.start.max(b.start)..a.end.min(b.end);
        common.extend((!both.is_empty()).then_some(both));
        if a.end < b.end { first = after_a } else { second = after_b }
    }
    common
}

/// The bytes to sample of `len` bytes at `offset`: short rows from all over them.
pub fn sample(offset: usize, len: usize) -> Rect {
    const ROWS: usize = 16;
    const WIDTH: usize = 2 * ROW_LEN;
    // Arrays often repeat at powers of two, so the rows must not lie such a distance apart.
    let row_pitch = (len as f64 / (ROWS as f64 + 0.382)) as usize / WIDTH * WIDTH;
    Rect { offset, size: [WIDTH, ROWS, 1], row_pitch, slice_pitch: row_pitch * ROWS }
}

/// The element size that compresses a sample best, with its ratio. `known` is the buffer's own.
pub fn best_element(sample: &[u8], known: Option<Element>) -> (Element, f64) {
    let rated = Element::candidates(known).map(|element| (element, element.ratio(sample)));
    rated.max_by(|a, b| a.1.total_cmp(&b.1)).expect("a known size is one of them")
}

/// The parts of a compressed copy that are timed.
#[derive(Clone, Copy)]
pub enum Stage {
    Encode,
    Link,
    Decode,
}

/// What has been measured between two ends, for each order of magnitude of a chunk's length.
#[derive(Default)]
pub struct Speeds(FxHashMap<u32, [Fastest; 3]>);

/// Other work only ever adds to a time, so the fastest one is the best estimate.
#[derive(Default, Clone, Copy)]
struct Fastest {
    bytes_per_second: f64,
    trials: u32,
}

impl Speeds {
    /// A kernel's first runs are slow, so no stage is judged before it has been timed this often.
    const TRIALS: u32 = 4;
    /// A sample is too rough a guide to act on a smaller gain.
    const MIN_RATIO: f64 = 1.08;

    /// Records that a stage of a chunk of `chunk` plain bytes handled `bytes` in `time`.
    pub fn note(&mut self, chunk: usize, stage: Stage, bytes: usize, time: Duration) {
        let known = &mut self.0.entry(chunk.ilog2()).or_default()[stage as usize];
        known.bytes_per_second = known.bytes_per_second.max(bytes as f64 / time.as_secs_f64());
        known.trials = known.trials.saturating_add(1);
    }

    /// Whether the time saved on the link is more than the kernels take. They overlap the link in a
    /// long move, but also compete with the app's kernels, so they are counted in full.
    pub fn pays(&self, chunk: usize, ratio: f64) -> bool {
        let [encode, link, decode] = self.0.get(&chunk.ilog2()).copied().unwrap_or_default();
        // The sender of a message does not see the decoder, and takes it to be like its encoder.
        let stages = [encode, link, if decode.trials == 0 { encode } else { decode }];
        let [encode, link, decode] = stages.map(|stage| stage.bytes_per_second.recip());
        let is_on_trial = stages.iter().any(|stage| stage.trials < Self::TRIALS);
        ratio >= Self::MIN_RATIO && (is_on_trial || link * (1.0 - ratio.recip()) > encode + decode)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn common_ranges_keep_the_cuts_of_both_lists() {
        let (first, second) = ([0..4, 4..10, 20..30], [2..6, 8..22, 30..40]);
        assert_eq!(common_ranges(&first, &second), [2..4, 4..6, 8..10, 20..22]);
        assert_eq!(common_ranges(&first, &[]), []);
    }

    fn measured(gb_per_s: [f64; 3], trials: u32) -> Speeds {
        let mut speeds = Speeds::default();
        for (stage, rate) in [Stage::Encode, Stage::Link, Stage::Decode].into_iter().zip(gb_per_s) {
            for trial in 1..=trials {
                let seconds = f64::from(trial) * MIB as f64 / rate / 1e9;
                speeds.note(MIB, stage, MIB, Duration::from_secs_f64(seconds));
            }
        }
        speeds
    }

    #[test]
    fn compression_pays_when_the_link_saves_more_than_the_kernels_cost() {
        for (rates, trials, ratio, pays) in [
            ([400.0, 50.0, 400.0], 4, 1.3, false),
            ([400.0, 50.0, 400.0], 4, 1.4, true),
            ([400.0, 1.0, 400.0], 4, 1.1, true),
            ([400.0, 1.0, 400.0], 4, 1.01, false),
            ([400.0, 10.0, 1.0], 4, 100.0, false),
            ([400.0, 10.0, 1.0], 3, 2.0, true),
            ([400.0, 10.0, 400.0], 0, 1.0, false),
        ] {
            assert_eq!(measured(rates, trials).pays(MIB, ratio), pays, "{rates:?} {ratio}");
        }
    }

    #[test]
    fn a_sample_reveals_the_size_of_the_elements() {
        for element in Element::ALL {
            let value = |at: u64| (0x0123_4567_89ab_cdef + 3 * at).to_le_bytes();
            let ramp = (0..).flat_map(|at| value(at).into_iter().take(element.bytes));
            assert_eq!(best_element(&ramp.take(4 * KIB).collect::<Vec<_>>(), None).0, element);
        }
    }

    proptest! {
        #[test]
        fn a_sample_lies_within_its_chunk_and_on_its_rows(len in 32 * KIB..64 * MIB) {
            let rect = sample(7, len);
            prop_assert!(rect.bounds().end <= 7 + len && rect.row_pitch.is_multiple_of(ROW_LEN));
        }
    }
}

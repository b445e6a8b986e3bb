//! Compares the kernels with the model, on the first device.

use std::pin::pin;
use std::task::{Poll, Waker};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::driver::cuda;
use crate::driver::list::devices;

use crate::memory::pool::Pool;
use crate::planner::codec::{ROW_LEN, model};
use crate::route::task::Resources;
use crate::route::threads::Threads;

/// What surrounds the bytes that a kernel may use.
const FILLER: u8 = 0xa5;

struct Device(Task, Arc<Context>);

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        match work.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}

impl Device {
    fn open() -> Self {
        let resources = Resources {
            pool: Pool::new(16 << 20, None),
            threads: Threads::new(1),
            trace: None,
            cuda: cuda::Contexts::new(false),
        };
        Self(
            Task::new(resources.into(), None, None),
            Context::create(&devices().unwrap()[0]).unwrap().into(),
        )
    }

    /// A buffer that has `margin` bytes of filler on each side of `bytes`.
    fn upload(&self, bytes: &[u8], margin: usize) -> Region {
        let all = [&vec![FILLER; margin], bytes, &vec![FILLER; margin]].concat();
        let (mem, queue) =
            (Mem::create(&self.1, all.len()).unwrap(), self.1.queue(QueueRole::Write).unwrap());
        block_on(self.0.run(&queue, |commands| commands.upload(&mem, &all))).unwrap();
        let storage = Storage::new(OpenClMemory::new(mem, &self.1, None));
        Region { storage, offset: margin, len: bytes.len() }
    }

    /// The region's bytes. It also checks the filler around them.
    fn download(&self, region: &Region) -> Vec<u8> {
        let (mem, queue) = (mem_of(&region.storage), self.1.queue(QueueRole::Read).unwrap());
        let read = async |slot: Span<'_>| {
            self.0.run(&queue, |commands| commands.copy_host(mem, 0, slot, Direction::Read)).await
        };
        let mut all =
            block_on(fetch(&self.0, &region.storage, region.len + 2 * region.offset, read))
                .unwrap();
        let inner = all.drain(region.offset..region.offset + region.len).collect();
        assert!(all.iter().all(|&byte| byte == FILLER));
        inner
    }

    fn decode(
        &self,
        stream: &[u8],
        len: usize,
        element: Element,
        margin: usize,
    ) -> Option<Vec<u8>> {
        let (stream, plain) = (
            Stream { region: self.upload(stream, 0), element },
            self.upload(&vec![1; len], margin),
        );
        let (outcome, bytes) = (block_on(decode(&self.0, &stream, &plain)), self.download(&plain));
        assert!(matches!(outcome, Ok(()) | Err(Error::Corrupted)), "{outcome:?}");
        outcome.ok().map(|()| bytes)
    }
}

/// Rows of every kind in turn: zeros, noise, ramps with each stride and step, sparse values, and floats
/// that include infinities, NaNs and negative zeros.
fn mixed(random: &mut TestRng, element: Element, len: usize) -> Vec<u8> {
    let (bits, mut bytes) = (element.bits(), Vec::new());
    for kind in (0..9).cycle().take(len.div_ceil(ROW_LEN)) {
        let (step_bits, mut values) = (random.next_u32() % bits, Vec::<u64>::new());
        for at in 0..ROW_LEN / element.bytes {
            let noise = random.next_u64();
            let step = (noise as i64 >> (63 - step_bits)) as u64;
            values.push(match kind {
                0 => 0,
                1..=4 if at >= kind => values[at - kind].wrapping_add(step),
                5 if !noise.is_multiple_of(3) => 0,
                6 if bits > 8 && !noise.is_multiple_of(11) => {
                    noise | u64::MAX >> (65 - bits) & !0 << (bits - 7)
                }
                7 => [0, 1 << (bits - 1), u64::MAX, u64::MAX >> (65 - bits)][at % 4],
                _ => noise,
            });
        }
        bytes.extend(
            values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(element.bytes)),
        );
    }
    bytes.truncate(len);
    bytes
}

#[test]
fn kernels_and_model_read_each_others_streams_at_any_length_and_alignment() {
    let (device, random) = (Device::open(), &mut TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    for element in Element::ALL {
        for (len, margin) in
            [(1, 0), (3001, 1), (BLOCK_LEN, 4), (2 * BLOCK_LEN + 77, 8), (2 * BLOCK_LEN, 6)]
        {
            let plain = mixed(random, element, len);
            let expected = model::encode(&plain, element, |_| ());
            assert!(
                device.decode(&expected, len, element, margin) == Some(plain.clone()),
                "{element:?} {len}"
            );

            let stream =
                block_on(encode(&device.0, &device.upload(&plain, margin), element)).unwrap();
            let stream = stream.map(|stream| device.download(&stream.region));
            assert_eq!(
                stream.as_ref().map(Vec::len),
                (len > 1).then_some(expected.len()),
                "{element:?} {len}"
            );
            assert!(
                stream.is_none_or(|stream| model::decode(&stream, len, element) == Some(plain))
            );
        }
    }
}

#[test]
fn noise_is_left_as_it_is() {
    let (device, mut noise) = (Device::open(), vec![0; 2 * BLOCK_LEN]);
    TestRng::deterministic_rng(RngAlgorithm::ChaCha).fill_bytes(&mut noise);
    let plain = device.upload(&noise, 0);
    assert!(block_on(encode(&device.0, &plain, Element::ALL[2])).unwrap().is_none());
}

#[test]
fn a_damaged_stream_is_an_error_and_the_decoder_stays_in_bounds() {
    const LEN: usize = BLOCK_LEN + 999;
    let (device, random) = (Device::open(), &mut TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    for element in Element::ALL {
        let plain = mixed(random, element, LEN);
        let stream = model::encode(&plain, element, |_| ());
        let flipped = [0, 4, 8, 11, 12, 24, 88, stream.len() - 1].map(|at| {
            let mut stream = stream.clone();
            stream[at] ^= 1 << (random.next_u32() % 8);
            stream
        });
        let cut = [8, 24, stream.len() - 4].map(|len| stream[..len].to_vec());
        for damaged in flipped.into_iter().chain(cut).chain([vec![0xff; 400]]) {
            assert!(device.decode(&damaged, LEN, element, 4).is_none());
        }
        // With a checksum that fits, the damage reaches the code that reads the rows.
        for count in [1, 1, 1, 30, 9000] {
            let forged = model::encode(&plain, element, |block| {
                for _ in 0..count {
                    let at = ROWS_PER_BLOCK
                        + random.next_u32() as usize % (block.len() - ROWS_PER_BLOCK);
                    block[at] = random.next_u32() as u8;
                }
            });
            assert!(
                device.decode(&forged, LEN, element, 4) == model::decode(&forged, LEN, element)
            );
        }
    }
}

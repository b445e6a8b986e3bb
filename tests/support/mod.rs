//! What the tests share: devices, data, and ways to hold work back.
#![allow(dead_code, unsafe_code, clippy::unwrap_used, reason = "each test binary uses a part")]

pub mod app;
pub mod blocks;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod ends;
pub mod faults;
pub mod layer;
pub mod places;
pub mod time_loop;

use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use clferry::{Buffer, Device, Engine, EngineBuilder, Route};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// How long a test waits for what must happen, before it fails in place of hanging.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// The two devices under test: `CLFERRY_TEST_FROM` and `CLFERRY_TEST_TO`, or the first and last.
pub fn selectors() -> [String; 2] {
    let last = clferry::devices().unwrap().iter().rposition(|info| info.has_opencl).unwrap();
    [("CLFERRY_TEST_FROM", 0), ("CLFERRY_TEST_TO", last)]
        .map(|(name, usual)| std::env::var(name).unwrap_or_else(|_| usual.to_string()))
}

pub fn setup() -> (Engine, Device, Device) {
    setup_with(Engine::builder())
}

pub fn setup_with(builder: EngineBuilder) -> (Engine, Device, Device) {
    let engine = builder.build().unwrap();
    let [a, b] = selectors().map(|selector| engine.open(&selector).unwrap());
    (engine, a, b)
}

/// An engine and two ends for each route that the devices under test allow.
pub fn each_route(builder: &EngineBuilder) -> Vec<(Route, Engine, Device, Device)> {
    let usable = |&route: &Route| {
        let (engine, a, b) = setup_with(builder.clone().route(route));
        let b = if route == Route::Local { a.clone() } else { b };
        let (x, y) = (a.alloc::<u8>(4 * MIB).unwrap(), b.alloc::<u8>(4 * MIB).unwrap());
        let applies = engine.explain(&x, &y).unwrap().iter().any(|candidate| candidate.chosen);
        applies.then_some((route, engine, a, b))
    };
    let routes: Vec<_> = Route::BETWEEN_DEVICES.iter().filter_map(usable).collect();
    let applies = |route| routes.iter().any(|known| known.0 == route);
    assert!(applies(Route::Staged) && applies(Route::Local));
    let on_host = selectors().iter().any(|end| clferry::find(end).unwrap().shares_host_memory);
    assert_eq!(applies(Route::Mapped), on_host);
    routes
}

/// A small seeded generator.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        mixed ^ (mixed >> 32)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() % limit as u64) as usize
    }
}

/// Bytes that differ with every seed and do not repeat.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut random = Random(Random(seed).word());
    let words: Vec<u64> = (0..len.div_ceil(8)).map(|_| random.word()).collect();
    bytemuck::cast_slice(&words)[..len].to_vec()
}

/// As `noise`, in bytes that compress to about a third.
pub fn compressible(seed: u64, len: usize) -> Vec<u8> {
    noise(seed, len).into_iter().map(|byte| 100 + (byte & 1)).collect()
}

/// As `assert_eq!`, but it names the first difference and does not print megabytes.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: &[T]) {
    assert_eq!(found.len(), expected.len());
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("element {at} of {} is {:?}, not {:?}", found.len(), found[at], expected[at]);
    }
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer<u8>, expected: &[u8]) {
    assert_same(&buffer.to_vec().unwrap(), expected);
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A waker, and the end at which each of its wake-ups arrives.
pub fn signal() -> (Waker, mpsc::Receiver<()>) {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (signal, woken) = mpsc::channel();
    (Arc::new(Signal(signal)).into(), woken)
}

/// An upload that does not happen until it is opened, and so holds back all work on its buffer.
pub struct Gate(mpsc::Sender<()>, JoinHandle<()>);

impl Gate {
    pub fn before_writing(engine: &Engine, buffer: &Buffer<u8>, data: &[u8]) -> Self {
        let host = buffer.device().alloc_host::<u8>(data.len()).unwrap();
        let ((open, opened), (hold, held)) = (mpsc::channel(), mpsc::channel());
        let (inside, data) = (host.clone(), data.to_vec());
        let thread = std::thread::spawn(move || {
            let fill = |bytes: &mut [u8]| {
                hold.send(()).unwrap();
                let _ = opened.recv();
                bytes.copy_from_slice(&data);
            };
            inside.write_with(fill).unwrap();
        });
        held.recv().unwrap();
        engine.copy(&host, buffer).unwrap();
        Self(open, thread)
    }

    pub fn open(self) {
        self.0.send(()).unwrap();
        self.1.join().unwrap();
    }
}

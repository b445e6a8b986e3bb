//! The capture of a graph in global mode, which some calls break from any thread that is not relaxed.

use std::cell::Cell;

const RELAXED: u32 = 2;

/// Parts of the names of the calls that break a capture.
const FORBIDDEN: [&str; 7] =
    ["Query", "Synchronize", "MemAlloc", "MemFree", "MemHost", "Module", "cuCtxDestroy"];

thread_local!(static MODE: Cell<u32> = const { Cell::new(0) });

#[derive(Default)]
pub struct Capture {
    stream: Option<usize>,
    is_broken: bool,
}

impl Capture {
    pub fn note_call(&mut self, call: &str) {
        self.is_broken |= MODE.get() != RELAXED && FORBIDDEN.iter().any(|part| call.contains(part));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) -> u32 {
    unsafe { *mode = MODE.replace(*mode) };
    0
}

driver! {
    fn cuStreamBeginCapture_v2(state, stream: usize, _mode: u32) {
        state.capture = Capture { stream: Some(stream), is_broken: false };
    }
    fn cuStreamIsCapturing(state, stream: usize, status: *mut u32) { *status = (state.capture.stream == Some(stream)).into() }
    fn cuStreamEndCapture(state, stream: usize, _graph: *mut usize) {
        assert_eq!(state.capture.stream.take(), Some(stream));
        if state.capture.is_broken {
            return 901;
        }
    }
    fn cuGraphDestroy(_state, _graph: usize) {}
}

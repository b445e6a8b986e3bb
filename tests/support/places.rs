//! The C API's places, rectangles and exchanges, as an app would use them.
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on handles that the tests own")]

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

use super::app::{AppContext, Ferry, Owned, Raw, last_error};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Place(pub Raw, pub Raw, pub *const u8, pub usize);

#[repr(C)]
pub struct Rect(pub Place, pub [usize; 3], pub usize, pub usize);

#[repr(C)]
pub struct Piece(pub Place, pub Place, pub usize);

#[derive(Default)]
#[repr(C)]
pub struct CGrid {
    pub size: [usize; 3],
    pub blocks: [usize; 3],
    pub halo: [usize; 3],
    pub periodic: [u32; 3],
    pub corners: u32,
}

pub const CLFERRY_CANCELLED: i32 = -9000;

unsafe extern "C" {
    pub fn clferry_write(
        engine: Raw,
        src: *const u8,
        queue: Raw,
        dst: Raw,
        at: usize,
        size: usize,
    ) -> i32;
    pub fn clferry_read(
        engine: Raw,
        queue: Raw,
        src: Raw,
        at: usize,
        dst: *mut u8,
        size: usize,
    ) -> i32;
    pub fn clferry_free_host(engine: Raw, host: *mut u8) -> i32;
    pub fn clferry_copy_rect(engine: Raw, src: &Rect, dst: &Rect, region: &[usize; 3]) -> i32;
    pub fn clferry_broadcast(
        engine: Raw,
        src: &Place,
        dsts: *const Place,
        count: usize,
        size: usize,
    ) -> i32;
    pub fn clferry_all_reduce(
        engine: Raw,
        srcs: *const Place,
        dsts: *const Place,
        count: usize,
        length: usize,
        kind: u32,
        op: u32,
    ) -> i32;
    pub fn clferry_copy_batch(engine: Raw, pieces: *const Piece, count: usize) -> i32;
    pub fn clferry_copy_cuda(
        engine: Raw,
        from: Raw,
        src: u64,
        to: Raw,
        dst: u64,
        size: usize,
    ) -> i32;
    pub fn clferry_exchange_create(engine: Raw, exchange: *mut Raw) -> i32;
    pub fn clferry_exchange_add(exchange: Raw, pieces: *const Piece, count: usize) -> i32;
    pub fn clferry_exchange_add_rect(
        exchange: Raw,
        src: *const Rect,
        dst: *const Rect,
        region: *const [usize; 3],
    ) -> i32;
    pub fn clferry_exchange_add_halos(
        exchange: Raw,
        grid: *const CGrid,
        cell: usize,
        blocks: *const Place,
    ) -> i32;
    pub fn clferry_grid_block(
        grid: *const CGrid,
        block: usize,
        origin: *mut [usize; 3],
        size: *mut [usize; 3],
    ) -> i32;
    pub fn clferry_exchange_start(exchange: Raw) -> i32;
    pub fn clferry_exchange_join(exchange: Raw) -> i32;
    pub fn clferry_exchange_wait(exchange: Raw) -> i32;
    pub fn clferry_exchange_run(exchange: Raw) -> i32;
    pub fn clferry_exchange_test(exchange: Raw, ended: *mut u32) -> i32;
    pub fn clferry_exchange_cancel(exchange: Raw) -> i32;
    pub fn clferry_exchange_report(
        exchange: Raw,
        route: *mut *const c_char,
        bytes: *mut usize,
        seconds: *mut f64,
    ) -> i32;
    pub fn clferry_exchange_destroy(exchange: Raw);
}

pub fn on(context: &AppContext, mem: &Owned, offset: usize) -> Place {
    Place(context.queue.0, mem.0, null_mut(), offset)
}

pub fn host(start: *const u8, offset: usize) -> Place {
    Place(null_mut(), null_mut(), start, offset)
}

/// An exchange of the C API.
pub struct CExchange(pub Raw);

unsafe impl Sync for CExchange {}

impl CExchange {
    pub fn of(ferry: &Ferry, pieces: &[Piece]) -> Self {
        let mut made = Self(null_mut());
        assert_eq!(unsafe { clferry_exchange_create(ferry.0, &raw mut made.0) }, 0);
        assert_eq!(made.add(pieces), 0, "{}", last_error());
        made
    }

    pub fn add(&self, pieces: &[Piece]) -> i32 {
        unsafe { clferry_exchange_add(self.0, pieces.as_ptr(), pieces.len()) }
    }

    pub fn add_rect(&self, src: &Rect, dst: &Rect, region: [usize; 3]) -> i32 {
        unsafe { clferry_exchange_add_rect(self.0, src, dst, &region) }
    }

    pub fn start(&self) -> i32 {
        unsafe { clferry_exchange_start(self.0) }
    }

    pub fn join(&self) -> i32 {
        unsafe { clferry_exchange_join(self.0) }
    }

    pub fn wait(&self) -> i32 {
        unsafe { clferry_exchange_wait(self.0) }
    }

    pub fn run(&self) -> i32 {
        unsafe { clferry_exchange_run(self.0) }
    }

    pub fn cancel(&self) {
        assert_eq!(unsafe { clferry_exchange_cancel(self.0) }, 0);
    }

    /// The run's code, if it has ended.
    pub fn test(&self) -> Option<i32> {
        let mut ended = 7;
        let code = unsafe { clferry_exchange_test(self.0, &raw mut ended) };
        assert!(ended == 1 || (ended, code) == (0, 0));
        (ended == 1).then_some(code)
    }

    pub fn report(&self) -> Result<(String, usize, f64), i32> {
        let (mut route, mut bytes, mut seconds) = (null(), 0, 0.0);
        match unsafe {
            clferry_exchange_report(self.0, &raw mut route, &raw mut bytes, &raw mut seconds)
        } {
            0 => Ok((unsafe { CStr::from_ptr(route) }.to_str().unwrap().into(), bytes, seconds)),
            code => Err(code),
        }
    }
}

impl Drop for CExchange {
    fn drop(&mut self) {
        unsafe { clferry_exchange_destroy(self.0) };
    }
}

type Triple = *const [usize; 3];

unsafe extern "C" {
    pub fn clferry_copy_image(
        engine: Raw,
        from: Raw,
        src: Raw,
        at: Triple,
        to: Raw,
        dst: Raw,
        at: Triple,
        region: Triple,
    ) -> i32;
    pub fn clferry_copy_image_rect(
        engine: Raw,
        src: *const Rect,
        dst: *const Rect,
        region: Triple,
    ) -> i32;
    pub fn clferry_exchange_add_image(
        exchange: Raw,
        src: *const Rect,
        dst: *const Rect,
        region: Triple,
    ) -> i32;
}

pub fn in_image(context: &AppContext, image: &Owned, origin: [usize; 3]) -> Rect {
    Rect(on(context, image, 0), origin, 0, 0)
}

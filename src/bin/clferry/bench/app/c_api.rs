//! The method `clferry-app`: the C API's `clferry_copy`, on an app's own queues and buffers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use anyhow::{Result, bail};
use clferry::Route;

use crate::bench::app::device::AppDevice;
use crate::bench::app::pair::Pair;
use crate::bench::model::measure::Method;
use crate::raw::{Handle, Mem, Queue};

unsafe extern "C" {
    fn clferry_create_with(engine: *mut Handle, options: *const u64) -> i32;
    fn clferry_destroy(engine: Handle);
    fn clferry_calibrate(engine: Handle, from: Handle, to: Handle) -> i32;
    fn clferry_copy(
        engine: Handle,
        from: Handle,
        src: Handle,
        src_offset: usize,
        to: Handle,
        dst: Handle,
        dst_offset: usize,
        size: usize,
    ) -> i32;
    safe fn clferry_last_error() -> *const c_char;
    safe fn clferry_last_route() -> *const c_char;
}

const CLFERRY_ROUTE: u64 = 3;

pub struct CEngine(Handle);

fn check(code: i32) -> Result<()> {
    if code != 0 {
        // SAFETY: the library always gives a string.
        bail!("{}", unsafe { CStr::from_ptr(clferry_last_error()) }.to_string_lossy());
    }
    Ok(())
}

impl CEngine {
    pub fn new(route: Option<Route>) -> Result<Self> {
        // The header numbers the routes from 1, in this order.
        let number = Route::BETWEEN_DEVICES.iter().position(|&known| Some(known) == route);
        let options = number.map_or([0; 3], |number| [CLFERRY_ROUTE, number as u64 + 1, 0]);
        let mut engine = null_mut();
        // SAFETY: the options end with a zero.
        check(unsafe { clferry_create_with(&raw mut engine, options.as_ptr()) })
            .map(|()| Self(engine))
    }

    pub fn calibrate(&self, from: &AppDevice, to: &AppDevice) -> Result<()> {
        // SAFETY: the handles are live.
        check(unsafe { clferry_calibrate(self.0, from.queue.handle, to.queue.handle) })
    }

    pub fn copy(&self, src: (&Queue, &Mem), dst: (&Queue, &Mem), len: usize) -> Result<Route> {
        // SAFETY: the handles are live, and the library always gives a string.
        unsafe {
            check(clferry_copy(self.0, src.0.handle, src.1.0, 0, dst.0.handle, dst.1.0, 0, len))?;
            Ok(CStr::from_ptr(clferry_last_route()).to_str()?.parse()?)
        }
    }

    pub fn method<'a>(&'a self, name: &'static str, pair: &'a Pair<'_>) -> Method<'a> {
        let Pair { from, to, src, dst, len } = pair;
        pair.method(name, move || self.copy((&from.queue, src), (&to.queue, dst), *len).map(Some))
    }
}

impl Drop for CEngine {
    fn drop(&mut self) {
        // SAFETY: nothing else uses the engine.
        unsafe { clferry_destroy(self.0) };
    }
}

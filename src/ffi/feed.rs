//! The feed, whose batches an app consumes in its own queue.

use std::ffi::c_void;
use std::sync::Mutex;

use cl3::error_codes::ClError;

use super::boundary::{self, guard, reference, result, store};
use crate::api::buffer::Buffer;
use crate::base::process;
use crate::base::sync::lock;
use crate::ffi::engine::clferry_engine;
use crate::interop::Queue;
use crate::ops::feed::Feed;
use crate::untyped::header::*;

pub type clferry_fill =
    Option<unsafe extern "C" fn(*mut c_void, *mut c_void, *mut usize) -> cl_int>;

pub struct clferry_feed(Mutex<State>);

struct State {
    feed: Feed<u8>,
    /// The batch that the app was given last, and that its commands may still be using.
    current: Option<Buffer<u8>>,
    queue: Queue,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_feed_create(
    engine: *mut clferry_engine,
    queue: cl_command_queue,
    size: usize,
    ahead: usize,
    fill: clferry_fill,
    user_data: *mut c_void,
    feed: *mut *mut clferry_feed,
) -> cl_int {
    guard(|| unsafe {
        let (made, engine) = (result(feed, "feed")?, &clferry_engine::at(engine)?.untyped.typed);
        let (fill, user_data) =
            (fill.ok_or_else(|| boundary::null("fill"))?, user_data.expose_provenance());
        let queue = engine.adopt_queue(queue)?;
        // Our thread's calls could meet the app's own inside a driver that cannot take both.
        let in_background = !queue.device().info().quirks.single_threaded;
        let fill = move |batch: &mut [u8]| {
            let mut filled = batch.len();
            match fill(user_data as *mut c_void, batch.as_mut_ptr().cast(), &raw mut filled) {
                0 => Ok(filled),
                code => Err(ClError(code).into()),
            }
        };
        let feed = queue.device().start_feed(size, ahead, fill, in_background)?;
        *made = Box::into_raw(Box::new(clferry_feed(State { feed, current: None, queue }.into())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_feed_next(
    feed: *mut clferry_feed,
    mem: *mut cl_mem,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        process::refuse_if_forked()?;
        let (found, mut state) = (result(mem, "mem")?, lock(&reference(feed, "feed")?.0));
        store(size, 0);
        state.queue.finish()?;
        // The feed reuses a batch's memory once it has been dropped.
        state.current = None;
        state.current = state.feed.next().transpose()?;
        if let Some(batch) = &state.current {
            *found = batch.raw();
            store(size, batch.len());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_feed_destroy(feed: *mut clferry_feed) {
    unsafe { boundary::destroy(feed) }
}

impl Drop for State {
    fn drop(&mut self) {
        self.queue.finish().unwrap_or_else(|error| error.log_cleanup("destroying a feed"));
    }
}

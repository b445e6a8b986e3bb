//! What the loader layer needs beyond the Rust API.

pub mod summary;

use std::ffi::c_void;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::api::buffer::Buffer;
use crate::api::buffer::extent::Extent;
use crate::api::device::Device;
use crate::api::image::{Image, ImageEnd};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::exit::{self, DriverGuard, Stage};
use crate::core::Core;
use crate::core::plan::Plan;
use crate::driver::opencl::Event;
use crate::interop::fence::Fence;
use crate::planner::rect::Grid;
use crate::schedule::Report;

pub use crate::base::mappings;
pub use crate::driver::opencl::kind_of;
pub use crate::driver::quirks::{PinMethod, PinSharing, Quirks};

/// Whether our queues go on while a barrier holds one of the program's.
pub fn allows_barriers(device: &Device) -> bool {
    device.info().quirks.barriers_tested
}

pub fn is_exiting() -> bool {
    Stage::Begun.is_reached()
}

/// Runs `work` on a thread that the process waits for at exit, and says whether it could start that.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    exit::watch_for_exit();
    let Some(inside) = DriverGuard::try_new() else { return false };
    let run = move || {
        work();
        drop(inside);
    };
    thread::Builder::new().name(name.into()).spawn(run).is_ok()
}

/// Runs `work` unless the process is exiting. An exit that begins meanwhile waits for it.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    exit::watch_for_exit();
    let _inside = DriverGuard::try_new()?;
    (!is_exiting()).then(work)
}

/// The right to hold one of the program's queues with a barrier.
pub struct QueueFence(Arc<Fence>);

impl QueueFence {
    /// It is `None` if the driver allows no barrier, or no more in this queue, or the process is exiting.
    pub fn try_new(device: &Device, queue: *mut c_void) -> Option<Self> {
        Fence::without_waiting(queue.addr(), device.info()).map(Self)
    }
}

/// The device's end of one of the program's reads or writes.
pub enum DeviceEnd {
    Rows(Buffer<u8>, Grid),
    /// An image, and the origin in pixels.
    Pixels(Image, [usize; 3]),
}

/// One of the program's reads or writes, checked and planned.
pub struct HostTransfer {
    core: Arc<Core>,
    plan: Plan,
}

impl HostTransfer {
    /// `direction` is what happens to the device's end. `region` counts an image's pixels.
    ///
    /// # Safety
    /// Nothing else writes `host` until the transfer has ended, or reads it if the transfer writes it.
    pub unsafe fn new(
        end: &DeviceEnd,
        (host, host_grid): (*const [u8], Grid),
        region: [usize; 3],
        direction: Direction,
    ) -> Result<Self> {
        let core = match end {
            DeviceEnd::Rows(buffer, _) => &buffer.extent.core,
            DeviceEnd::Pixels(image, _) => &image.extent.core,
        };
        let host = unsafe { Extent::borrowed(core, host) };
        let mv = match end {
            DeviceEnd::Rows(buffer, grid) => {
                let ends = direction.source_first((&buffer.extent, *grid), (&host, host_grid));
                Extent::rect_move(core, ends, region, 1)?
            }
            DeviceEnd::Pixels(image, origin) => {
                let in_image = ImageEnd::in_image(&image.extent, *origin);
                let ends =
                    direction.source_first(in_image, ImageEnd::in_buffer(&host, host_grid, 1));
                ImageEnd::move_between(core, ends, region)?
            }
        };
        let operation = if direction.is_write() { "upload" } else { "download" };
        Ok(Self { core: core.clone(), plan: core.prepare_one(operation, mv, core.forced)? })
    }

    pub fn run(self) -> Result<Report> {
        self.core.run(self.plan)?.wait()
    }

    /// Runs in the background once the `cl_event` `start` has completed. `on_end` then gets the time that
    /// the bytes took. It gets an error if the transfer has failed, or was cancelled at exit.
    ///
    /// # Safety
    /// The event is live.
    pub unsafe fn start_after(
        mut self,
        start: *mut c_void,
        QueueFence(fence): QueueFence,
        on_end: impl FnOnce(Result<Duration, &Error>) + Send + 'static,
    ) {
        // The program's own events order its commands. It may let a later command run first, which would
        // wait for ever if this transfer had a place in the engine's order.
        self.plan.spec.accesses.clear();
        fence.on_end(on_end);
        let started = unsafe { Event::adopt(start) }
            .and_then(|start| fence.submit(&self.core, self.plan, [start]));
        if let Err(error) = started {
            fence.end(Err(&error));
        }
    }
}

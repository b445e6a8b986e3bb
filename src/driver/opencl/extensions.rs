//! Commands of vendors' extensions, whose functions are looked up at run time.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::ptr::null;
use std::sync::Mutex;

use cl3::error_codes::{CL_MEM_OBJECT_ALLOCATION_FAILURE, DLOPEN_FUNCTION_NOT_AVAILABLE};

use super::call::{api, call, failure};
use super::{Commands, Mem, Raw};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::info::DeviceInfo;

/// # Safety
/// `F` is the type of the function that is called `name`.
unsafe fn find<F>(info: &DeviceInfo, name: &'static str) -> Result<F> {
    let symbol = CString::new(name).unwrap_or_default();
    let found = api()?
        .clGetExtensionFunctionAddressForPlatform(info.platform_handle as Raw, symbol.as_ptr());
    match found.filter(|address| !address.is_null()) {
        // SAFETY: the caller's promise.
        Some(address) => Ok(unsafe { std::mem::transmute_copy(&address) }),
        None => Err(failure(info, name, DLOPEN_FUNCTION_NOT_AVAILABLE)),
    }
}

/// The buffers that took part in a peer copy which AMD's driver refused. The driver marks such a
/// buffer as open to the peer all the same, so a second try would fault.
static REFUSED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

impl Mem {
    /// Why AMD's peer copy must not be given this buffer, if it must not.
    pub fn amd_peer_obstacle(&self) -> Option<&'static str> {
        if self.is_sub_buffer || self.is_in_host_memory() {
            return Some(
                "AMD's peer copy cannot reach a sub-buffer, a buffer in host memory, or SVM",
            );
        }
        lock(&REFUSED)
            .contains(&(self.raw() as usize))
            .then_some("AMD's driver has refused a peer copy of this buffer before")
    }

    fn note_refusal(&self) {
        extern "C" fn forget(mem: Raw, _: Raw) {
            lock(&REFUSED).remove(&(mem as usize));
        }
        if lock(&REFUSED).insert(self.raw() as usize) {
            // If this fails, a later buffer with the same handle is only staged for no reason.
            let _ = self.on_destruction(forget);
        }
    }
}

impl Commands<'_> {
    /// As `copy`, from a buffer in the context of an AMD peer.
    pub fn copy_from_peer(
        &mut self,
        src: (&Mem, usize),
        dst: (&Mem, usize),
        len: usize,
    ) -> Result<()> {
        type Copy = unsafe extern "system" fn(
            Raw,
            Raw,
            Raw,
            usize,
            usize,
            usize,
            u32,
            *const Raw,
            *mut Raw,
        ) -> i32;
        const NAME: &str = "clEnqueueCopyBufferP2PAMD";
        if let Some(reason) = src.0.amd_peer_obstacle().or_else(|| dst.0.amd_peer_obstacle()) {
            return Err(Error::RouteUnavailable { route: "amd-peer", reason });
        }

        let (from, to) = (src.0.checked(src.1, len), dst.0.checked(dst.1, len));
        // SAFETY: it has the parameters of `clEnqueueCopyBuffer`, and the handles are live.
        let outcome = self.record(NAME, |queue, event| unsafe {
            let copy: Copy = find(queue.info(), NAME)?;
            call(queue.info(), NAME, |_| {
                Some(copy(queue.raw(), from, to, src.1, dst.1, len, 0, null(), event))
            })
        });
        if matches!(outcome, Err(Error::Driver { code: CL_MEM_OBJECT_ALLOCATION_FAILURE, .. })) {
            // The driver does not say which end it could not open.
            [src.0, dst.0].into_iter().for_each(Mem::note_refusal);
        }
        outcome
    }
}

/// The functions that pass imported memory to and from OpenCL. Looking one up takes a while.
#[cfg(feature = "cuda")]
pub(super) struct HandOver(
    [unsafe extern "system" fn(Raw, u32, *const Raw, u32, *const Raw, *mut Raw) -> i32; 2],
);

#[cfg(feature = "cuda")]
impl HandOver {
    pub const NAMES: [&str; 2] =
        ["clEnqueueReleaseExternalMemObjectsKHR", "clEnqueueAcquireExternalMemObjectsKHR"];

    pub fn find(info: &DeviceInfo) -> Result<Self> {
        // SAFETY: both have these parameters.
        Ok(Self(unsafe { [find(info, Self::NAMES[0])?, find(info, Self::NAMES[1])?] }))
    }

    pub fn enqueue(&self, queue: &super::Queue, mem: Raw, acquire: bool) -> Result<super::Event> {
        let (function, name) = (self.0[usize::from(acquire)], Self::NAMES[usize::from(acquire)]);
        queue.with_event(|event| {
            // SAFETY: the handles are live.
            call(queue.info(), name, |_| unsafe {
                Some(function(queue.raw(), 1, &raw const mem, 0, null(), event))
            })
        })
    }
}

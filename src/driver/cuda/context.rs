//! A CUDA context, which is current only during our calls, and host memory pinned through one.

use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUcontext, CUresult};

use super::kernel::Kernels;
use super::memory::{Allocation, KEPT_SCRATCH};
use super::stream::{RawEvent, RawStream};
use super::{has_code, ordinal, warn};
use crate::base::error::Result;
use crate::base::sync::{lock, unique_id};
use crate::driver::cache::Cache;
use crate::driver::info::DeviceInfo;
use crate::driver::span::Span;

/// A context's handle, for objects that the context outlives.
#[derive(Clone, Copy)]
pub(super) struct Handle(usize, pub &'static DeviceInfo);

impl Handle {
    pub fn raw(self) -> CUcontext {
        self.0 as CUcontext
    }

    /// Makes the context current for `calls`, and then restores the thread's own.
    pub fn within<T>(self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        cu!(self.1, cuCtxPushCurrent_v2(self.raw()))?;
        let outcome = calls();
        warn(cu!(self.1, cuCtxPopCurrent_v2(&mut null_mut())));
        outcome
    }
}

pub struct Context {
    // Fields drop in this order, and the context must go last.
    pub(super) streams: Cache<RawStream>,
    pub(super) events: Cache<RawEvent>,
    pub(super) scratch: Cache<Allocation>,
    pub(super) kernels: Mutex<Kernels>,
    /// Cleared once the driver has failed to compile the pack kernels.
    pub builds_kernels: AtomicBool,
    /// For each context whose memory this one has asked to write: whether it may.
    peers: Mutex<Vec<(u64, Result<()>)>>,
    pub(super) handle: Handle,
    owner: Owner,
    pub gpu: &'static DeviceInfo,
    pub id: u64,
}

enum Owner {
    Primary(Handle),
    Private(Handle),
    App,
}

impl Context {
    fn over(handle: Handle, owner: Owner) -> Arc<Self> {
        Arc::new(Self {
            streams: Cache::keeping(32),
            events: Cache::keeping(64),
            scratch: Cache::keeping(KEPT_SCRATCH),
            kernels: Mutex::default(),
            builds_kernels: true.into(),
            peers: Mutex::default(),
            handle,
            owner,
            gpu: handle.1,
            id: unique_id(),
        })
    }

    /// The context that the runtime API and most libraries share.
    pub fn primary(gpu: &'static DeviceInfo) -> Result<Arc<Self>> {
        static KNOWN: Mutex<Vec<(usize, Weak<Context>)>> = Mutex::new(Vec::new());
        let mut known = lock(&KNOWN);
        if let Some(context) =
            known.iter().find(|known| known.0 == gpu.index).and_then(|known| known.1.upgrade())
        {
            return Ok(context);
        }
        let mut raw = null_mut();
        cu!(gpu, cuDevicePrimaryCtxRetain(&raw mut raw, ordinal(gpu)))?;
        let handle = Handle(raw as usize, gpu);
        let context = Self::over(handle, Owner::Primary(handle));
        known.retain(|known| known.0 != gpu.index);
        known.push((gpu.index, Arc::downgrade(&context)));
        Ok(context)
    }

    /// A context that no app shares, and so one that a probe may ruin.
    pub fn private(gpu: &'static DeviceInfo) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        cu!(gpu, cuCtxCreate_v2(&raw mut raw, 0, ordinal(gpu)))?;
        warn(cu!(gpu, cuCtxPopCurrent_v2(&mut null_mut())));
        let handle = Handle(raw as usize, gpu);
        Ok(Self::over(handle, Owner::Private(handle)))
    }

    /// An app's context, which cannot be retained unless it is the primary one.
    pub(super) fn adopt(raw: CUcontext, gpu: &'static DeviceInfo) -> Result<Arc<Self>> {
        let (mut flags, mut active) = (0, 0);
        cu!(gpu, cuDevicePrimaryCtxGetState(ordinal(gpu), &raw mut flags, &raw mut active))?;
        let primary = (active != 0 || raw.is_null()).then(|| Self::primary(gpu)).transpose()?;
        let same = primary.filter(|primary| raw.is_null() || primary.handle.raw() == raw);
        Ok(same.unwrap_or_else(|| Self::of_app(Handle(raw as usize, gpu))))
    }

    /// Pointers that are in use together share one value, so that a kernel can move bytes between them.
    fn of_app(handle: Handle) -> Arc<Self> {
        static KNOWN: Mutex<Vec<(usize, Weak<Context>)>> = Mutex::new(Vec::new());
        let mut known = lock(&KNOWN);
        known.retain(|known| known.1.strong_count() > 0);
        let mut same = known.iter().filter(|known| known.0 == handle.0);
        same.find_map(|known| known.1.upgrade()).unwrap_or_else(|| {
            let context = Self::over(handle, Owner::App);
            known.push((handle.0, Arc::downgrade(&context)));
            context
        })
    }

    /// Whether the app has made it beside the primary one, and so may destroy it at any time.
    pub fn is_app_owned(&self) -> bool {
        matches!(self.owner, Owner::App)
    }

    /// Lets this context write `peer`'s memory. The driver is asked once.
    pub fn enable_peer(&self, peer: &Self) -> Result<()> {
        if self.gpu.index == peer.gpu.index {
            return Ok(());
        }
        let mut peers = lock(&self.peers);
        if let Some((_, outcome)) = peers.iter().find(|known| known.0 == peer.id) {
            return outcome.clone();
        }
        let mut outcome =
            self.handle.within(|| cu!(self.gpu, cuCtxEnablePeerAccess(peer.handle.raw(), 0)));
        if has_code(&outcome, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            outcome = Ok(());
        }
        // An app's context gets a new id whenever it is adopted anew, so remembering it would only pile up.
        peers.extend((!peer.is_app_owned()).then(|| (peer.id, outcome.clone())));
        outcome
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        match *self {
            Self::Primary(Handle(_, gpu)) => {
                warn(cu!(gpu, cuDevicePrimaryCtxRelease_v2(ordinal(gpu))))
            }
            Self::Private(handle) => warn(cu!(handle.1, cuCtxDestroy_v2(handle.raw()))),
            Self::App => {}
        }
    }
}

/// Host memory that every CUDA context sees as pinned.
pub struct Registration(usize, Arc<Context>);

impl Context {
    /// Pins host memory for every context.
    ///
    /// # Safety
    /// `host` outlives the registration.
    pub unsafe fn pin(self: &Arc<Self>, host: Span<'_>) -> Result<Registration> {
        // An app may destroy its own context, which would end the registration.
        let through = if self.is_app_owned() { Self::primary(self.gpu)? } else { self.clone() };
        let (start, flags) = (host.start().cast(), CU_MEMHOSTREGISTER_PORTABLE);
        through
            .handle
            .within(|| cu!(through.gpu, cuMemHostRegister_v2(start, host.len(), flags)))?;
        Ok(Registration(start as usize, through))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        warn(self.1.handle.within(|| cu!(self.1.gpu, cuMemHostUnregister(self.0 as *mut _))));
    }
}

//! What an engine must get from CUDA before a peer copy: shared buffers, and access per direction.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;

use crate::backend::cuda::{Imported, Shared};
use crate::backend::opencl::Context;
use crate::error::Error;
use crate::route::{LeakLimit, Means};
use crate::storage::Storage;
use crate::sync::lock;

pub struct Access {
    means: Arc<Means>,
    /// The GPUs, or ordered pairs of them, that have had their one warning.
    warned: Mutex<FxHashSet<[usize; 2]>>,
}

impl Access {
    pub fn new(means: Arc<Means>) -> Self {
        Self { means, warned: Mutex::default() }
    }

    pub fn leak_limit(&self) -> LeakLimit {
        self.means.leak_limit
    }

    pub fn share(&self, context: &Context, bytes: usize, warn: bool) -> Option<Imported> {
        let gpu = context.info();
        if gpu.cuda_ordinal.is_none()
            || !context.single_device
            || bytes < Shared::granule(gpu).ok()?
            || !self.leak_limit().allows(bytes)
        {
            return None;
        }
        let made =
            self.means.cuda.on(gpu).and_then(|cuda| Imported::allocate(&cuda, context, bytes));
        let complain = |error: &Error| {
            if warn && lock(&self.warned).insert([gpu.index; 2]) {
                log::warn!(
                    "buffers on {gpu} are not shared with CUDA: {}",
                    error.clone().during("sharing")
                );
            }
        };
        made.inspect_err(complain).ok()
    }

    /// The probe's own contexts had access, but the real ones can still meet the limit on peers.
    pub fn enable(&self, src: &Storage, dst: &Storage, warn: bool) -> Result<(), &'static str> {
        let contexts = &self.means.cuda;
        let enabled = contexts.of(src).and_then(|from| from.enable_peer(&*contexts.of(dst)?));
        enabled.map_err(|error| {
            let reason = match error {
                Error::Driver { code: 711, .. } => "a GPU is at CUDA's peer limit of eight",
                _ => "CUDA refused peer access, as it may with an IOMMU or ACS on",
            };
            if let (true, Some(from), Some(to)) = (warn, src.info(), dst.info())
                && lock(&self.warned).insert([from.index, to.index])
            {
                log::warn!("copies from {from} to {to} go staged: {reason}");
            }
            reason
        })
    }
}

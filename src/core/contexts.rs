//! The contexts that an engine has created or adopted.

use std::iter;
use std::sync::{Arc, MutexGuard, Weak};

use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::core::Core;
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::{Context, Raw};
use crate::memory::pool::pinner::PinTarget;

impl Core {
    pub fn open(&self, info: &'static DeviceInfo) -> Result<Arc<Context>> {
        if !info.has_opencl {
            return Err(Error::Invalid(format!(
                "{info} cannot be opened: NVIDIA's OpenCL driver is not installed"
            )));
        }
        let context =
            Arc::new(Context::create(info).map_err(|error| error.during("opening a device"))?);
        self.pool().pinner.offer_context(&context);
        self.contexts().push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The context that we have for these handles, or else the one that `adopt` makes. Each holds
    /// a reference to its handle, so a recycled value is never taken for the old object.
    pub fn context_for(
        &self,
        raw: Raw,
        device: Raw,
        adopt: impl FnOnce() -> Result<Context>,
    ) -> Result<Arc<Context>> {
        let mut contexts = self.contexts();
        let mut known = contexts.iter().filter_map(Weak::upgrade);
        if let Some(known) = known.find(|known| (known.raw(), known.raw_device()) == (raw, device))
        {
            return Ok(known);
        }
        let adopted = Arc::new(adopt()?);
        contexts.push(Arc::downgrade(&adopted));
        Ok(adopted)
    }

    fn contexts(&self) -> MutexGuard<'_, Vec<Weak<Context>>> {
        let mut contexts = lock(&self.contexts);
        contexts.retain(|known| known.strong_count() > 0);
        contexts
    }

    /// All the contexts that new host memory should be pinned for, starting with `first`.
    pub fn pin_targets(&self, first: &Arc<Context>) -> Vec<PinTarget> {
        let others: Vec<_> = self.contexts().iter().filter_map(Weak::upgrade).collect();
        iter::once(first).chain(&others).filter_map(PinTarget::of).collect()
    }
}

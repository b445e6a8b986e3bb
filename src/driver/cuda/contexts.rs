//! The CUDA context in which an engine works on each GPU.

use std::sync::{Arc, Mutex};

use super::Context;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::info::DeviceInfo;

pub struct Contexts {
    known: Mutex<Vec<Arc<Context>>>,
    /// Whether to create contexts, and so stay out of the primary ones that apps share.
    private: bool,
}

impl Contexts {
    pub fn new(private: bool) -> Self {
        Self { known: Mutex::default(), private }
    }

    pub fn on(&self, gpu: &'static DeviceInfo) -> Result<Arc<Context>> {
        let mut known = lock(&self.known);
        if let Some(context) = known.iter().find(|context| context.gpu.index == gpu.index) {
            return Ok(context.clone());
        }
        let context = if self.private { Context::private(gpu) } else { Context::primary(gpu) }?;
        known.push(context.clone());
        Ok(context)
    }
}

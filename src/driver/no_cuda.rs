//! Takes the place of `cuda` in a build without that feature.
//!
//! No device has a CUDA ordinal then, so no value of these types is ever made. Declaring them keeps
//! conditional compilation out of the layers above.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::sync::Arc;

use super::info::DeviceInfo;
use super::opencl::{self, Mem};
use super::span::Span;
use crate::base::error::Result;

pub const ABSENT: &str = "no device has a CUDA ordinal without the feature `cuda`";

pub fn enumerate() -> Vec<DeviceInfo> {
    Vec::new()
}

pub fn can_access(_: &DeviceInfo, _: &DeviceInfo) -> bool {
    false
}

pub struct Contexts;

impl Contexts {
    pub fn new(_private: bool) -> Self {
        Self
    }

    pub fn on(&self, _: &DeviceInfo) -> Result<Arc<Context>> {
        unreachable!("{ABSENT}")
    }
}

pub struct Context {
    pub gpu: &'static DeviceInfo,
    pub id: u64,
    never: Infallible,
}

impl Context {
    pub fn enable_peer(&self, _: &Self) -> Result<()> {
        match self.never {}
    }

    pub unsafe fn pin(&self, _: Span<'_>) -> Result<Infallible> {
        match self.never {}
    }
}

pub struct Memory {
    pub context: Arc<Context>,
    pub pooled: bool,
}

impl Memory {
    pub fn allocate(context: Arc<Context>, _len: usize) -> Result<Self> {
        match context.never {}
    }

    pub fn scratch(context: &Arc<Context>, _len: usize) -> Result<Self> {
        match context.never {}
    }
}

pub struct Shared {
    pub context: Arc<Context>,
}

impl Shared {
    pub fn granule(_: &DeviceInfo) -> Result<usize> {
        unreachable!("{ABSENT}")
    }

    pub fn is_last_reference(&self) -> bool {
        match self.context.never {}
    }
}

pub struct Imported {
    pub mem: Mem,
    pub shared: Shared,
}

impl Imported {
    pub fn freed() -> usize {
        0
    }

    pub fn allocate(cuda: &Context, _: &opencl::Context, _len: usize) -> Result<Self> {
        match cuda.never {}
    }
}

pub type Kernel = Infallible;

pub struct Stream {
    pub context: Arc<Context>,
}

impl Stream {
    pub fn take(context: &Arc<Context>) -> Result<Self> {
        match context.never {}
    }

    pub fn mark(&self) -> Result<Mark> {
        match self.context.never {}
    }
}

#[derive(Clone)]
pub struct AppStream(Infallible);

impl AppStream {
    pub fn identity(&self) -> (u64, usize) {
        match self.0 {}
    }

    pub fn mark(&self) -> Result<Mark> {
        match self.0 {}
    }

    pub fn follow(&self, _: &[Mark]) -> Result<()> {
        match self.0 {}
    }
}

pub struct Mark(Infallible);

impl Mark {
    pub fn has_passed(&self) -> Result<bool> {
        match self.0 {}
    }
}

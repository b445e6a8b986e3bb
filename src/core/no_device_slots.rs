//! Takes the place of `device_slots` in a build without the feature `cuda`, where no cargo uses them.

use std::sync::Arc;
use std::time::Duration;

use crate::base::error::Result;
use crate::core::Core;
use crate::core::sample::Sample;
use crate::driver::cuda::ABSENT;
use crate::driver::info::DeviceInfo;
use crate::memory::region::Region;
use crate::planner::choice::RouteChoice;
use crate::route::remote::cargo::Cargo;
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::SharedSlots;
use crate::wire::slots::SlotSet;

pub struct DevicePath;

pub struct SlotTrial {
    pub gpu: &'static DeviceInfo,
    pub sample: Sample,
    pub is_same_gpu: bool,
    pub timeout: Option<Duration>,
}

impl SlotTrial {
    pub fn map_sample(&self, _: &Core) -> Result<Region> {
        unreachable!("{ABSENT}")
    }
}

impl DevicePath {
    pub fn new(_: &Arc<Core>, _: fn(&SlotTrial) -> Result<()>) -> Self {
        Self
    }

    pub fn gpu_for(&self, _: &Cargo) -> Option<&'static DeviceInfo> {
        None
    }

    pub fn allocate(&self, _: &DeviceInfo, _len: usize) -> Result<SlotSet> {
        unreachable!("{ABSENT}")
    }

    pub fn route(&self, _: &Cargo, _: &SlotSet) -> Result<RouteChoice> {
        unreachable!("{ABSENT}")
    }

    pub async fn offer(&self, _: &Task, _: &Lane, _: &Arc<SlotSet>) -> Result<Option<bool>> {
        unreachable!("{ABSENT}")
    }

    pub async fn map(
        &self,
        _: &Task,
        _: &Lane,
        _: &Cargo,
        _: &SharedSlots,
    ) -> Result<Option<Arc<SlotSet>>> {
        unreachable!("{ABSENT}")
    }
}

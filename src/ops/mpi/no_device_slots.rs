//! Takes the place of `device_slots` in a build without the feature `cuda`, where no message uses them.

use std::sync::{Arc, OnceLock};

use super::message::Messenger;
use crate::base::error::Result;
use crate::core::Core;
use crate::planner::choice::RouteChoice;
use crate::route::remote::cargo::Cargo;
use crate::route::remote::send::Sender;
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::SharedSlots;
use crate::wire::shm::SharedWire;
use crate::wire::slots::SlotSet;

const ABSENT: &str = "no receiver takes device slots without the feature `cuda`";

#[derive(Default)]
pub struct DeviceLink {
    pub slots: OnceLock<SharedWire>,
}

impl DeviceLink {
    pub fn can_receive(&self, _: &Core, _: &Cargo) -> bool {
        false
    }
}

impl Messenger {
    pub(super) async fn device_sender(
        &self,
        _: &Task,
        _: &Lane,
        _: &Cargo,
        _: &DeviceLink,
    ) -> Result<Option<Sender>> {
        Ok(None)
    }
}

pub fn route(_: &Core, _: &Cargo, _: &SlotSet) -> Result<RouteChoice> {
    unreachable!("{ABSENT}")
}

pub async fn probe_and_map(
    _: &Core,
    _: &Task,
    _: &Lane,
    _: &Cargo,
    _: &SharedSlots,
) -> Result<Result<Arc<SlotSet>>> {
    unreachable!("{ABSENT}")
}

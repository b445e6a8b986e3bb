//! The routes to and from another rank. Messages, exchanges and collectives all use them.

pub mod cargo;
pub mod codec;
pub mod handshake;
pub mod item;
pub mod receive;
pub mod send;

use self::cargo::Cargo;
use super::task::Task;
use crate::base::error::Result;
use crate::driver::span::Span;
use crate::memory::pool::Slot;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::Purpose;
use crate::planner::choice::RouteChoice;
use crate::wire::endpoint::lane::Lane;
use crate::wire::path::Path;
use crate::wire::receipt::Receipt;
use crate::wire::slots::WireSlot;

/// The path of a chunk that travels inside its packet.
pub fn inline_path(lane: &Lane) -> Path {
    lane.endpoint.best_path_to(lane.peer()).min(Path::SharedRing)
}

/// Pins a host slot for the cargo's devices. That is done only while the slot is held, because a driver
/// may rewrite the bytes that it pins.
pub fn pin(task: &Task, slot: &WireSlot, cargo: &Cargo) {
    if let Some(host) = slot.region.storage.host() {
        task.resources.pool.pinner.register(&host.block, &cargo.pin_targets, Purpose::Buffer);
    }
}

/// Reads the cargo's bytes from `start` on into a wire's slot, or writes them from there. `device_route`
/// is the route between the cargo and slots in device memory.
async fn copy_wire_slot(
    task: &Task,
    cargo: &Cargo,
    start: usize,
    slot: &WireSlot,
    device_route: Option<&RouteChoice>,
) -> Result<()> {
    let range = start..start + slot.len();
    if slot.region.storage.is_host() {
        return cargo.copy(task, range, slot.span()).await;
    }
    let choice = device_route.expect("slots in device memory have a route");
    Box::pin(cargo.copy_device(task, range, &slot.region, choice)).await
}

/// Waits for something that a wire has posted, unless the lane fails first.
async fn await_receipt(task: &Task, lane: &Lane, receipt: Receipt) -> Result<()> {
    task.poll_until(|| if receipt.is_done() { Ok(Some(())) } else { lane.check().map(|()| None) })
        .await
}

/// Where an inline chunk lies while a device reads or writes it. No other rank has a say in how long it
/// is held, so it can come from the pool.
enum Bounce<'a> {
    Pool(Slot<'a>),
    Own(WireSlot),
    Heap(Block),
}

impl<'a> Bounce<'a> {
    async fn take(task: &'a Task, cargo: &'a Cargo, len: usize) -> Result<Self> {
        if cargo.pin_targets.is_empty() || len > task.resources.pool.max_slot_len() {
            return Block::on_heap(len).map(Self::Heap);
        }
        // A step behind the app's streams may hold its slot for any time, so that is not one of the pool's.
        if task.app_streams.is_some()
            && len == cargo.len
            && let Some(slot) = cargo.own_slots()?.take(len)
        {
            pin(task, &slot, cargo);
            return Ok(Self::Own(slot));
        }
        task.await_app_streams().await?;
        task.slot(len, &cargo.pin_targets).await.map(Self::Pool)
    }

    fn span(&self) -> Span<'_> {
        match self {
            Self::Pool(slot) => slot.span(),
            Self::Own(slot) => slot.span(),
            Self::Heap(block) => block.span(),
        }
    }
}

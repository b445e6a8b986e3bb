//! Sends a cargo. The reads of later chunks overlap the wire's work on earlier ones.

use std::ops::Range;
use std::sync::Arc;

use super::cargo::Cargo;
use super::codec::Segment;
use super::{Bounce, await_receipt, copy_wire_slot, pin};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::planner::choice::RouteChoice;
use crate::planner::compression::Stage;
use crate::route::pipeline::{Turns, pipeline};
use crate::route::task::Task;
use crate::wire::Wire;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{Carrier, FRAME_ROOM, Packet};
use crate::wire::path::Path;
use crate::wire::shm::SharedWire;
use crate::wire::slots::SlotSet;

/// Sends all of a short cargo inside one packet.
pub async fn send_inline(task: &Task, lane: &Lane, cargo: &Cargo) -> Result<()> {
    let mut bytes = Vec::new();
    if cargo.len > 0 {
        let bounce = Bounce::take(task, cargo, cargo.len).await?;
        cargo.copy(task, 0..cargo.len, bounce.span()).await?;
        bytes = bounce.span().to_vec_with_room(FRAME_ROOM);
    }
    let receipt = lane.send(Packet::Chunk(Carrier::Inline { bytes, loan: None }))?;
    await_receipt(task, lane, receipt).await?;
    task.add_bytes(cargo.len);
    Ok(())
}

/// What the handshake has settled for a long cargo.
pub struct Sender {
    pub wire: Box<dyn Wire>,
    pub chunk: usize,
    /// They cover the whole cargo.
    pub segments: Vec<Segment>,
}

/// The route from the cargo to the wire's slots, if those lie in device memory.
type DeviceRoute<'a> = Option<&'a RouteChoice>;

impl Sender {
    /// For slots in device memory. A cargo that stays in the GPUs' memory is faster than the codec's kernels.
    pub fn through_device(slots: &Arc<SlotSet>, cargo: &Cargo) -> Self {
        let segments = vec![Segment { range: 0..cargo.len, compressor: None }];
        Self { wire: Box::new(SharedWire(slots.clone())), chunk: slots.len, segments }
    }

    /// The wire's slots, if they lie in device memory.
    pub fn device_slots(&self) -> Option<&SlotSet> {
        (self.wire.path() == Path::SharedDevice).then(|| &**self.wire.slots())
    }

    /// It ends when the chunks need nothing more of this rank.
    pub async fn send(
        &self,
        task: &Task,
        lane: &Lane,
        cargo: &Cargo,
        route: DeviceRoute<'_>,
    ) -> Result<()> {
        let turns = &Turns::default();
        let segments = (0..self.segments.len()).map(|number| async move {
            let Segment { range, compressor } = &self.segments[number];
            let Some((compressor, plain)) =
                compressor.as_ref().zip(cargo.contiguous(range.clone()))
            else {
                let _turn = turns.take(task, number).await?;
                return self.send_range(task, lane, cargo, range.clone(), route).await;
            };
            // This segment is encoded while the segment before it is sent.
            let stream = Box::pin(compressor.compress(task, &plain)).await?;
            let _turn = turns.take(task, number).await?;
            let sent = stream.as_ref().map_or(&plain, |stream| &stream.region);
            if let Some(stream) = &stream {
                let element_size = stream.element.bytes;
                lane.send(Packet::Compressed {
                    len: plain.len,
                    stream_len: sent.len,
                    element_size,
                })?;
                task.add_saved_bytes(plain.len - sent.len);
            }
            let cargo = Cargo::of_region(Direction::Read, sent);
            compressor
                .timed(
                    Stage::Link,
                    sent.len,
                    self.send_range(task, lane, &cargo, 0..sent.len, None),
                )
                .await
        });
        pipeline(task, 2, segments).await?;
        task.add_bytes(cargo.len);
        Ok(())
    }

    async fn send_range(
        &self,
        task: &Task,
        lane: &Lane,
        cargo: &Cargo,
        range: Range<usize>,
        route: DeviceRoute<'_>,
    ) -> Result<()> {
        let (slot_turns, send_turns) = (&Turns::default(), &Turns::default());
        let chunks = (0..range.len().div_ceil(self.chunk)).map(|number| {
            let start = range.start + number * self.chunk;
            let len = self.chunk.min(range.end - start);
            async move {
                let slot_turn = slot_turns.take(task, number).await?;
                let take = || lane.check().and_then(|()| self.wire.slots().take_or_allocate(len));
                let slot = task.poll_until(take).await?;
                // A chunk on the heap keeps its turn, so that there is only one at a time.
                let _heap_turn = slot.lease.is_none().then_some(slot_turn);
                if slot.lease.is_some() {
                    pin(task, &slot, cargo);
                }
                copy_wire_slot(task, cargo, start, &slot, route).await?;
                let send_turn = send_turns.take(task, number).await?;
                let receipt = self.wire.send(lane, slot)?;
                drop(send_turn);
                await_receipt(task, lane, receipt).await
            }
        });
        pipeline(task, self.wire.slots().count(), chunks).await
    }
}

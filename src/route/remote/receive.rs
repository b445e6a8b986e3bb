//! Receives a cargo in whatever chunks the sender cuts. The writes of earlier chunks overlap the wire's
//! work on later ones. Every length and index that arrives is checked before it is used.

use std::pin::Pin;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::cargo::Cargo;
use super::codec::StreamRooms;
use super::{Bounce, await_receipt, copy_wire_slot, inline_path, pin};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::KIB;
use crate::planner::choice::RouteChoice;
use crate::planner::codec::{Element, HEADER_LEN};
use crate::route::codec::{Stream, decode};
use crate::route::pipeline::{Turn, Turns, pipeline};
use crate::route::task::Task;
use crate::wire::endpoint::lane::{Arrival, Lane};
use crate::wire::frame::{Carrier, Packet};
use crate::wire::path::Path;
use crate::wire::staging::SLOT_COUNT;
use crate::wire::{Wire, unexpected_packet};

pub struct Receiver<'a> {
    task: &'a Task,
    lane: &'a Lane,
    /// The wires that the sender may choose from.
    pub wires: SmallVec<[&'a dyn Wire; 3]>,
    /// The route to the cargo from slots in device memory.
    pub device_route: Option<RouteChoice>,
    pub stream_rooms: Option<&'a StreamRooms>,
    path: OnceLock<Path>,
}

impl<'a> Receiver<'a> {
    /// A receiver that so far takes only inline chunks. The lane has met its message.
    pub fn new(task: &'a Task, lane: &'a Lane) -> Self {
        Self {
            task,
            lane,
            wires: SmallVec::new(),
            device_route: None,
            stream_rooms: None,
            path: OnceLock::new(),
        }
    }

    /// Returns the path that the chunks took.
    pub async fn receive(&self, cargo: &Cargo) -> Result<Path> {
        if self.wires.is_empty() {
            self.receive_whole(cargo).await?;
        } else {
            self.receive_chunks(cargo).await?;
        }
        self.task.add_bytes(cargo.len);
        Ok(self.path.get().copied().unwrap_or_else(|| inline_path(self.lane)))
    }

    async fn receive_whole(&self, cargo: &Cargo) -> Result<()> {
        match self.task.await_rank(self.lane.receive()).await? {
            Packet::Chunk(Carrier::Inline { bytes, loan: None }) if bytes.len() == cargo.len => {
                self.write_inline(cargo, 0, &bytes).await
            }
            other => Err(self.refuse(other)),
        }
    }

    /// Its type is written out because a compressed segment calls it again for the stream.
    fn receive_chunks<'b>(
        &'b self,
        cargo: &'b Cargo,
    ) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'b>> {
        Box::pin(async move {
            let (turns, announced) = (&Turns::default(), &AtomicUsize::new(0));
            // Nobody knows how many chunks there are, so the last few may find that they are not needed.
            let chunks = (0..).take_while(|_| announced.load(Relaxed) < cargo.len).map(
                |number| async move {
                    let turn = turns.take(self.task, number).await?;
                    let start = announced.load(Relaxed);
                    if start == cargo.len {
                        return Ok(());
                    }
                    let packet = self.task.await_rank(self.lane.receive()).await?;
                    let len = match &packet {
                        Packet::Chunk(carrier) => carrier.len(),
                        Packet::Compressed { len, .. } => *len,
                        _ => 0,
                    };
                    if !(1..=cargo.len - start).contains(&len) {
                        return Err(self.refuse(packet));
                    }
                    announced.store(start + len, Relaxed);
                    match packet {
                        Packet::Chunk(carrier) => {
                            self.take_chunk(cargo, start, self.lane.arrival(carrier), turn).await
                        }
                        compressed => {
                            Box::pin(self.take_segment(cargo, start, compressed, turn)).await
                        }
                    }
                },
            );
            pipeline(self.task, cargo.len.div_ceil(256 * KIB).min(SLOT_COUNT), chunks).await
        })
    }

    async fn take_chunk(
        &self,
        cargo: &Cargo,
        start: usize,
        mut chunk: Arrival,
        turn: Turn<'_>,
    ) -> Result<()> {
        let path = match chunk.carrier() {
            Carrier::Inline { bytes, .. } => {
                drop(turn);
                return self.write_inline(cargo, start, bytes).await;
            }
            Carrier::Network { .. } => Path::Network,
            Carrier::Shared { path, .. } => *path,
        };
        let wire = self.wires.iter().find(|wire| wire.path() == path);
        let wire = wire.ok_or_else(|| unexpected_packet(chunk.sender))?;
        self.path.get_or_init(|| path);
        let slot =
            self.task.poll_until(|| self.lane.check().and_then(|()| wire.slot_for(&chunk))).await?;
        let is_on_heap = path == Path::Network && slot.lease.is_none();
        // A chunk on the heap keeps its turn, so that there is only one at a time.
        let _heap_turn = is_on_heap.then_some(turn);
        if !is_on_heap {
            pin(self.task, &slot, cargo);
        }
        await_receipt(self.task, self.lane, wire.receive(self.lane, &mut chunk, &slot)?).await?;
        copy_wire_slot(self.task, cargo, start, &slot, self.device_route.as_ref()).await
    }

    async fn write_inline(&self, cargo: &Cargo, start: usize, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let bounce = Bounce::take(self.task, cargo, bytes.len()).await?;
        bounce.span().copy_from_slice(bytes);
        cargo.copy(self.task, start..start + bytes.len(), bounce.span()).await
    }

    /// Collects a stream while it has the turn, and then decodes it.
    async fn take_segment(
        &self,
        cargo: &Cargo,
        start: usize,
        packet: Packet,
        turn: Turn<'_>,
    ) -> Result<()> {
        let Packet::Compressed { len, stream_len, element_size } = packet else {
            return Err(self.refuse(packet));
        };
        let is_decodable =
            cargo.codable.iter().any(|range| range.start <= start && start + len <= range.end);
        let rooms = self.stream_rooms.filter(|rooms| {
            is_decodable && (HEADER_LEN..len.min(rooms.len + 1)).contains(&stream_len)
        });
        let element = Element::ALL.into_iter().find(|element| element.bytes == element_size);
        let (Some(rooms), Some(element), Some(plain)) =
            (rooms, element, cargo.contiguous(start..start + len))
        else {
            return Err(self.refuse(packet));
        };
        let room = rooms.take(self.task).await?;
        let stream = Stream { region: room.region.part(0, stream_len), element };
        self.receive_chunks(&Cargo::of_region(Direction::Write, &stream.region)).await?;
        drop(turn);
        self.task.add_saved_bytes(len - stream_len);
        decode(self.task, &stream, &plain).await
    }

    fn refuse(&self, packet: Packet) -> Error {
        if let Packet::Chunk(carrier) = packet {
            drop(self.lane.arrival(carrier));
        }
        unexpected_packet(self.lane.peer())
    }
}

//! The work of one send and of one receive: the handshake, if the message is long, and then its route.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::units::KIB;
use crate::core::Core;
use crate::core::device_slots::DevicePath;
use crate::planner::chunks::Chunking;
use crate::planner::compression::Speeds;
use crate::probe;
use crate::route::remote::cargo::Cargo;
use crate::route::remote::codec::{self, StreamRooms};
use crate::route::remote::receive::Receiver;
use crate::route::remote::send::{Sender, send_inline};
use crate::route::remote::{handshake, inline_path};
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{Packet, SharedSlots, Terms};
use crate::wire::mpi::NetworkWire;
use crate::wire::path::Path;
use crate::wire::shm::SharedWire;
use crate::wire::slots::SlotSet;
use crate::wire::staging::SLOT_LEN;
use crate::wire::{Rank, Wire};

/// The longest message that travels inside its first packet.
const MAX_INLINE: usize = 32 * KIB;

/// A chunk on the heap is far slower than a device's slot, so a message waits long for one.
const DEVICE_PATIENCE: Duration = Duration::from_secs(1);

/// Sends and receives the messages of one communicator, and keeps what their handshakes have settled.
pub struct Messenger {
    core: Arc<Core>,
    pub device_path: Arc<DevicePath>,
    peers: Mutex<FxHashMap<Rank, Arc<Peer>>>,
    /// The device slots that the communicator sends through, on the first GPU that needs them. It holds
    /// `None` if they could not be allocated.
    device_slots: OnceLock<Option<Arc<SlotSet>>>,
}

#[derive(Default)]
struct Peer {
    has_mapped_our_ring: OnceLock<bool>,
    ring: OnceLock<SharedWire>,
    has_mapped_our_device_slots: OnceLock<bool>,
    /// They are mapped only for the GPU that first received through them.
    device_slots: OnceLock<SharedWire>,
    /// What compressed messages to this rank have measured.
    speeds: Arc<Mutex<Speeds>>,
}

impl Messenger {
    pub fn new(core: &Arc<Core>) -> Self {
        let device_path = Arc::new(DevicePath::new(core, probe::device_slots::run));
        Self {
            core: core.clone(),
            device_path,
            peers: Mutex::default(),
            device_slots: OnceLock::new(),
        }
    }

    /// Builds the kernels that a message's cargo needs.
    pub fn prepare(&self, cargo: Cargo) -> Result<Cargo> {
        let chunk = Chunking::STAGED.overlapped(cargo.len, SLOT_LEN).chunk;
        cargo.prepared(self.core.compression, chunk)
    }

    fn peer(&self, rank: Rank) -> Arc<Peer> {
        lock(&self.peers).entry(rank).or_default().clone()
    }

    /// It ends when the receive has, and returns the path.
    pub async fn send(&self, task: &Task, lane: &Lane, cargo: &Cargo) -> Result<Path> {
        let path = if cargo.len <= MAX_INLINE {
            send_inline(task, lane, cargo).await?;
            inline_path(lane)
        } else {
            Box::pin(self.send_in_chunks(task, lane, cargo)).await?
        };
        task.await_rank(lane.delivered()).await?;
        Ok(path)
    }

    async fn send_in_chunks(&self, task: &Task, lane: &Lane, cargo: &Cargo) -> Result<Path> {
        let (peer, terms) =
            (self.peer(lane.peer()), handshake::request_terms(task, lane, None).await?);
        let by_device = match terms.path {
            Path::SharedDevice => self.device_sender(task, lane, cargo, &peer).await?,
            _ => None,
        };
        let sender = match by_device {
            Some(sender) => sender,
            None => {
                let slots = &lane.endpoint.staging.send_slots;
                let wire =
                    handshake::host_wire(task, lane, &terms, slots, &peer.has_mapped_our_ring)
                        .await?;
                let max_chunk = if wire.path() == Path::Network {
                    slots.len.min(terms.max_chunk)
                } else {
                    slots.len
                };
                Sender {
                    wire,
                    chunk: Chunking::STAGED.overlapped(cargo.len, max_chunk).chunk,
                    segments: codec::segments(
                        cargo,
                        &terms.decodable,
                        self.core.compression,
                        &peer.speeds,
                    ),
                }
            }
        };
        let route = sender.device_slots().map(|slots| self.device_path.route(cargo, slots));
        sender.send(task, lane, cargo, route.transpose()?.as_ref()).await?;
        Ok(sender.wire.path())
    }

    /// A sender through device slots, if both ends can use them. Communicators that send from the same
    /// GPU share one set.
    async fn device_sender(
        &self,
        task: &Task,
        lane: &Lane,
        cargo: &Cargo,
        peer: &Peer,
    ) -> Result<Option<Sender>> {
        let Some(gpu) = self.device_path.gpu_for(cargo) else { return Ok(None) };
        let slots = self.device_slots.get_or_init(|| {
            let allocate = || {
                let slots = self.device_path.allocate(gpu, usize::MAX);
                slots.map(|slots| slots.with_patience(DEVICE_PATIENCE))
            };
            let warn =
                |error: &_| log::warn!("messages do not go by {}: {error}", Path::SharedDevice);
            lane.endpoint
                .staging
                .device_slots
                .get_or_make(gpu.index, allocate)
                .inspect_err(warn)
                .ok()
        });
        let Some(slots) = slots.as_ref().filter(|slots| slots.lie_on(gpu)) else { return Ok(None) };
        let is_mapped = &peer.has_mapped_our_device_slots;
        if is_mapped.get().is_none()
            && let Some(answer) = self.device_path.offer(task, lane, slots).await?
        {
            is_mapped.get_or_init(|| answer);
        }
        Ok((is_mapped.get() == Some(&true)).then(|| Sender::through_device(slots, cargo)))
    }

    /// Returns the path.
    pub async fn receive(&self, task: &Task, lane: &Lane, cargo: &Cargo) -> Result<Path> {
        let sent = task.await_rank(lane.matched()).await?.len;
        if sent != cargo.len {
            return Err(Error::MessageLength { sent, expected: cargo.len });
        }
        let path = match handshake::next_request(task, lane).await? {
            None => Receiver::new(task, lane).receive(cargo).await?,
            Some(_) => Box::pin(self.receive_in_chunks(task, lane, cargo)).await?,
        };
        lane.send(Packet::Done)?;
        Ok(path)
    }

    async fn receive_in_chunks(&self, task: &Task, lane: &Lane, cargo: &Cargo) -> Result<Path> {
        // Both ends are ready by now. Long messages from one rank take turns, since each can use all slots.
        task.await_rank(lane.turn()).await?;
        let (peer, endpoint) = (self.peer(lane.peer()), &lane.endpoint);
        let stream_rooms = StreamRooms::reserve(task, cargo).await?;
        let network = NetworkWire(endpoint.staging.recv_slots.clone());
        let takes_device_slots = self
            .device_path
            .gpu_for(cargo)
            .is_some_and(|gpu| peer.device_slots.get().is_none_or(|wire| wire.0.lie_on(gpu)));
        let limit = if takes_device_slots { Path::SharedDevice } else { Path::SharedRing };
        let path = endpoint.best_path_to(lane.peer()).min(limit);
        let terms =
            Terms { path, max_chunk: network.0.len, decodable: stream_rooms.decodable(cargo) };
        lane.send(Packet::Accept(Box::new(terms)))?;
        while let Some(offer) = handshake::next_offer(task, lane).await? {
            if offer.path == Path::SharedDevice && takes_device_slots {
                let mapped = self.device_path.map(task, lane, cargo, &offer).await?;
                handshake::answer_offer(lane, mapped, &peer.device_slots)?;
            } else {
                let mapped = handshake::usable(lane, Path::SharedRing, map_ring_once(lane, &offer));
                handshake::answer_offer(lane, mapped, &peer.ring)?;
            }
        }
        let mut receiver = Receiver::new(task, lane);
        receiver.stream_rooms = Some(&stream_rooms);
        receiver.wires.push(&network);
        receiver.wires.extend(peer.ring.get().map(|wire| wire as &dyn Wire));
        if let Some(wire) = peer.device_slots.get().filter(|_| takes_device_slots) {
            receiver.wires.push(wire);
            receiver.device_route = Some(self.device_path.route(cargo, &wire.0)?);
        }
        receiver.receive(cargo).await
    }
}

/// Maps another rank's ring, unless another communicator already has.
fn map_ring_once(lane: &Lane, offer: &SharedSlots) -> std::io::Result<Arc<SlotSet>> {
    let mapped = handshake::map_ring(lane, offer)?;
    let process = lane.endpoint.process_of(lane.peer()).unwrap_or_default();
    lane.endpoint.staging.peer_rings.get_or_make((process, offer.id), || Ok(mapped))
}

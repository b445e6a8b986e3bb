//! What an exchange keeps of one neighbour, and one step with that neighbour.
//!
//! A step is a message each way, even if one has no bytes. The first step has a message's handshake, and
//! later steps use its terms. Nothing is acknowledged: a neighbour's message shows that it has finished
//! the step before.

use std::cmp::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use cl3::error_codes::CL_INVALID_OPERATION;
use itertools::{EitherOrBoth, Itertools};

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::base::units::{KIB, MIB};
use crate::core::device_slots::DevicePath;
use crate::driver::info::DeviceInfo;
use crate::planner::chunks::Chunking;
use crate::planner::compression::Compression;
use crate::route::pipeline::join_isolated;
use crate::route::remote::cargo::Cargo;
use crate::route::remote::codec::{self, StreamRooms};
use crate::route::remote::handshake::{self, TermsRequest};
use crate::route::remote::receive::Receiver;
use crate::route::remote::send::{Sender, send_inline};
use crate::route::task::Task;
use crate::wire::endpoint::Endpoint;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{Packet, Signature, Terms};
use crate::wire::mpi::NetworkWire;
use crate::wire::path::Path;
use crate::wire::shm::SharedWire;
use crate::wire::slots::SlotSet;
use crate::wire::staging::{SLOT_COUNT, SLOT_LEN};
use crate::wire::{Rank, Tag, Wire, unexpected_packet};

/// Up to these lengths a step's bytes travel inside its packet, and the channel needs no slots. Over the
/// network that saves an MPI message, which is worth a few more copies on the host.
const MAX_INLINE_ON_NODE: usize = 8 * KIB;
const MAX_INLINE_ON_NETWORK: usize = 64 * KIB;

/// OpenCL's buffers reach device slots through CUDA's context, and each change of context takes 0.15 ms. For a
/// shorter step the shared ring is faster.
const MIN_FROM_OPENCL_TO_DEVICE_SLOTS: usize = 24 * MIB;

/// The slots of one direction over the network hold at most this much. The host's own copies are the limit
/// there, and they are up to a fifth quicker while the slots stay in its cache.
const NETWORK_WINDOW: usize = 2 * SLOT_LEN;

pub struct Channel {
    pub endpoint: Arc<Endpoint>,
    pub peer: Rank,
    device_path: Arc<DevicePath>,
    /// Set by the exchange's first start.
    tag: OnceLock<Tag>,
    /// Why the channel takes no more steps.
    ended: OnceLock<Error>,
    /// A first step that has failed may have left these mapped, so the next offers the same.
    slots: OnceLock<Arc<SlotSet>>,
    device_slots: Mutex<DeviceSlots>,
    /// It holds `None` for a cargo that goes inline.
    sender: OnceLock<Option<Sender>>,
    reception: OnceLock<Reception>,
    /// The neighbour's slots, if it has shared them.
    ring: OnceLock<SharedWire>,
    neighbours_device_slots: OnceLock<SharedWire>,
}

/// A channel's slots in device memory. It never offers a second set.
#[derive(Clone, Default)]
enum DeviceSlots {
    #[default]
    Untried,
    Offered(Arc<SlotSet>),
    Unusable,
}

/// What this rank has set aside for the neighbour's chunks.
struct Reception {
    /// It is `None` for a cargo that comes inline.
    network: Option<NetworkWire>,
    stream_rooms: StreamRooms,
}

/// A channel, and the cargoes of one plan: the cargo that is sent, and the cargo that is received.
pub struct Neighbour {
    pub channel: Arc<Channel>,
    pub cargoes: [Cargo; 2],
    pub compression: Compression,
}

/// The length of the chunks of a channel's cargo.
pub fn chunk_len(len: usize) -> usize {
    Chunking::STAGED.overlapped(len, SLOT_LEN).chunk
}

/// The tag of halos whose cells travel in Fortran's order of a NumPy array. The app's own are never negative.
pub fn transposed_tag(tag: i32) -> i32 {
    !tag
}

/// A short step gets slots for two, so that it never waits for the neighbour to return those of the last.
fn slot_count(len: usize, path: Path) -> usize {
    let chunk = chunk_len(len);
    let most = if path == Path::Network { NETWORK_WINDOW / chunk } else { SLOT_COUNT };
    (2 * len.div_ceil(chunk)).min(most).min(SLOT_COUNT)
}

impl Channel {
    pub fn new(endpoint: &Arc<Endpoint>, device_path: &Arc<DevicePath>, peer: Rank) -> Self {
        Self {
            endpoint: endpoint.clone(),
            peer,
            device_path: device_path.clone(),
            device_slots: Mutex::default(),
            neighbours_device_slots: OnceLock::new(),
            tag: OnceLock::new(),
            ended: OnceLock::new(),
            slots: OnceLock::new(),
            sender: OnceLock::new(),
            reception: OnceLock::new(),
            ring: OnceLock::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.tag.get().is_some()
    }

    /// Pairs the channel with the neighbour's next, unless that has been done. It fails if the channel
    /// can take no more steps.
    pub fn open(&self) -> Result<()> {
        self.tag.get_or_init(|| self.endpoint.open_channel(self.peer));
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    pub fn open_step(&self, len: usize) -> [Lane; 2] {
        self.endpoint.open_step(
            self.peer,
            *self.tag.get().expect("a start opens the channel first"),
            len,
        )
    }

    /// Fails a step that this rank could not start, on the neighbour too.
    pub fn fail_step(&self, len: usize, error: &Error) {
        self.open_step(len).iter().for_each(|lane| lane.close(Err(error)));
    }

    /// Why no later step can work, if that is known.
    pub fn failure(&self) -> Option<Error> {
        self.ended
            .get()
            .cloned()
            .or_else(|| self.endpoint.channel_failure(self.peer, *self.tag.get()?))
    }

    /// Ends an open channel for good, on the neighbour too.
    pub fn end(&self, error: &Error) {
        if let Some(&tag) = self.tag.get() {
            self.endpoint.end_channel(self.peer, tag, self.ended.get_or_init(|| error.clone()));
        }
    }

    /// The cargo's GPU, if this end would use device slots.
    fn gpu_for(&self, cargo: &Cargo) -> Option<&'static DeviceInfo> {
        let is_worth_it =
            cargo.home()?.cuda().is_some() || cargo.len >= MIN_FROM_OPENCL_TO_DEVICE_SLOTS;
        self.device_path.gpu_for(cargo).filter(|_| is_worth_it)
    }

    fn goes_inline(&self, len: usize) -> bool {
        len <= if self.endpoint.shares_memory_with(self.peer) {
            MAX_INLINE_ON_NODE
        } else {
            MAX_INLINE_ON_NETWORK
        }
    }
}

/// Refuses a thread other than the one that made the communicator.
pub fn check_thread(endpoint: &Endpoint) -> Result<()> {
    process::refuse_if_forked()?;
    if endpoint.mailbox.is_owners_thread() {
        return Ok(());
    }
    let problem =
        "only the thread that made a communicator may use it, its requests and its exchanges";
    Err(Error::bad_handle(CL_INVALID_OPERATION, problem))
}

impl Neighbour {
    pub fn bytes(&self) -> usize {
        self.cargoes.iter().map(|cargo| cargo.len).sum()
    }

    /// What a step counts towards a join: each byte that it receives, and its two messages.
    pub fn to_enqueue(&self) -> usize {
        self.cargoes[1].len + 2
    }

    /// Runs one step, and returns its path.
    pub async fn step(&self, task: &Task, lanes: &[Lane; 2]) -> Result<Path> {
        let ([outgoing, incoming], path) = (lanes, &OnceLock::new());
        let halves = Direction::BOTH.into_iter().map(|direction| async move {
            if direction == Direction::Read {
                let sent = self.send(task, outgoing).await;
                outgoing.close(sent.as_ref().copied());
                // The neighbour's failures show in its own message, if they concern this rank.
                let sent = if matches!(sent, Err(Error::Remote { .. })) { Ok(()) } else { sent };
                return sent.map(|()| task.note_enqueued(1));
            }
            let received = self.receive(task, incoming).await.map(|found| _ = path.set(found));
            incoming.close(received.as_ref().copied());
            if let Err(error @ Error::Remote { .. }) = &received {
                // The neighbour has failed its step, and may have left without taking our chunks.
                outgoing.abort(error);
            }
            received
        });
        first_cause(join_isolated(task, halves).await)?;
        Ok(self.path(*path.get().expect("the receive has succeeded")))
    }

    /// The path of the direction that has more bytes, or the less direct of two that have as many.
    fn path(&self, received: Path) -> Path {
        let Some(Some(sender)) = self.channel.sender.get() else { return received };
        match self.cargoes[0].len.cmp(&self.cargoes[1].len) {
            Ordering::Greater => sender.wire.path(),
            Ordering::Equal => sender.wire.path().min(received),
            Ordering::Less => received,
        }
    }

    async fn send(&self, task: &Task, lane: &Lane) -> Result<()> {
        let sender = match self.channel.sender.get() {
            Some(sender) => sender,
            None => {
                let agreed = Box::pin(self.agree_on_sending(task, lane)).await?;
                self.channel.sender.get_or_init(|| agreed)
            }
        };
        let cargo = &self.cargoes[0];
        let Some(sender) = sender else { return send_inline(task, lane, cargo).await };
        let route = sender.device_slots().map(|slots| self.channel.device_path.route(cargo, slots));
        Box::pin(sender.send(task, lane, cargo, route.transpose()?.as_ref())).await
    }

    async fn agree_on_sending(&self, task: &Task, lane: &Lane) -> Result<Option<Sender>> {
        let cargo = &self.cargoes[0];
        let terms = handshake::request_terms(task, lane, Some(self.signature())).await?;
        if self.channel.goes_inline(cargo.len) && terms.decodable.is_empty() {
            return Ok(None);
        }
        if terms.path == Path::SharedDevice
            && let Some(sender) = self.agree_on_device_slots(task, lane).await?
        {
            return Ok(Some(sender));
        }
        let make_slots =
            if terms.path > Path::Network { SlotSet::shareable } else { SlotSet::private };
        let chunk = chunk_len(cargo.len);
        let made = Arc::new(make_slots(slot_count(cargo.len, terms.path), chunk)?);
        let slots = self.channel.slots.get_or_init(|| made);
        let wire = handshake::host_wire(task, lane, &terms, slots, &OnceLock::new()).await?;
        *lock(&slots.descriptor) = None;
        let segments = codec::segments(cargo, &terms.decodable, self.compression, &Arc::default());
        Ok(Some(Sender { wire, chunk, segments }))
    }

    /// A sender through slots in device memory, if this end can use them and the neighbour maps them.
    async fn agree_on_device_slots(&self, task: &Task, lane: &Lane) -> Result<Option<Sender>> {
        let (Channel { device_path, device_slots, peer, .. }, cargo) =
            (&*self.channel, &self.cargoes[0]);
        let Some(gpu) = self.channel.gpu_for(cargo) else { return Ok(None) };
        let warn = |error: &_| {
            log::warn!(
                "an exchange with rank {peer} does not go by {}: {error}",
                Path::SharedDevice
            )
        };
        let slots = match lock(device_slots).clone() {
            DeviceSlots::Untried => {
                device_path.allocate(gpu, cargo.len).inspect_err(warn).ok().map(Arc::new)
            }
            DeviceSlots::Offered(slots) => Some(slots),
            DeviceSlots::Unusable => None,
        };
        let Some(slots) = slots else { return Ok(None) };
        *lock(device_slots) = DeviceSlots::Offered(slots.clone());
        if device_path.offer(task, lane, &slots).await? != Some(true) {
            *lock(device_slots) = DeviceSlots::Unusable;
            return Ok(None);
        }
        *lock(&slots.descriptor) = None;
        Ok(Some(Sender::through_device(&slots, cargo)))
    }

    async fn receive(&self, task: &Task, lane: &Lane) -> Result<Path> {
        let (channel, cargo) = (&*self.channel, &self.cargoes[1]);
        let envelope = task.await_rank(lane.matched()).await?;
        if let Some(request) = handshake::next_request(task, lane).await? {
            Box::pin(self.agree_on_receiving(task, lane, request)).await?;
        }
        let reception = channel.reception.get().filter(|_| envelope.len == cargo.len);
        let Reception { network, stream_rooms } =
            reception.ok_or_else(|| unexpected_packet(channel.peer))?;
        let mut receiver = Receiver::new(task, lane);
        receiver.wires.extend(network.iter().map(|wire| wire as &dyn Wire));
        receiver.wires.extend(channel.ring.get().map(|wire| wire as &dyn Wire));
        if let Some(wire) = channel.neighbours_device_slots.get() {
            receiver.wires.push(wire);
            receiver.device_route = Some(channel.device_path.route(cargo, &wire.0)?);
        }
        receiver.stream_rooms = Some(stream_rooms);
        task.note_enqueued(1);
        receiver.receive(cargo).await
    }

    async fn agree_on_receiving(
        &self,
        task: &Task,
        lane: &Lane,
        request: TermsRequest,
    ) -> Result<()> {
        let (channel, cargo) = (&*self.channel, &self.cargoes[1]);
        let signature = request.signature.ok_or_else(|| unexpected_packet(channel.peer))?;
        if let Err(error) = self.check_signature(&signature) {
            return Err(channel.ended.get_or_init(|| error).clone());
        }
        let max_chunk = chunk_len(cargo.len);
        let stream_rooms = StreamRooms::reserve(task, cargo).await?;
        let make_slots = || SlotSet::private(slot_count(cargo.len, Path::Network), max_chunk);
        let needs_slots = !channel.goes_inline(cargo.len) || stream_rooms.len > 0;
        let network = needs_slots.then(make_slots).transpose()?.map(Arc::new).map(NetworkWire);
        let reception = channel.reception.get_or_init(|| Reception { network, stream_rooms });
        let takes_device_slots = channel.gpu_for(cargo).is_some();
        let limit = if takes_device_slots { Path::SharedDevice } else { Path::SharedRing };
        let path = channel.endpoint.best_path_to(channel.peer).min(limit);
        let terms = Terms { path, max_chunk, decodable: reception.stream_rooms.decodable(cargo) };
        lane.send(Packet::Accept(Box::new(terms)))?;
        while let Some(offer) = handshake::next_offer(task, lane).await? {
            if offer.path == Path::SharedDevice && takes_device_slots {
                let mapped = channel.device_path.map(task, lane, cargo, &offer).await?;
                handshake::answer_offer(lane, mapped, &channel.neighbours_device_slots)?;
            } else {
                let mapped = handshake::map_ring(lane, &offer).map(Arc::new);
                let mapped = handshake::usable(lane, Path::SharedRing, mapped);
                handshake::answer_offer(lane, mapped, &channel.ring)?;
            }
        }
        Ok(())
    }

    fn signature(&self) -> Signature {
        let [sends, receives] = self.cargoes.each_ref().map(Cargo::tag_lengths);
        Signature { sends, receives }
    }

    /// Both ranks compare both directions, so both find the same mismatch before anything is written.
    fn check_signature(&self, theirs: &Signature) -> Result<()> {
        let (ours, rank, peer) = (self.signature(), self.channel.endpoint.rank, self.channel.peer);
        let directions = [
            (&ours.sends, &theirs.receives, rank, peer),
            (&theirs.sends, &ours.receives, peer, rank),
        ];
        for (sent, expected, sender, receiver) in directions {
            for lengths in sent.iter().merge_join_by(expected, |a, b| a.0.cmp(&b.0)) {
                let (tag, sent, expected) = match lengths {
                    EitherOrBoth::Both(&(tag, sent), &(_, expected)) => (tag, sent, expected),
                    EitherOrBoth::Left(&(tag, sent)) => (tag, sent, 0),
                    EitherOrBoth::Right(&(tag, expected)) => (tag, 0, expected),
                };
                if sent != expected && tag < 0 {
                    return Err(Error::Invalid(format!(
                        "this exchange and rank {peer}'s do not match: with tag {}, rank {sender} sends {sent} bytes of \
                         arrays in Fortran order and rank {receiver} expects {expected}. The arrays of a grid must \
                         be in the same order on all ranks",
                        transposed_tag(tag)
                    )));
                }
                if sent != expected {
                    return Err(Error::Invalid(format!(
                        "this exchange and rank {peer}'s do not match: with tag {tag}, rank {sender} sends \
                         {sent} bytes and rank {receiver} expects {expected}. Each tag must have the same \
                         bytes at both ends, and two ranks must first start their exchanges in the same order"
                    )));
                }
            }
        }
        Ok(())
    }
}

/// The error that tells most. A failure on this rank comes before another rank's, which it may have caused.
pub fn first_cause(outcomes: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let remoteness = |error: &Error| match error {
        Error::Cancelled => 2,
        Error::Remote { .. } => 1,
        _ => 0,
    };
    outcomes.into_iter().filter_map(Result::err).min_by_key(remoteness).map_or(Ok(()), Err)
}

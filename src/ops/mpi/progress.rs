//! The progress engine: dispatches control messages, polls pending operations, and closes.
//!
//! There is no progress thread. A call on any communicator polls all of its thread's communicators
//! that have work, because a message on one may depend on a message on another.

use std::cell::{Ref, RefCell, RefMut};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::channel::{Buffers, Channel, Pieces};
use super::channels::Channels;
use super::closing::Closing;
use super::matching::{Matcher, Pattern, ReceiveKey};
use super::operation::{Envelope, Operation};
use super::protocol::{ControlMessage, EAGER_LIMIT};
use super::recv_queue::{Payload, PostedReceive, RecvQueue};
use super::resources::Resources;
use super::send_queue::SendQueue;
use super::transport::Transport;
use crate::base::error::{Error, Result};
use crate::base::sync::unique_id;
use crate::schedule::Backoff;

const CLOSED: &str = "it has closed its communicator";
const PANICKED: &str = "it has panicked";

/// How many control messages one round handles, so that a flood cannot stall everything else.
const MESSAGES_PER_ROUND: usize = 64;

/// How long a wait spins before it sleeps. A sleep takes several times as long as a short message,
/// and a rank usually has a core to itself.
const SPIN: Duration = Duration::from_millis(10);

/// How long a panicking rank waits for MPI to send its last control messages.
const PANIC_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

thread_local! {
    /// This thread's communicators that have work. Messages for the others wait inside MPI.
    static ACTIVE: RefCell<Vec<Weak<RefCell<Progress>>>> = const { RefCell::new(Vec::new()) };
}

/// Runs one round for every active communicator, and returns whether to poll again without sleeping.
pub fn poll_all() -> bool {
    let mut busy = false;
    let _ = ACTIVE.try_with(|active| {
        active.borrow_mut().retain(|progress| {
            let Some(progress) = progress.upgrade() else { return false };
            let mut progress = progress.borrow_mut();
            if progress.active {
                busy |= progress.advance();
                progress.active = progress.has_work();
            }
            progress.active
        });
    });
    busy
}

/// A communicator's `Progress`, which its requests and exchanges and `poll_all` can reach too.
#[derive(Clone)]
pub struct ProgressHandle(Rc<RefCell<Progress>>);

impl ProgressHandle {
    pub fn new(resources: Resources) -> Self {
        let (peers, busy_peers, channels, closing) = Default::default();
        Self(Rc::new(RefCell::new(Progress {
            matcher: Matcher::new(),
            peers,
            busy_peers,
            channels,
            closing,
            active: false,
            is_closing: false,
            is_in_collective: false,
            resources,
        })))
    }

    /// Tells communicators apart.
    pub fn id(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    pub fn check_running(&self) -> Result<()> {
        self.borrow().resources.transport.check_running()
    }

    pub fn borrow(&self) -> Ref<'_, Progress> {
        self.0.borrow()
    }

    pub fn borrow_mut(&self) -> RefMut<'_, Progress> {
        self.0.borrow_mut()
    }

    /// Makes `poll_all` poll this communicator until it runs out of work.
    pub fn activate(&self) {
        if !std::mem::replace(&mut self.borrow_mut().active, true) {
            let _ = ACTIVE.try_with(|active| active.borrow_mut().push(Rc::downgrade(&self.0)));
        }
    }

    /// Polls until `done` gives a value. With `drive_engine`, this thread also does the work of the
    /// engine's background thread meanwhile.
    pub fn poll_until<T>(
        &self,
        drive_engine: bool,
        mut done: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        if let Some(done) = done() {
            return Ok(done);
        }
        self.check_running()?;
        let core = self.borrow().resources.core.clone();
        let guard = drive_engine.then(|| core.scheduler.progress_guard());
        let mut backoff = Backoff::spinning_for(SPIN);
        loop {
            let busy = guard.as_ref().is_some_and(|guard| guard.drive()) | poll_all();
            if let Some(done) = done() {
                return Ok(done);
            }
            if let Some(pause) = backoff.rest(busy) {
                std::thread::sleep(pause);
            }
        }
    }

    /// Closes the communicator together with the other ranks. If that is impossible, its state is
    /// leaked, because MPI may still be using the memory.
    pub fn close(&self) {
        if self.check_running().is_ok() && std::thread::panicking() {
            self.borrow_mut().report_panic();
        } else if self.check_running().is_ok() && ACTIVE.try_with(|_| ()).is_ok() {
            self.borrow_mut().is_closing = true;
            self.activate();
            if self.poll_until(true, || self.borrow_mut().try_close().then_some(())).is_ok() {
                return self.borrow_mut().free();
            }
        }
        std::mem::forget(self.0.clone());
    }
}

#[derive(Default)]
struct Peer {
    sends: SendQueue,
    receives: RecvQueue,
}

/// The state of all the messages of one communicator.
pub struct Progress {
    matcher: Matcher<PostedReceive, (Envelope, Payload)>,
    peers: FxHashMap<i32, Peer>,
    /// The peers with unfinished messages. A round visits only these.
    busy_peers: FxHashSet<i32>,
    pub channels: Channels,
    closing: Closing,
    /// Whether `poll_all` polls this communicator.
    active: bool,
    is_closing: bool,
    /// A collective has to hear if a rank panics.
    pub is_in_collective: bool,
    pub resources: Resources,
}

impl Progress {
    pub fn send(&mut self, to: i32, tag: i32, operation: Operation) {
        let envelope = Envelope { peer: to, tag, id: unique_id() };
        self.peers.entry(to).or_default().sends.add(&self.resources, envelope, operation);
        self.busy_peers.insert(to);
    }

    /// Posts a receive, and returns its key if no message has arrived for it yet.
    pub fn receive(&mut self, pattern: Pattern, operation: Operation) -> Option<ReceiveKey> {
        let (region, queue) = (&operation.region, operation.region.wait_for_queue());
        let has_to_wait = region.len() > EAGER_LIMIT || queue.is_some();
        let earlier = has_to_wait.then(|| region.wait_for_earlier_work(true).after(queue));
        let receive = PostedReceive { operation, earlier };
        if let Some((envelope, payload)) = self.matcher.take_message(pattern) {
            self.start_receive(receive, envelope, payload);
            return None;
        }
        let key = self.matcher.add_receive(pattern, receive);
        match pattern.0 {
            Some(rank) if self.closing.is_closed(rank) => self.fail_receives_from(rank),
            Some(rank) => self.closing.watch(&mut self.resources.transport, rank),
            None => {}
        }
        Some(key)
    }

    pub fn open_channel(
        &mut self,
        peer: i32,
        buffers: Rc<Buffers>,
        receives: Rc<Pieces>,
    ) -> Rc<RefCell<Channel>> {
        self.closing.watch(&mut self.resources.transport, peer);
        self.channels.open(&mut self.resources, peer, buffers, receives)
    }

    /// The error for work with a rank that has closed or panicked.
    pub fn gone(&self, rank: i32) -> Error {
        gone(&self.resources, rank)
    }

    fn start_receive(&mut self, receive: PostedReceive, envelope: Envelope, payload: Payload) {
        let peer = self.peers.entry(envelope.peer).or_default();
        peer.receives.add(&mut self.resources, receive, envelope, payload);
        self.busy_peers.insert(envelope.peer);
    }

    /// Fails the unmatched receives that name a rank which has closed or panicked.
    fn fail_receives_from(&mut self, rank: i32) {
        while let Some(receive) = self.matcher.cancel_one_from(rank) {
            receive.operation.fail(self.gone(rank));
        }
    }

    /// Fails an unmatched receive if all other ranks have closed. The caller is waiting for it, and
    /// so cannot send the message to itself.
    pub fn fail_if_no_sender_is_left(&mut self, key: ReceiveKey) {
        let (Transport { rank, pending_to_self, .. }, ((from, _), _)) =
            (&self.resources.transport, key);
        let (rank, pending_to_self) = (*rank, *pending_to_self);
        if from.is_none_or(|from| from == rank)
            && self.closing.is_alone(&mut self.resources.transport)
            && pending_to_self == 0
            && self.peers.get(&rank).is_none_or(|own| own.sends.is_idle())
            && let Some(receive) = self.matcher.cancel(key)
        {
            let error = Error::Invalid("no rank is left that could send this message".into());
            receive.operation.fail(error);
        }
    }

    fn has_work(&self) -> bool {
        self.is_closing
            || self.is_in_collective
            || self.channels.are_busy()
            || self.matcher.has_receives()
            || !self.busy_peers.is_empty()
            || !self.resources.transport.is_idle()
    }

    /// Runs one round, and returns whether to poll again without sleeping. That is always so during
    /// a rendezvous, because MPI moves a chunk only while it is polled and does not report progress.
    fn advance(&mut self) -> bool {
        let (steps, mut streaming) = (self.resources.steps, false);
        for _ in 0..MESSAGES_PER_ROUND {
            let Some((peer, message, body)) = self.resources.transport.receive_control() else {
                break;
            };
            self.resources.steps += 1;
            self.handle(peer, message, body);
        }
        self.busy_peers.retain(|&rank| {
            let Peer { sends, receives } = self.peers.entry(rank).or_default();
            sends.advance(&mut self.resources);
            receives.advance(&mut self.resources);
            if self.resources.transport.has_panicked(rank) {
                let error = gone(&self.resources, rank);
                sends.abandon(&error);
                receives.abandon(&error);
            }
            streaming |= sends.is_streaming() || receives.is_streaming();
            !(sends.is_idle() && receives.is_idle())
        });
        let closed = |resources: &Resources, rank| {
            self.closing.is_closed(rank).then(|| gone(resources, rank))
        };
        self.channels.advance(&mut self.resources, closed);
        streaming |= self.is_in_collective || self.channels.are_busy();
        self.resources.transport.flush();
        if streaming && self.resources.steps == steps {
            std::thread::yield_now();
        }
        streaming || self.resources.steps != steps
    }

    fn handle(&mut self, peer: i32, message: ControlMessage, body: Vec<u8>) {
        let (id, tag, payload) = match message {
            ControlMessage::Eager { id, tag } => (id, tag, Payload::Eager(body)),
            ControlMessage::RequestToSend { id, tag, len } => (id, tag, Payload::Rendezvous(len)),
            ControlMessage::SendFailed { id, tag } => (id, tag, Payload::SendFailed(body)),
            ControlMessage::Share { .. }
            | ControlMessage::Compressed { .. }
            | ControlMessage::Chunk { .. }
            | ControlMessage::Abort => {
                let receives = &mut self.peers.entry(peer).or_default().receives;
                return receives.handle(&mut self.resources, message, &body);
            }
            ControlMessage::Offer { number } | ControlMessage::Answer { number, .. } => {
                return self.channels.handle(peer, number, message, &body);
            }
            ControlMessage::Hello => {
                return self.closing.add_neighbour(&mut self.resources.transport, peer);
            }
            ControlMessage::Close | ControlMessage::Panicked => {
                if message == ControlMessage::Panicked {
                    self.resources.transport.disconnect(peer);
                }
                self.closing.note_closed(peer);
                return self.fail_receives_from(peer);
            }
            _ => return self.peers.entry(peer).or_default().sends.handle(message, body),
        };
        let envelope = Envelope { peer, tag, id };
        match self.matcher.take_receive(peer, tag) {
            Some(receive) => self.start_receive(receive, envelope, payload),
            None => self.matcher.add_message(peer, tag, (envelope, payload)),
        }
    }

    /// Takes closing a step further. It is complete when no rank starts any more sends, and every send
    /// has been answered.
    fn try_close(&mut self) -> bool {
        let transport = &mut self.resources.transport;
        while let Some((Envelope { peer, id, .. }, payload)) =
            self.matcher.take_message((None, None))
        {
            if !matches!(payload, Payload::SendFailed(_)) {
                let refusal = ControlMessage::RecvFailed { id };
                transport.send_control_with(peer, refusal, CLOSED.as_bytes());
            }
        }
        self.channels
            .end_all(&Error::Invalid("the exchange's communicator has been destroyed".into()));
        // A neighbour that hears the `Close` must already have our answers to its channels.
        if self.peers.values().all(|peer| peer.sends.has_announced_all())
            && self.channels.have_answered()
        {
            self.closing.close(transport);
        }
        self.closing.has_finished(transport, self.busy_peers.is_empty() && self.channels.is_empty())
    }

    fn free(&mut self) {
        self.active = false;
        // After a panic, MPI may still have a vote on the duplicate that will never end.
        if self.resources.transport.panicked_rank().is_none() {
            self.resources.transport.free();
        }
    }

    /// Tells the other ranks to stop waiting for this one, which is never polled again. An orderly
    /// close is no option, because they may be waiting for this rank outside the communicator.
    fn report_panic(&mut self) {
        self.active = false;
        let Transport { rank: own, size, .. } = self.resources.transport;
        let transport = &mut self.resources.transport;
        for rank in (0..size).filter(|&rank| rank != own) {
            transport.send_control(rank, ControlMessage::Panicked);
        }
        let deadline = Instant::now() + PANIC_FLUSH_TIMEOUT;
        while !transport.flush() && Instant::now() < deadline {
            std::thread::yield_now();
        }
    }
}

fn gone(resources: &Resources, rank: i32) -> Error {
    let reason = if resources.transport.has_panicked(rank) { PANICKED } else { CLOSED };
    Error::Remote { rank, reason: reason.into() }
}

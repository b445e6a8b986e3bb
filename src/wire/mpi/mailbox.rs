//! Any thread posts MPI calls here, and a thread that may call MPI makes them when it pumps.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use super::backend::{Backend, Call, CallKind, Membership};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::wire::Rank;
use crate::wire::receipt::{Outstanding, Receipt};
use crate::wire::slots::WireSlot;

const FRAME_TAG: i32 = 0;
/// The other tags that every MPI has.
pub const CHUNK_TAGS: Range<i32> = 1..32768;

/// One round tests this many calls, so that its cost ignores the backlog.
const TESTS_PER_ROUND: usize = 16;

pub struct Mailbox {
    backend: Box<dyn Backend>,
    /// The thread that made the communicator.
    owner: ThreadId,
    /// MPI runs at `MPI_THREAD_MULTIPLE`.
    allows_any_thread: AtomicBool,
    is_shut: AtomicBool,
    posted: Mutex<Vec<Posted>>,
    /// The calls that have been posted and have not ended, and the frames that are partly received.
    unfinished: AtomicUsize,
    collectives: AtomicU64,
    /// Whoever holds this lock is the one thread that calls MPI for this communicator.
    in_flight: Mutex<InFlight>,
    chunk_tags: Arc<Mutex<ChunkTags>>,
}

/// A call, and the memory that it uses.
pub struct Posted {
    call: Call,
    // Fields drop in this order, so the memory is free by the time the receipt is done.
    _memory: Box<dyn Send>,
    _outstanding: Outstanding,
}

// SAFETY: the call points only into the memory, which may go to any thread.
unsafe impl Send for Posted {}

impl Posted {
    /// # Safety
    /// As for [`Mailbox::post`].
    unsafe fn new(call: Call, memory: impl Send + 'static) -> (Self, Receipt) {
        let (receipt, _outstanding) = Receipt::new();
        (Self { call, _memory: Box::new(memory), _outstanding }, receipt)
    }

    /// The send is synchronous, so that a fast sender cannot flood a slow receiver.
    pub fn chunk_send(to: Rank, tag: ChunkTag, slot: WireSlot) -> (Self, Receipt) {
        let send = Call::new(CallKind::SynchronousSend, slot.len());
        let call = Call { peer: to, tag: tag.number, src: slot.span().start(), ..send };
        // SAFETY: the call uses the slot's bytes, and the slot is not free until the call has ended.
        unsafe { Self::new(call, (slot, tag)) }
    }

    pub fn chunk_receive(from: Rank, tag: i32, slot: WireSlot) -> (Self, Receipt) {
        let receive = Call::new(CallKind::Receive, slot.len());
        let call = Call { peer: from, tag, dst: slot.span().start(), ..receive };
        // SAFETY: as above.
        unsafe { Self::new(call, slot) }
    }
}

#[derive(Default)]
struct InFlight {
    /// Each with its request.
    calls: VecDeque<(u64, Posted)>,
    /// The frames that are being received, in one queue for each sender. A long frame may not complete
    /// until its sender calls MPI again, and must not delay other senders.
    frames: FxHashMap<Rank, VecDeque<(u64, Vec<u8>)>>,
}

impl Drop for InFlight {
    /// MPI may still use the memory of calls that have not ended.
    fn drop(&mut self) {
        self.calls.drain(..).for_each(std::mem::forget);
        self.frames.drain().for_each(std::mem::forget);
    }
}

struct ChunkTags {
    unused: Range<i32>,
    returned: Vec<i32>,
}

/// A tag that no other chunk in flight has. The receiver may take the chunks of its lanes in any order.
pub struct ChunkTag {
    pub number: i32,
    tags: Arc<Mutex<ChunkTags>>,
}

impl Drop for ChunkTag {
    fn drop(&mut self) {
        lock(&self.tags).returned.push(self.number);
    }
}

/// Takes a frame's sender and its bytes.
type Deliver<'a> = &'a mut dyn FnMut(Rank, Vec<u8>);

/// What a round of pumping came to.
#[derive(Clone, Copy, PartialEq)]
pub enum Pumped {
    Nothing,
    Progress,
    MpiHasEnded,
}

impl Mailbox {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            owner: thread::current().id(),
            allows_any_thread: false.into(),
            is_shut: false.into(),
            posted: Mutex::default(),
            unfinished: 0.into(),
            collectives: 0.into(),
            in_flight: Mutex::default(),
            chunk_tags: Arc::new(Mutex::new(ChunkTags {
                unused: CHUNK_TAGS,
                returned: Vec::new(),
            })),
        }
    }

    /// Duplicates the app's communicator. This is collective, and blocks.
    pub fn duplicate(&self) -> Membership {
        let membership = self.backend.duplicate();
        self.allows_any_thread.store(membership.allows_any_thread != 0, SeqCst);
        membership
    }

    pub fn is_owners_thread(&self) -> bool {
        thread::current().id() == self.owner
    }

    pub fn allows_any_thread(&self) -> bool {
        self.allows_any_thread.load(SeqCst)
    }

    pub fn may_pump_here(&self) -> bool {
        self.allows_any_thread() || self.is_owners_thread()
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut.load(SeqCst)
    }

    pub fn check_running(&self) -> Result<()> {
        if self.is_shut() {
            return Err(destroyed_error());
        }
        if self.backend.is_running() { Ok(()) } else { Err(finalised_error()) }
    }

    /// # Safety
    /// The call uses only bytes that `memory` keeps in place. Nothing else writes them until the receipt
    /// is done, or reads those that the call writes.
    pub unsafe fn post(&self, call: Call, memory: impl Send + 'static) -> Receipt {
        // SAFETY: the caller's promise.
        let (posted, receipt) = unsafe { Posted::new(call, memory) };
        self.post_all([posted]);
        receipt
    }

    /// One pump starts all of these, in this order.
    pub fn post_all(&self, calls: impl IntoIterator<Item = Posted>) {
        let mut all_posted = lock(&self.posted);
        for posted in calls {
            self.unfinished.fetch_add(1, SeqCst);
            self.collectives.fetch_add(posted.call.kind.is_collective().into(), SeqCst);
            all_posted.push(posted);
        }
    }

    /// `kind` is `Send` or `SynchronousSend`.
    pub fn send_frame(&self, kind: CallKind, to: Rank, frame: Vec<u8>) -> Receipt {
        let call =
            Call { peer: to, tag: FRAME_TAG, src: frame.as_ptr(), ..Call::new(kind, frame.len()) };
        // SAFETY: the call uses the vector's bytes.
        unsafe { self.post(call, frame) }
    }

    pub fn take_chunk_tag(&self) -> Result<ChunkTag> {
        let mut tags = lock(&self.chunk_tags);
        let limit = CHUNK_TAGS.len();
        let number = tags.returned.pop().or_else(|| tags.unused.next());
        let number = number.ok_or(Error::Limit {
            what: "chunks on the network",
            count: limit + 1,
            limit,
        })?;
        Ok(ChunkTag { number, tags: self.chunk_tags.clone() })
    }

    /// How many of MPI's collectives have been posted.
    pub fn collectives(&self) -> u64 {
        self.collectives.load(SeqCst)
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished.load(SeqCst) == 0
    }

    /// Whether every send and receive has ended, apart from those with a rank that `is_ignored`.
    pub fn has_settled(&self, is_ignored: impl Fn(Rank) -> bool) -> bool {
        let in_flight = lock(&self.in_flight);
        let is_settled =
            |Posted { call, .. }: &Posted| call.kind.is_collective() || is_ignored(call.peer);
        lock(&self.posted).iter().all(is_settled)
            && in_flight.calls.iter().all(|(_, posted)| is_settled(posted))
            && in_flight.frames.keys().all(|&sender| is_ignored(sender))
    }

    /// Starts the calls that have been posted, and tests some of those in flight. With `deliver`, it also
    /// receives frames, each sender's in order. Only a thread that `may_pump_here` calls this.
    pub fn pump(&self, deliver: Option<Deliver<'_>>) -> Pumped {
        let Ok(mut in_flight) = self.in_flight.try_lock() else { return Pumped::Nothing };
        if self.is_shut() || !self.backend.is_running() {
            return Pumped::MpiHasEnded;
        }
        let mut progressed = self.start_posted(&mut in_flight);
        for _ in 0..in_flight.calls.len().min(TESTS_PER_ROUND) {
            let Some((request, posted)) = in_flight.calls.pop_front() else { break };
            // SAFETY: a request stays in the queue only until it has been seen to end.
            if unsafe { self.backend.test(request) } {
                drop(posted);
                self.unfinished.fetch_sub(1, SeqCst);
                progressed = true;
            } else {
                in_flight.calls.push_back((request, posted));
            }
        }
        if let Some(deliver) = deliver {
            progressed |= self.receive_frames(&mut in_flight, deliver);
        }
        if progressed { Pumped::Progress } else { Pumped::Nothing }
    }

    fn start_posted(&self, in_flight: &mut InFlight) -> bool {
        let all_posted = std::mem::take(&mut *lock(&self.posted));
        let any = !all_posted.is_empty();
        for posted in all_posted {
            // SAFETY: `post`'s caller has vouched for the memory, which stays with the request.
            let request = unsafe { self.backend.start(&posted.call) };
            in_flight.calls.push_back((request, posted));
        }
        any
    }

    fn receive_frames(&self, in_flight: &mut InFlight, deliver: Deliver<'_>) -> bool {
        // Only the pumping thread receives frames, so the receive gets the frame that was probed.
        let probed = self.backend.probe(FRAME_TAG);
        if let Some((sender, len)) = probed {
            let mut frame = vec![0; len];
            let receive = Call::new(CallKind::Receive, len);
            let call = Call { peer: sender, tag: FRAME_TAG, dst: frame.as_mut_ptr(), ..receive };
            // SAFETY: the call uses the vector's bytes, which stay with the request.
            let request = unsafe { self.backend.start(&call) };
            in_flight.frames.entry(sender).or_default().push_back((request, frame));
            self.unfinished.fetch_add(1, SeqCst);
        }
        let mut progressed = probed.is_some();
        in_flight.frames.retain(|&sender, queue| {
            // SAFETY: a request stays in the queue only until it has been seen to end.
            let has_ended = |(request, _): &mut (u64, _)| unsafe { self.backend.test(*request) };
            while let Some((_, frame)) = queue.pop_front_if(has_ended) {
                deliver(sender, frame);
                self.unfinished.fetch_sub(1, SeqCst);
                progressed = true;
            }
            !queue.is_empty()
        });
        progressed
    }

    /// Makes no MPI call from now on, so the app may finalise MPI. The duplicate stays allocated.
    pub fn shut(&self) {
        self.is_shut.store(true, SeqCst);
        // Another thread may be in the middle of a pump.
        drop(lock(&self.in_flight));
    }

    /// Frees the duplicate, once all ranks have finished with it.
    pub fn free(&self) {
        self.shut();
        self.backend.free();
    }
}

pub fn destroyed_error() -> Error {
    Error::Invalid("the communicator has been destroyed".into())
}

pub fn finalised_error() -> Error {
    Error::Invalid("MPI has been finalised".into())
}

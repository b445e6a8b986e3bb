//! This rank's end of one communicator: its lanes, and the frames that come and go.
//!
//! Locks are taken in this order: the mailbox's pump, the endpoint's state, the scheduler's run queue.

mod channels;
mod closing;
mod dispatch;
pub mod lane;
mod matching;
mod neglect;
mod outbox;
mod probing;

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::dispatch::State;
use self::neglect::Neglect;
use self::outbox::Outbox;
use super::Rank;
use super::frame::Frame;
use super::mpi::mailbox::{Mailbox, Pumped, finalised_error};
use super::path::Path;
use super::polling::{self, Poller};
use super::shm::rings::Rings;
use super::shm::{Address, Descriptor, FdChannel};
use super::staging::Staging;
use crate::base::sync::{lock, unique_id};

/// While MPI moves a chunk, one poll in this many offers the core to other ranks. Doing so at every poll
/// costs long messages about 5%.
const POLLS_PER_YIELD: u64 = 64;

pub struct Endpoint {
    pub rank: Rank,
    pub size: Rank,
    pub mailbox: Arc<Mailbox>,
    pub staging: Arc<Staging>,
    /// The most direct path that this rank allows.
    pub best_path: Path,
    engine: u64,
    /// The other ranks with which this rank shares memory.
    node_peers: FxHashMap<Rank, Address>,
    fd_channel: Arc<Mutex<FdChannel>>,
    state: Mutex<State>,
    /// Whether the state has work, for those who would rather not take its lock.
    is_busy: AtomicBool,
    /// Counts the app's polls, so that our own threads can tell whether the app is in one of our calls.
    app_polls: AtomicU64,
    seen_by_mpi_thread: AtomicU64,
    neglect: Neglect,
}

/// What an endpoint is made of.
pub struct Setup {
    pub rank: Rank,
    pub size: Rank,
    pub mailbox: Arc<Mailbox>,
    pub staging: Arc<Staging>,
    pub best_path: Path,
    pub engine: u64,
    /// The engine's timeout.
    pub timeout: Option<Duration>,
    pub node: Node,
}

/// The ranks of this node with which this rank shares memory.
pub struct Node {
    pub peers: FxHashMap<Rank, Address>,
    pub rings: Option<Rings>,
    pub fd_channel: FdChannel,
}

impl Endpoint {
    pub fn new(setup: Setup) -> Arc<Self> {
        let Setup { rank, size, mailbox, staging, best_path, engine, timeout, node } = setup;
        let fd_channel = Arc::new(Mutex::new(node.fd_channel));
        let outbox = Outbox::new(rank, node.rings, mailbox.clone(), fd_channel.clone());
        let endpoint = Arc::new(Self {
            rank,
            size,
            mailbox,
            staging,
            best_path,
            engine,
            node_peers: node.peers,
            fd_channel,
            state: Mutex::new(State::new(size, outbox)),
            is_busy: false.into(),
            app_polls: 0.into(),
            seen_by_mpi_thread: 0.into(),
            neglect: Neglect::new(timeout),
        });
        polling::register(&endpoint);
        endpoint
    }

    pub fn shares_memory_with(&self, rank: Rank) -> bool {
        self.node_peers.contains_key(&rank)
    }

    /// Whether all other ranks share memory with this one.
    pub fn is_on_one_node(&self) -> bool {
        self.node_peers.len() + 1 == self.size as usize
    }

    /// The most direct path to `rank` that this end allows.
    pub fn best_path_to(&self, rank: Rank) -> Path {
        if self.shares_memory_with(rank) { self.best_path } else { Path::Network }
    }

    pub fn process_of(&self, rank: Rank) -> Option<i32> {
        self.node_peers.get(&rank).map(|address| address.process)
    }

    /// Returns the name by which the other rank takes the descriptor.
    pub fn pass_descriptor(&self, to: Rank, descriptor: &Descriptor) -> io::Result<u64> {
        let (address, name) =
            (self.node_peers.get(&to).ok_or(io::ErrorKind::NotFound)?, unique_id());
        lock(&self.fd_channel).send(address, name, descriptor)?;
        Ok(name)
    }

    pub fn take_descriptor(&self, from: Rank, name: u64) -> io::Result<Descriptor> {
        lock(&self.fd_channel).take(from, name)
    }

    /// Runs `change` under the lock, and notes whether that has left work.
    fn with_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let has_work = state.has_work();
        if self.is_busy.load(SeqCst) != has_work {
            self.is_busy.store(has_work, SeqCst);
        }
        drop(state);
        if self.has_work_for(Poller::MpiThread) {
            polling::wake_mpi_thread();
        }
        result
    }

    /// Whether a pump could find anything. Frames for an idle endpoint wait inside MPI.
    fn needs_mpi(&self) -> bool {
        !self.mailbox.is_idle() || self.is_busy.load(SeqCst) && !self.is_on_one_node()
    }

    pub(super) fn has_work_for(&self, poller: Poller) -> bool {
        match poller {
            Poller::Engine(engine) if engine != self.engine => false,
            Poller::Engine(_) | Poller::App => self.is_busy.load(SeqCst) || !self.mailbox.is_idle(),
            Poller::MpiThread => self.mailbox.allows_any_thread() && self.needs_mpi(),
        }
    }

    /// Runs one round, and says whether to poll again without a pause.
    pub(super) fn poll(&self, poller: Poller) -> bool {
        match poller {
            Poller::App => {
                let polls = self.app_polls.fetch_add(1, SeqCst);
                let may_pump = self.needs_mpi() && self.mailbox.may_pump_here();
                let progressed = (may_pump && self.pump()) | self.with_state(State::poll);
                // MPI moves a long chunk only while it is polled, and does not report that progress.
                let is_streaming = may_pump && !self.mailbox.is_idle();
                if is_streaming && !progressed && polls.is_multiple_of(POLLS_PER_YIELD) {
                    thread::yield_now();
                }
                progressed || is_streaming
            }
            Poller::Engine(_) => {
                self.warn_if_neglected();
                self.with_state(State::poll)
            }
            Poller::MpiThread => {
                let app_polls = self.app_polls.load(SeqCst);
                self.seen_by_mpi_thread.swap(app_polls, SeqCst) == app_polls && self.pump()
            }
        }
    }

    fn pump(&self) -> bool {
        let mut deliver = |sender, bytes: Vec<u8>| {
            let frame = Frame::decode(bytes.into());
            self.with_state(|state| state.dispatch(sender, frame));
        };
        let listens = !self.is_on_one_node();
        match self.mailbox.pump(if listens { Some(&mut deliver) } else { None }) {
            Pumped::Nothing => false,
            Pumped::Progress => true,
            Pumped::MpiHasEnded => {
                self.shut(&finalised_error());
                true
            }
        }
    }
}

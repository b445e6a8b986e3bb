//! A communicator as all languages have it: making it, starting its messages, and closing it.

use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use smallvec::smallvec;

use super::message::Messenger;
use super::node;
use super::region::Region;
use super::request::{Message, Probed, Status};
use super::vote::{Ballot, CLOSING, Voter};
use crate::api::engine::from_environment;
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::channel::check_thread;
use crate::core::exchange::Exchange;
use crate::driver::mark::Mark;
use crate::planner::route::Route;
use crate::route::remote::cargo::Cargo;
use crate::schedule::{Caller, Claim, Job, JobClass, JobSpec, Launch};
use crate::wire::endpoint::lane::{Envelope, Lane, Pattern};
use crate::wire::endpoint::{Endpoint, Setup};
use crate::wire::frame;
use crate::wire::mpi::backend::{Backend, Membership};
use crate::wire::mpi::mailbox::{Mailbox, destroyed_error};
use crate::wire::path::Path;
use crate::wire::staging::Staging;
use crate::wire::{Rank, Tag};

/// Dropping it gives it up without waiting for the other ranks, unless it has been closed.
pub struct Comm {
    pub(crate) core: Arc<Core>,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(super) messenger: Arc<Messenger>,
    pub(super) membership: Membership,
    pub(super) node_rank: usize,
    /// The messages that may not have been waited for. Closing ends them, and their claims.
    started: Mutex<Vec<(Weak<Job>, Weak<Claim>)>>,
    /// Held by the thread that is in a collective, or is closing the communicator.
    pub(super) voting: Mutex<()>,
}

/// One end of a message that has been checked and has claimed its bytes. Starting it cannot fail.
struct Checked {
    cargo: Cargo,
    spec: JobSpec,
    launch: Launch,
}

impl Comm {
    /// This is collective. Without a `limit`, `CLFERRY_MPI_PATH` names the most direct path.
    pub(crate) fn new(
        core: &Arc<Core>,
        backend: Box<dyn Backend>,
        limit: Option<Path>,
    ) -> Result<Self> {
        let limit = match limit {
            Some(limit) => Ok(limit),
            None => from_environment("CLFERRY_MPI_PATH", str::parse)
                .map(|named| named.unwrap_or(Path::SharedDevice)),
        };
        let mailbox = Arc::new(Mailbox::new(backend));
        let mut voter =
            Voter { scheduler: &core.scheduler, mailbox: &mailbox, endpoint: None, rank: 0 };
        // Duplicating blocks, so the messages of other communicators move until all ranks have come.
        voter.barrier()?;
        let membership @ Membership { rank, size, .. } = mailbox.duplicate();
        voter.rank = rank;
        let may_share = limit.as_ref().is_ok_and(|&limit| limit > Path::Network);
        let (node, node_rank) = node::connect(&voter, &membership, may_share)?;
        let prepared = limit.and_then(|limit| {
            Ok((limit, Staging::of(core.id, core.pool(), !node.peers.is_empty())?))
        });
        let ballot = Ballot { subject: frame::VERSION, ..Ballot::default() };
        let [least, most] = voter.vote(ballot, prepared.is_ok())?;
        let agreed = if let Some(rank) = most.rank_not_ready() {
            Err(Error::Remote { rank, reason: "it could not make its communicator".into() })
        } else if least != most {
            Err(Error::Invalid("the ranks run different releases of clferry".into()))
        } else {
            Ok(())
        };
        let (best_path, staging) = prepared
            .and_then(|prepared| agreed.map(|()| prepared))
            .inspect_err(|_| mailbox.free())?;
        let (engine, timeout) = (core.id, core.scheduler.timeout);
        Ok(Self {
            core: core.clone(),
            endpoint: Endpoint::new(Setup {
                rank,
                size,
                mailbox,
                staging,
                best_path,
                engine,
                timeout,
                node,
            }),
            messenger: Arc::new(Messenger::new(core)),
            membership,
            node_rank,
            started: Mutex::default(),
            voting: Mutex::default(),
        })
    }

    pub fn rank(&self) -> Rank {
        self.endpoint.rank
    }

    pub fn size(&self) -> Rank {
        self.endpoint.size
    }

    pub(super) fn voter(&self) -> Voter<'_> {
        let endpoint = &self.endpoint;
        Voter {
            scheduler: &self.core.scheduler,
            mailbox: &endpoint.mailbox,
            endpoint: Some(endpoint),
            rank: endpoint.rank,
        }
    }

    /// Whether this thread may use the communicator now.
    pub fn check_usable(&self) -> Result<()> {
        check_thread(&self.endpoint)?;
        self.endpoint.mailbox.check_running()
    }

    /// A collective has ended when its call returns, so any thread that may call MPI may make one. PyTorch
    /// reduces gradients on a thread of its own.
    pub fn check_usable_for_collective(&self) -> Result<()> {
        if !self.endpoint.mailbox.allows_any_thread() {
            return self.check_usable();
        }
        process::refuse_if_forked()?;
        self.endpoint.mailbox.check_running()
    }

    pub(super) fn check_end(
        &self,
        region: &Region,
        peer: Option<Rank>,
        tag: Option<i32>,
    ) -> Result<()> {
        self.check_usable()?;
        self.core.check_owns(&region.core)?;
        self.check_envelope(peer, tag)
    }

    pub(super) fn check_exchange(&self, exchange: &Exchange, tag: i32) -> Result<()> {
        self.check_usable()?;
        exchange.core.check_owns(&self.core)?;
        self.check_envelope(None, Some(tag))
    }

    pub(super) fn check_envelope(&self, peer: Option<Rank>, tag: Option<i32>) -> Result<()> {
        peer.map_or(Ok(()), |peer| self.check_rank(peer))?;
        match tag {
            Some(tag @ ..0) => Err(Error::Invalid(format!("tag {tag} is negative"))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_rank(&self, rank: Rank) -> Result<()> {
        let size = self.size();
        if (0..size).contains(&rank) {
            Ok(())
        } else {
            Err(Error::Invalid(format!("there is no rank {rank} among {size}")))
        }
    }

    pub(crate) fn start_send(
        &self,
        src: &Region,
        to: Rank,
        tag: i32,
        caller: Caller,
    ) -> Result<Message> {
        self.check_end(src, Some(to), Some(tag))?;
        self.send_checked(self.claim(src, Direction::Read, caller)?, to, tag)
    }

    pub(crate) fn start_receive(
        &self,
        dst: &Region,
        from: Option<Rank>,
        tag: Option<i32>,
        caller: Caller,
    ) -> Result<Message> {
        self.check_end(dst, from, tag)?;
        self.receive_checked(self.claim(dst, Direction::Write, caller)?, from, tag)
    }

    /// Returns the send and the receive. Both are checked before either begins.
    pub(crate) fn start_both(
        &self,
        (src, to, send_tag): (&Region, Rank, i32),
        (dst, from, receive_tag): (&Region, Option<Rank>, Option<i32>),
        caller: Caller,
    ) -> Result<[Message; 2]> {
        self.check_end(src, Some(to), Some(send_tag))?;
        self.check_end(dst, from, receive_tag)?;
        let outgoing = self.claim(src, Direction::Read, caller)?;
        let receive =
            self.receive_checked(self.claim(dst, Direction::Write, caller)?, from, receive_tag)?;
        Ok([self.send_checked(outgoing, to, send_tag)?, receive])
    }

    /// The oldest message that such a receive would meet, or `None` if `timeout` passes first.
    pub(crate) fn probe(
        &self,
        from: Option<Rank>,
        tag: Option<i32>,
        timeout: Option<Duration>,
    ) -> Result<Option<Probed>> {
        self.check_usable()?;
        self.check_envelope(from, tag)?;
        let probing = self.endpoint.begin_probing(Pattern { rank: from, tag: tag.map(Tag::from) });
        let found = || {
            // A rank announces all its messages before it closes, so the search comes last. A caller that
            // does not wait may yet send the message itself.
            let can_come =
                if timeout == Some(Duration::ZERO) { Ok(()) } else { probing.check_can_come() };
            probing.find().map(Ok).or(can_come.err().map(Err))
        };
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let found = self.core.scheduler.wait_on_ranks(None, deadline, found).transpose()?;
        Ok(found.map(|Envelope { peer, tag, len }| Probed { peer, tag: tag as i32, bytes: len }))
    }

    /// Waits for both, and gives the receive's status.
    pub(crate) fn wait_for_both([send, receive]: [Message; 2]) -> Result<Status> {
        send.wait().and(receive.wait())
    }

    fn claim(&self, region: &Region, direction: Direction, caller: Caller) -> Result<Checked> {
        let cargo =
            self.messenger.prepare(Cargo::of_rect(direction, &region.storage, region.rect))?;
        let spec = JobSpec {
            operation: "message",
            route: Route::Network,
            bytes: cargo.len,
            class: JobClass::Remote,
            accesses: region
                .access(direction)
                .map_or_else(|| smallvec![], |access| smallvec![access]),
        };
        let claim = Some(self.core.scheduler.claim(&spec.accesses)?);
        // Even a blocking call uses a marker, so that other messages move while the queue is busy.
        let launch =
            Launch::after(&region.storage.streams, region.queue.as_slice(), Caller::Returns)?;
        Ok(Checked { cargo, spec, launch: Launch { caller, claim, ..launch } })
    }

    fn send_checked(&self, checked: Checked, peer: Rank, tag: i32) -> Result<Message> {
        let lane =
            self.endpoint.open_send(Envelope { peer, tag: tag.into(), len: checked.cargo.len });
        self.submit(checked, lane)
    }

    fn receive_checked(
        &self,
        checked: Checked,
        rank: Option<Rank>,
        tag: Option<i32>,
    ) -> Result<Message> {
        self.submit(checked, self.endpoint.open_receive(Pattern { rank, tag: tag.map(Tag::from) }))
    }

    fn submit(&self, Checked { cargo, spec, mut launch }: Checked, lane: Lane) -> Result<Message> {
        if launch.marks.iter().any(Mark::is_deferred) {
            self.endpoint.note_deferred_work();
        }
        let (lane, messenger, caller) = (Arc::new(lane), self.messenger.clone(), launch.caller);
        let (lane_to_use, lane_to_close) = (lane.clone(), lane.clone());
        launch.epilogue = Some(Box::new(move |outcome| lane_to_close.close(outcome.map(drop))));
        let transfer = self.core.scheduler.submit(spec, launch, |task| async move {
            let path = match cargo.direction {
                Direction::Read => messenger.send(&task, &lane_to_use, &cargo).await?,
                Direction::Write => messenger.receive(&task, &lane_to_use, &cargo).await?,
            };
            task.note_rerouted(Route::Network, path.route());
            Ok(())
        })?;
        if let (Caller::Returns, Some(claim)) = (caller, &transfer.claim) {
            let mut started = lock(&self.started);
            if started.len() == started.capacity() {
                started.retain(|(_, claim)| claim.strong_count() > 0);
                let room = started.len();
                started.reserve(room);
            }
            started.push((Arc::downgrade(&transfer.job), Arc::downgrade(claim)));
        }
        Ok(Message { transfer, lane })
    }

    /// Closes the communicator together with the other ranks. It finishes the messages that meet a
    /// receive, and fails the rest.
    pub fn close(&self) {
        if self.check_usable().is_err() || thread::panicking() {
            return;
        }
        let _voting = lock(&self.voting);
        self.endpoint.begin_closing();
        let all_have_voted = self.vote_until_quiet().is_ok();
        if !all_have_voted {
            let is_over = || {
                self.endpoint.traffic_if_quiet().is_some()
                    || self.endpoint.mailbox.check_running().is_err()
            };
            self.core.scheduler.wait_on_ranks(None, None, || is_over().then_some(()));
        }
        self.endpoint.shut(&destroyed_error());
        // Otherwise MPI still has a vote on the duplicate that will never end.
        if all_have_voted {
            self.endpoint.mailbox.free();
        }
        self.end_messages();
    }

    /// Votes until no rank has sent or received anything between two votes. No frame is then on its way,
    /// to turn up in the next communicator that gets the same handle.
    fn vote_until_quiet(&self) -> Result<()> {
        let mut traffic_before = None;
        loop {
            let traffic = self.endpoint.traffic_if_quiet();
            let is_ready = traffic.is_some() && traffic == traffic_before;
            let [_, most] =
                self.voter().vote(Ballot { subject: CLOSING, ..Ballot::default() }, is_ready)?;
            if most.subject == CLOSING && most.rank_not_ready().is_none() {
                return Ok(());
            }
            traffic_before = traffic;
        }
    }

    /// Their lanes have ended, so they wait at most for their own devices.
    fn end_messages(&self) {
        let scheduler = &self.core.scheduler;
        for (job, claim) in std::mem::take(&mut *lock(&self.started)) {
            if let Some(job) = job.upgrade() {
                if !job.has_begun() {
                    scheduler.cancel(&job);
                }
                scheduler.wait(&job, None);
            }
            claim.upgrade().inspect(|claim| claim.release());
        }
    }

    /// Leaves without waiting for the other ranks, unless the communicator has been closed. They may be
    /// waiting for this rank outside the communicator.
    pub fn give_up(&self) {
        if !process::is_forked() && !self.is_closed() {
            let reason = if thread::panicking() {
                "it has panicked"
            } else {
                "it has dropped its communicator"
            };
            self.endpoint.give_up(reason);
            self.end_messages();
        }
    }

    /// Whether the communicator has been closed or given up.
    pub fn is_closed(&self) -> bool {
        self.endpoint.mailbox.is_shut()
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.give_up();
    }
}

//! The public communicator. It validates arguments and hands operations to the progress engine.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use super::backend::Backend;
#[cfg(feature = "mpi")]
use super::crate_backend::CrateBackend;
use super::device_choice::device_for_rank;
use super::fd_channel::FdChannel;
use super::matching::ReceiveKey;
use super::operation::{Operation, Status};
use super::path::Path;
use super::progress::{Progress, ProgressHandle};
use super::region::Region;
use super::request::Request;
use super::resources::Resources;
use super::staging::Staging;
use super::transport::Transport;
use super::vote::{Ballot, Vote};
use super::{progress, protocol, transport};
use crate::api::device::Device;
use crate::api::engine::{Engine, from_environment};
use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::driver::list::devices;

/// A duplicate of an app's communicator, which carries one engine's buffers.
///
/// - A message starts after the engine's earlier work on its bytes. Until it has ended, later work
///   that conflicts with it is refused with [`Error::InUse`].
/// - A send ends when its receive has, as with `MPI_Ssend`, so both ends learn of any failure.
/// - It stays on its thread, which is the only one that calls MPI for it.
/// - Making and dropping one are collective. The drop finishes the messages that meet a receive,
///   and fails the rest. It must come before MPI is finalised. A drop during a panic does not
///   wait for the other ranks, and their messages with this rank fail.
pub struct Communicator {
    pub(super) progress: ProgressHandle,
    pub(super) core: Arc<Core>,
}

impl Communicator {
    /// Wraps any intracommunicator of the crate `mpi` 0.8. `CLFERRY_MPI_PATH` can limit the paths.
    ///
    /// # Errors
    /// [`Error::Invalid`] on a thread that may not call MPI. If one rank cannot get ready, the
    /// others get [`Error::Remote`].
    #[cfg(feature = "mpi")]
    pub fn new(engine: &Engine, app: &impl mpi::traits::Communicator) -> Result<Self> {
        Self::over(engine, CrateBackend::over(app)?, None)
    }

    /// As [`new`](Self::new), with no path more direct than `limit` to or from this rank.
    #[cfg(feature = "mpi")]
    pub fn with_path(
        engine: &Engine,
        app: &impl mpi::traits::Communicator,
        limit: Path,
    ) -> Result<Self> {
        Self::over(engine, CrateBackend::over(app)?, Some(limit))
    }

    pub(crate) fn over(
        engine: &Engine,
        backend: Rc<dyn Backend>,
        limit: Option<Path>,
    ) -> Result<Self> {
        let named = || from_environment("CLFERRY_MPI_PATH", str::parse);
        let limit = limit.map_or_else(|| Ok(named()?.unwrap_or(Path::SharedDevice)), Ok);
        let mut transport = Transport::new(backend, || _ = progress::poll_all());
        let fd_channel = FdChannel::open(transport.rank);
        let on_node = transport.gather_on_node(fd_channel.address);
        let prepared = limit.and_then(|limit| {
            Ok((limit, Staging::of(&engine.0, on_node.len() > 1 && limit > Path::Network)?))
        });
        let ballot = Ballot { subject: protocol::VERSION, ..Ballot::default() };
        let mut vote = Vote::start(&transport, ballot, prepared.is_ok());
        let [least, most] = transport::wait_for(|| (), || vote.poll());
        let agreed = if let Some(rank) = most.rank_not_ready() {
            Err(Error::Remote { rank, reason: "it could not make its communicator".into() })
        } else if least != most {
            Err(Error::Invalid("the ranks run different releases of clferry".into()))
        } else {
            Ok(())
        };
        let (limit, staging) =
            prepared.and_then(|own| agreed.map(|()| own)).inspect_err(|_| transport.free())?;
        let resources = Resources::new(&engine.0, transport, fd_channel, on_node, limit, staging);
        Ok(Self { progress: ProgressHandle::new(resources), core: engine.0.clone() })
    }

    /// This process's rank.
    pub fn rank(&self) -> i32 {
        self.progress.borrow().resources.transport.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> i32 {
        self.progress.borrow().resources.transport.size
    }

    /// This process's place among the communicator's ranks on its node.
    pub fn node_rank(&self) -> usize {
        self.progress.borrow().resources.node_rank
    }

    /// Opens this rank's device. The node's GPUs are assigned round-robin by
    /// [`node_rank`](Self::node_rank): discrete cards first, and one device for each PCI address.
    /// If there is no GPU, all devices are assigned that way.
    pub fn open_device(&self) -> Result<Device> {
        let info = device_for_rank(devices()?, self.node_rank()).ok_or(Error::NoDriver)?;
        Device::open(&self.core, info)
    }

    /// Sends, and returns when the bytes have arrived; see [`isend`](Self::isend).
    pub fn send(&self, src: impl Into<Region>, to: i32, tag: i32) -> Result<Status> {
        let mut operation = self.validate(src.into(), Some(to), Some(tag), false)?;
        operation.blocking = true;
        self.post_send(to, tag, operation).wait()
    }

    /// Receives, and returns when the bytes have arrived; see [`irecv`](Self::irecv).
    pub fn recv(
        &self,
        dst: impl Into<Region>,
        from: impl Into<Option<i32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Status> {
        let (from, tag) = (from.into(), tag.into());
        let mut operation = self.validate(dst.into(), from, tag, true)?;
        operation.blocking = true;
        self.post_receive(from, tag, operation).wait()
    }

    /// Sends and receives at once, with one tag, and gives the receive's status when both have ended.
    pub fn send_recv(
        &self,
        src: impl Into<Region>,
        to: i32,
        dst: impl Into<Region>,
        from: i32,
        tag: i32,
    ) -> Result<Status> {
        // Both are checked before either begins.
        self.send_and_receive((src.into(), to, tag), (dst.into(), Some(from), Some(tag)))
    }

    pub(crate) fn send_and_receive(
        &self,
        (src, to, tag): (Region, i32, i32),
        (dst, from, wanted): (Region, Option<i32>, Option<i32>),
    ) -> Result<Status> {
        let outgoing = self.validate(src, Some(to), Some(tag), false)?;
        let receive = self.post_receive(from, wanted, self.validate(dst, from, wanted, true)?);
        let send = self.post_send(to, tag, outgoing);
        send.wait().and(receive.wait())
    }

    /// Begins to send a buffer, a slice or a [`Region::rect`]. Messages to one rank meet its receives
    /// in the order sent. A tag is any number from 0 up.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad rank or tag, [`Error::WrongEngine`], or [`Error::InUse`] if a
    /// pending receive writes these bytes. Such a call sends nothing to the other rank.
    pub fn isend(&self, src: impl Into<Region>, to: i32, tag: i32) -> Result<Request<'_>> {
        let operation = self.validate(src.into(), Some(to), Some(tag), false)?;
        Ok(self.post_send(to, tag, operation))
    }

    /// Begins to receive a message of exactly `dst`'s length. `None` takes any rank, or any tag.
    ///
    /// If it fails after it has begun to write, `dst` is [unreadable](Error::Damaged) until written
    /// again; otherwise the old contents stand.
    ///
    /// # Errors
    /// As for [`isend`](Self::isend); [`Error::InUse`] if any pending message uses these bytes.
    pub fn irecv(
        &self,
        dst: impl Into<Region>,
        from: impl Into<Option<i32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Request<'_>> {
        let (from, tag) = (from.into(), tag.into());
        let operation = self.validate(dst.into(), from, tag, true)?;
        Ok(self.post_receive(from, tag, operation))
    }

    fn validate(
        &self,
        region: Region,
        peer: Option<i32>,
        tag: Option<i32>,
        write: bool,
    ) -> Result<Operation> {
        self.check(&region, peer, tag).and_then(|()| Operation::new(region, write))
    }

    pub(super) fn check(&self, region: &Region, peer: Option<i32>, tag: Option<i32>) -> Result<()> {
        self.progress.check_running()?;
        self.core.check_owns(&region.core)?;
        peer.map_or(Ok(()), |peer| self.check_rank(peer))?;
        match tag {
            Some(tag @ ..0) => Err(Error::Invalid(format!("tag {tag} is negative"))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_rank(&self, rank: i32) -> Result<()> {
        let size = self.size();
        let problem = || Error::Invalid(format!("there is no rank {rank} among {size}"));
        (0..size).contains(&rank).then_some(()).ok_or_else(problem)
    }

    /// Its negative tag keeps it apart from the app's messages.
    pub(super) fn post_for_collective(
        &self,
        region: Region,
        peer: i32,
        is_received: bool,
    ) -> Result<Request<'_>> {
        let operation = Operation::new(region, is_received)?;
        Ok(if is_received {
            self.post_receive(Some(peer), Some(-1), operation)
        } else {
            self.post_send(peer, -1, operation)
        })
    }

    fn post_send(&self, to: i32, tag: i32, operation: Operation) -> Request<'_> {
        self.post(operation, |progress, operation| {
            progress.send(to, tag, operation);
            None
        })
    }

    fn post_receive(
        &self,
        from: Option<i32>,
        tag: Option<i32>,
        operation: Operation,
    ) -> Request<'_> {
        self.post(operation, |progress, operation| progress.receive((from, tag), operation))
    }

    fn post(
        &self,
        operation: Operation,
        add: impl FnOnce(&mut Progress, Operation) -> Option<ReceiveKey>,
    ) -> Request<'_> {
        let outcome = operation.outcome.clone();
        let may_block = operation.blocking && operation.region.len() <= protocol::EAGER_LIMIT;
        let unmatched = add(&mut self.progress.borrow_mut(), operation);
        self.progress.activate();
        progress::poll_all();
        Request {
            progress: self.progress.clone(),
            communicator: PhantomData,
            unmatched,
            outcome,
            may_block,
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.progress.close();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}

//! The communicator of the Rust API.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::time::Duration;

use super::comm::Comm;
use super::device_choice::device_for_rank;
use super::region::Region;
use super::request::{Message, Probed, Request, Status};
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::base::error::{Error, Result};
use crate::driver::list::devices;
use crate::planner::halo::{Decomposition, GridBlock};
use crate::schedule::Caller;
use crate::wire::mpi::table::Table;
use crate::wire::path::Path;

/// A duplicate of an app's communicator, which carries one engine's buffers.
///
/// - A message starts after the engine's earlier work on its bytes. Until it has been waited for, later work
///   that conflicts with it is refused with [`Error::InUse`].
/// - A send ends when its receive has, as with `MPI_Ssend`, so both ends learn of any failure.
/// - It stays on its thread. Started messages go on by themselves within a node, and between nodes if
///   MPI runs at `MPI_THREAD_MULTIPLE`.
/// - Making and dropping one are collective. The drop finishes the messages that meet a receive,
///   and fails the rest. It must come before MPI is finalised. A drop during a panic does not
///   wait for the other ranks, and their messages with this rank fail.
pub struct Communicator {
    pub(super) comm: Comm,
    stays_on_its_thread: PhantomData<Rc<()>>,
}

impl Communicator {
    /// Wraps any intracommunicator of the crate `mpi` 0.8. `CLFERRY_MPI_PATH` can limit the paths.
    ///
    /// # Errors
    /// [`Error::Invalid`] on a thread that may not call MPI. If one rank cannot get ready, the
    /// others get [`Error::Remote`].
    pub fn new(engine: &Engine, app: &impl mpi::traits::Communicator) -> Result<Self> {
        Self::over(engine, app, None)
    }

    /// As [`new`](Self::new), with no path more direct than `limit` to or from this rank.
    pub fn with_path(
        engine: &Engine,
        app: &impl mpi::traits::Communicator,
        limit: Path,
    ) -> Result<Self> {
        Self::over(engine, app, Some(limit))
    }

    fn over(
        engine: &Engine,
        app: &impl mpi::traits::Communicator,
        limit: Option<Path>,
    ) -> Result<Self> {
        let comm = Comm::new(&engine.0, Table::backend_over(app)?, limit)?;
        Ok(Self { comm, stays_on_its_thread: PhantomData })
    }

    /// This process's rank.
    pub fn rank(&self) -> i32 {
        self.comm.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> i32 {
        self.comm.size()
    }

    /// This process's place among the communicator's ranks on its node.
    pub fn node_rank(&self) -> usize {
        self.comm.node_rank
    }

    /// Opens this rank's device. The node's GPUs are assigned round-robin by
    /// [`node_rank`](Self::node_rank): discrete cards first, and one device for each PCI address.
    /// If there is no GPU, all devices are assigned that way.
    pub fn open_device(&self) -> Result<Device> {
        let info = device_for_rank(devices()?, self.node_rank()).ok_or(Error::NoDriver)?;
        Device::open(&self.comm.core, info)
    }

    /// Sends, and returns when the bytes have arrived; see [`isend`](Self::isend).
    pub fn send(&self, src: impl Into<Region>, to: i32, tag: i32) -> Result<Status> {
        self.comm.start_send(&src.into(), to, tag, Caller::Waits)?.wait()
    }

    /// Receives, and returns when the bytes have arrived; see [`irecv`](Self::irecv).
    pub fn recv(
        &self,
        dst: impl Into<Region>,
        from: impl Into<Option<i32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Status> {
        self.comm.start_receive(&dst.into(), from.into(), tag.into(), Caller::Waits)?.wait()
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
        let (src, dst) = (src.into(), dst.into());
        Comm::wait_for_both(self.comm.start_both(
            (&src, to, tag),
            (&dst, Some(from), Some(tag)),
            Caller::Waits,
        )?)
    }

    /// Begins to send a buffer, a slice or a [`Region::rect`]. Messages to one rank meet its receives
    /// in the order sent. A tag is any number from 0 up.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad rank or tag, [`Error::WrongEngine`], or [`Error::InUse`] if a
    /// pending receive writes these bytes. Such a call sends nothing to the other rank.
    pub fn isend(&self, src: impl Into<Region>, to: i32, tag: i32) -> Result<Request<'_>> {
        self.comm.start_send(&src.into(), to, tag, Caller::Returns).map(request)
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
        self.comm.start_receive(&dst.into(), from.into(), tag.into(), Caller::Returns).map(request)
    }

    /// Waits until a message that no receive has met is there. The next receive with its rank and tag gets it.
    /// `None` takes any rank, or any tag.
    pub fn probe(
        &self,
        from: impl Into<Option<i32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Probed> {
        Ok(self.comm.probe(from.into(), tag.into(), None)?.expect("there is no timeout"))
    }

    /// As [`probe`](Self::probe), without waiting.
    pub fn iprobe(
        &self,
        from: impl Into<Option<i32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Option<Probed>> {
        self.comm.probe(from.into(), tag.into(), Some(Duration::ZERO))
    }

    /// Cuts a grid of `size` cells among the ranks of a Cartesian communicator. Its first dimension is the
    /// grid's first axis, and it says which axes wrap around.
    ///
    /// # Errors
    /// [`Error::Invalid`] for any other communicator, and as for [`Decomposition::new`].
    pub fn decompose(&self, size: [usize; 3], halo: [usize; 3]) -> Result<Decomposition> {
        self.comm.decompose(size, halo)
    }

    /// This rank's block. Unless the communicator is Cartesian, that is the block with the rank's number.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the grid's blocks do not fit the ranks.
    pub fn block(&self, grid: &Decomposition) -> Result<GridBlock> {
        self.comm.block(grid)
    }
}

fn request<'a>(message: Message) -> Request<'a> {
    Request { message, communicator: PhantomData }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.comm.close();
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

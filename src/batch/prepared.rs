//! A batch that has been checked and planned, and can run many times.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Batch, SLICES};
use crate::buffer::borrowed::{self, outlast};
use crate::engine::{Engine, Planned};
use crate::error::Result;
use crate::plan::batch::{Chunk, Member, Piece, pack, tidy};
use crate::plan::chunks::Pace;
use crate::plan::route::Route;
use crate::route::{self, EarlierWork, Scattered, Task};
use crate::schedule::{Class, Report, Spec};
use crate::storage::{Access, Storage, View};
use crate::transfer::Transfer;
use crate::units::MIB;

/// From this length on, a piece's own commands cost less than packing it.
const LONG: usize = MIB;

/// A [`Batch`] that is ready to run, as often as needed. It keeps its buffers alive.
///
/// Its report names the route that carried the most bytes. Other work is ordered against all of a
/// buffer from the first byte that the batch touches to the last.
pub struct PreparedBatch<'a> {
    plan: Arc<Plan>,
    engine: Engine,
    borrows: PhantomData<&'a mut [u8]>,
}

struct Plan {
    members: Vec<Arc<Storage>>,
    chunks: Vec<(Chunk, Route)>,
    long: Vec<Planned>,
    depth: usize,
    spec: Spec,
}

impl<'a> Batch<'a> {
    /// Checks and plans the batch, in O(n log n). The first batch in a context builds a kernel.
    ///
    /// # Errors
    /// [`Error::Overlap`](crate::Error::Overlap) if a destination overlaps another, or a source.
    pub fn prepare(self) -> Result<PreparedBatch<'a>> {
        let Self { engine, storages, mut pieces, borrows, .. } = self;
        let members: Vec<_> = [span_slices(&mut pieces)].into_iter().chain(storages).collect();
        let describe = |storage: &Arc<Storage>| Member {
            root: storage.root.id,
            base: storage.base,
            site: storage.site(),
        };
        let described: Vec<_> = members.iter().map(describe).collect();

        let mut pieces = tidy(pieces, &described)?;
        let (accesses, bytes) =
            (accesses(&pieces, &members, &described), pieces.iter().map(|piece| piece.len).sum());
        let [from, to] = pieces
            .first()
            .map_or([0; 2], |piece| piece.members.map(|member| described[member as usize].site));
        let slot = engine.pool().longest_slot();
        let plan_long = |piece: Piece| {
            let [src, dst] = [0, 1].map(|end| View {
                storage: members[piece.members[end] as usize].clone(),
                offset: piece.offsets[end],
                len: piece.len,
            });
            engine.plan_copy("batch", src, dst)
        };
        let long: Vec<_> = pieces
            .extract_if(.., |piece| piece.len >= LONG.min(slot))
            .map(plan_long)
            .collect::<Result<_>>()?;

        let alternate = mostly_alternate(&pieces, &members);
        // Padding adds up to 15 bytes to a piece.
        let mut pace =
            Pace::packed(pieces.iter().map(|piece| piece.len + 15).sum(), slot, alternate);
        pace.chunk = pieces.iter().map(|piece| piece.len).fold(pace.chunk, usize::max);
        let route_chunk = |chunk: Chunk| {
            let [src, dst] = [0, 1].map(|end| Scattered::Pieces(&members, &chunk.ends[end]));
            let route = engine.packed_route(src.first(), dst.first())?;
            src.kernel(false).and(dst.kernel(true))?;
            Ok((chunk, route))
        };
        let chunks: Vec<_> = pack(pieces, &described, pace.chunk)
            .into_iter()
            .map(route_chunk)
            .collect::<Result<_>>()?;

        let mut carried: FxHashMap<Route, usize> = FxHashMap::default();
        let loads = chunks.iter().map(|(chunk, route)| (*route, chunk.payload));
        for (route, bytes) in loads.chain(long.iter().map(|copy| (copy.method.route, copy.src.len)))
        {
            *carried.entry(route).or_default() += bytes;
        }
        let route =
            carried.into_iter().max_by_key(|load| load.1).map_or(Route::Staged, |load| load.0);
        let spec = Spec {
            operation: "batch",
            route,
            bytes,
            class: Class::copy(from, to, bytes),
            accesses,
        };
        Ok(PreparedBatch {
            plan: Arc::new(Plan { members, chunks, long, depth: pace.depth, spec }),
            engine,
            borrows,
        })
    }
}

/// Whether most of the bytes go between two contexts of one GPU.
fn mostly_alternate(pieces: &[Piece], members: &[Arc<Storage>]) -> bool {
    let mut bytes = [0, 0];
    for alike in pieces.chunk_by(|a, b| a.members == b.members) {
        let [src, dst] = alike[0].members.map(|member| &members[member as usize]);
        bytes[usize::from(src.shares_gpu_with(dst))] +=
            alike.iter().map(|piece| piece.len).sum::<usize>();
    }
    bytes[1] > bytes[0]
}

/// One storage that spans all the host slices. Their addresses become offsets in it.
#[allow(unsafe_code)]
fn span_slices(pieces: &mut [Piece]) -> Arc<Storage> {
    let on_host = |piece: &Piece| piece.members.iter().position(|&member| member == SLICES);
    let slices = pieces.iter().filter_map(|piece| {
        on_host(piece).map(|end| (piece.offsets[end], piece.offsets[end] + piece.len))
    });
    let (first, last) = slices.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1, 1));
    for piece in pieces {
        on_host(piece).inspect(|&end| piece.offsets[end] -= first);
    }
    let all = std::ptr::slice_from_raw_parts(
        std::ptr::with_exposed_provenance::<u8>(first),
        last - first,
    );
    // SAFETY: only the pieces' own bytes are ever touched. The batch borrows those, exclusively
    // if they are written, and every way to run it ends within that borrow.
    unsafe { borrowed::lend(all) }.storage
}

/// One for each root that is read, and one for each that is written.
fn accesses(
    pieces: &[Piece],
    members: &[Arc<Storage>],
    described: &[Member],
) -> SmallVec<[Access; 2]> {
    let mut used = FxHashMap::default();
    for end in 0..2 {
        for alike in pieces.chunk_by(|a, b| a.members[end] == b.members[end]) {
            let member = alike[0].members[end];
            let ranges = &mut used
                .entry((described[member as usize].root, end))
                .or_insert((member, Vec::new()))
                .1;
            ranges.extend(alike.iter().map(|piece| piece.in_root(described, end).1));
        }
    }
    let access = |end: usize, member: u32, ranges: Vec<Range<usize>>| {
        let bytes = ranges
            .iter()
            .cloned()
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .unwrap_or_default();
        let used = Arc::new(move |visit: &mut dyn FnMut(_)| ranges.iter().cloned().for_each(visit));
        Access {
            root: members[member as usize].root.clone(),
            bytes,
            used: Some(used),
            write: end == 1,
        }
    };
    used.into_iter().map(|((_, end), (member, ranges))| access(end, member, ranges)).collect()
}

impl Plan {
    async fn run(&self, task: &Task) -> Result<()> {
        let chunks = (0..self.chunks.len()).map(|index| async move {
            let (chunk, route) = &self.chunks[index];
            let [src, dst] = [0, 1].map(|end| Scattered::Pieces(&self.members, &chunk.ends[end]));
            route::packed_chunk(task, src, dst, chunk.len, *route == Route::Local).await?;
            task.arrived(chunk.payload);
            Ok(())
        });
        route::pipeline(task, self.depth, chunks).await?;
        // Two at once, so that one's last write overlaps the next one's first read.
        route::pipeline(task, 2, (0..self.long.len()).map(|index| self.long[index].run(task))).await
    }
}

impl PreparedBatch<'_> {
    /// Runs the batch, and returns when all its pieces have arrived.
    pub fn run(&self) -> Result<Report> {
        outlast(self.start()?)
    }

    /// The caller waits for the transfer before the batch's borrows end.
    pub(crate) fn start(&self) -> Result<Transfer> {
        let (plan, earlier) = (self.plan.clone(), EarlierWork::of(&self.plan.members)?);
        self.engine.submit(plan.spec.clone(), |task| async move {
            earlier.pass(&task).await?;
            plan.run(&task).await
        })
    }
}

impl PreparedBatch<'static> {
    /// Submits the batch, and returns at once. For one that borrows host slices, see
    /// [`Scope::submit`](crate::Scope::submit).
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let mut batch = engine.batch();
    /// batch.copy(&x, 0..2, &y, 62)?;
    /// batch.prepare()?.submit()?;
    /// assert_eq!(y.to_vec()?[61..], [0, 1, 1]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// It could outlive a slice, so that is refused:
    ///
    /// ```compile_fail,E0597
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let (data, mut batch) = (vec![1, 2], engine.batch());
    /// batch.upload(&data, &y, 0)?;
    /// batch.prepare()?.submit()?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn submit(&self) -> Result<Transfer> {
        self.start()
    }
}

impl fmt::Debug for PreparedBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedBatch").field("bytes", &self.plan.spec.bytes).finish()
    }
}

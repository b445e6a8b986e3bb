//! A collective as a series of MPI's own, one for each chunk. The reads of later chunks and the writes
//! of earlier ones overlap it.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::float_keys::FloatKeys;
use super::{Collective, Job};
use crate::base::error::Result;
use crate::memory::region::Region as MemoryRegion;
use crate::ops::mpi::backend::{Call, CallKind, InFlight};
use crate::ops::mpi::communicator::Communicator;
use crate::ops::mpi::region::{Region, TransferGroup};
use crate::ops::mpi::slots::{Slot, SlotSet};

/// One chunk is read, one is with MPI, and one is written.
const DEPTH: usize = 3;

/// Chunks are multiples of this, which suits every element type.
const ALIGNMENT: usize = 16;

pub struct ByMpi {
    /// A slot for a chunk of the source and one for a chunk of the destination, for each chunk in flight.
    free: Vec<[Slot; 2]>,
    /// The most bytes of each part that those hold.
    pub chunk: usize,
}

enum Stage {
    Reading(TransferGroup, [Slot; 2]),
    WithMpi(InFlight<[Slot; 2]>),
    Writing(TransferGroup, [Slot; 2]),
}

impl ByMpi {
    /// Takes all the memory that it needs, since the other ranks could not be told of a later lack.
    pub fn prepare(comm: &Communicator, job: &Job) -> Result<Self> {
        let staging = comm.progress.borrow().resources.staging.clone();
        let parts = job.collective.parts(job.ranks);
        let chunk = (staging.send_slots.len / parts[1] / ALIGNMENT).max(1) * ALIGNMENT;
        let take = |slots: &SlotSet, parts: usize, end: &MemoryRegion| {
            let len = chunk.min(job.part) * parts;
            let slot = (len <= slots.len).then(|| slots.take(len)).flatten();
            slot.map_or_else(
                || Slot::on_heap(len),
                |slot| Ok(slot.pinned_for(&comm.core, &end.storage)),
            )
        };
        let pair = |_| {
            Ok([
                take(&staging.send_slots, parts[0], &job.src)?,
                take(&staging.recv_slots, parts[1], &job.dst)?,
            ])
        };
        Ok(Self {
            free: (0..job.part.div_ceil(chunk).min(DEPTH)).map(pair).collect::<Result<_>>()?,
            chunk,
        })
    }

    /// After a failure it still makes every MPI call, since the other ranks do.
    pub fn run(mut self, comm: &Communicator, job: &Job, chunk: usize) -> Result<()> {
        let backend = comm.progress.borrow().resources.transport.backend.clone();
        let (parts, len_at) =
            (job.collective.parts(job.ranks), |at: usize| chunk.min(job.part - at));
        let [reads, writes] = match job.collective {
            Collective::Broadcast { root } => {
                [root as usize == job.rank, root as usize != job.rank]
            }
            _ => [true; 2],
        };
        // The chunk's bytes of each part lie one after the other in a slot.
        let copy = |end: usize, at: usize, slot: &Slot, is_due: bool| {
            let (region, len) = ([&job.src, &job.dst][end], len_at(at));
            let mut rows = Region::rows(&comm.core, region, at, [len, parts[end]], job.part);
            if is_due {
                rows.marks.clone_from(&job.marks);
                rows.copy_chunk(0, &slot.prefix(len * parts[end]), end == 1)
            } else {
                TransferGroup::of([])
            }
        };
        let keys = match job.collective {
            Collective::AllReduce(arithmetic) => FloatKeys::of(arithmetic),
            _ => None,
        };
        let start = |at: usize, slots: [Slot; 2]| {
            let (len, [src, dst]) = (len_at(at), slots.each_ref().map(|slot| slot.span().start()));
            let call = match job.collective {
                Collective::Broadcast { root } => Call {
                    peer: root,
                    dst: if reads { src } else { dst },
                    ..Call::new(CallKind::Broadcast, len)
                },
                Collective::AllGather => Call { src, dst, ..Call::new(CallKind::AllGather, len) },
                Collective::AllToAll => Call { src, dst, ..Call::new(CallKind::AllToAll, len) },
                Collective::AllReduce(own) => {
                    let (data_type, operation) =
                        (keys.map_or(own.data_type, FloatKeys::data_type), own.operation());
                    Call {
                        src,
                        dst,
                        data_type,
                        operation,
                        ..Call::new(CallKind::AllReduce, len / own.element)
                    }
                }
            };
            // SAFETY: each slot holds that many bytes of each of its parts, and nothing else uses it.
            unsafe { InFlight::start(&backend, call, slots) }
        };

        let (mut offsets, mut chunks, mut outcome) =
            ((0..job.part).step_by(chunk), VecDeque::new(), Ok(()));
        let ended = comm.poll_collective(|| {
            while offsets.len() > 0
                && let Some(slots) = self.free.pop()
            {
                let at = offsets.next()?;
                chunks.push_back((at, Stage::Reading(copy(0, at, &slots[0], reads), slots)));
            }
            // Every rank must start MPI's collectives in the same order.
            let mut may_start = true;
            for _ in 0..chunks.len() {
                let (at, mut stage) = chunks.pop_front()?;
                let copied = match &mut stage {
                    Stage::Reading(transfers, _) if may_start => transfers.poll(),
                    Stage::Writing(transfers, _) => transfers.poll(),
                    _ => None,
                };
                let has_copied =
                    copied.map(|copied| outcome = outcome.clone().and(copied)).is_some();
                let next = match stage {
                    Stage::Reading(_, mut slots) if has_copied => {
                        // After a failed read, the slot may hold bytes that were never written.
                        if let (Some(keys), Ok(())) = (keys, &outcome) {
                            keys.encode(&mut slots[0].bytes_mut()[..len_at(at)]);
                        }
                        Stage::WithMpi(start(at, slots))
                    }
                    Stage::WithMpi(mut call) => match call.test() {
                        Some(mut slots) => {
                            if let Some(keys) = keys {
                                keys.decode(&mut slots[1].bytes_mut()[..len_at(at)]);
                            }
                            Stage::Writing(copy(1, at, &slots[1], writes), slots)
                        }
                        None => Stage::WithMpi(call),
                    },
                    Stage::Writing(_, slots) if has_copied => {
                        self.free.push(slots);
                        continue;
                    }
                    unchanged => unchanged,
                };
                may_start &= !matches!(next, Stage::Reading(..));
                chunks.push_back((at, next));
            }
            (offsets.len() == 0 && chunks.is_empty()).then_some(())
        });
        // If a rank has panicked, copies may still be using the caller's memory.
        for (_, stage) in chunks {
            if let Stage::Reading(transfers, _) | Stage::Writing(transfers, _) = stage {
                transfers.wait();
            }
        }
        ended.and(outcome)
    }
}

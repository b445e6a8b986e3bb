//! A collective as a series of MPI's own, one for each chunk. The reads of later chunks and the writes
//! of earlier ones overlap it.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::{Arguments, Collective, encoding};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::rect::Rect;
use crate::ops::mpi::comm::Comm;
use crate::planner::arithmetic::Arithmetic;
use crate::planner::compression::Compression;
use crate::route::pipeline::{Turns, pipeline};
use crate::route::remote::cargo::Cargo;
use crate::route::remote::pin;
use crate::route::task::Task;
use crate::wire::endpoint::Endpoint;
use crate::wire::mpi::backend::{Call, CallKind};
use crate::wire::receipt::Receipt;
use crate::wire::slots::WireSlot;

/// One chunk is read, one is with MPI, and one is written.
const DEPTH: usize = 3;

/// Chunks are multiples of this, which suits every element type.
const ALIGNMENT: usize = 16;

pub struct ByMpi {
    arguments: Arguments,
    endpoint: Arc<Endpoint>,
    /// A slot for the source and a slot for the destination, for each chunk in flight.
    free: Mutex<Vec<[WireSlot; 2]>>,
    /// The bytes of each part that one chunk has. The vote may lower it.
    pub chunk: usize,
    /// How many of MPI's collectives have been posted.
    calls: AtomicUsize,
}

impl ByMpi {
    /// Takes its memory before the vote, which tells the other ranks of any lack.
    pub fn prepare(comm: &Comm, arguments: &Arguments) -> Result<Self> {
        let (staging, parts) =
            (&comm.endpoint.staging, arguments.collective.parts(arguments.ranks));
        let widening = arguments.collective.widening();
        let chunk = (staging.send_slots.len / parts[1] / widening / ALIGNMENT).max(1) * ALIGNMENT;
        let take = |end: usize| {
            let (slots, len) = (
                [&staging.send_slots, &staging.recv_slots][end],
                chunk.min(arguments.part) * parts[end] * widening,
            );
            let slot = if len <= slots.len { slots.take(len) } else { None };
            slot.map_or_else(|| zeros(len), Ok)
        };
        let pairs =
            (0..arguments.part.div_ceil(chunk).min(DEPTH)).map(|_| Ok([take(0)?, take(1)?]));
        let free = Mutex::new(pairs.collect::<Result<_>>()?);
        let prepared = Self {
            arguments: arguments.clone(),
            endpoint: comm.endpoint.clone(),
            free,
            chunk,
            calls: 0.into(),
        };
        for direction in Direction::BOTH.into_iter().filter(|_| arguments.part > 0) {
            let first = prepared.cargo(direction, 0);
            first.map(|cargo| cargo.prepared(Compression::Off, chunk * parts[1])).transpose()?;
        }
        Ok(prepared)
    }

    fn chunk_count(&self) -> usize {
        self.arguments.part.div_ceil(self.chunk)
    }

    /// The bytes of each part that this chunk has.
    fn chunk_len(&self, number: usize) -> usize {
        self.chunk.min(self.arguments.part - number * self.chunk)
    }

    /// A chunk's bytes of each part of the source or of the destination, unless this rank leaves that alone.
    fn cargo(&self, direction: Direction, number: usize) -> Option<Cargo> {
        let Arguments { collective, part, ranks, .. } = self.arguments;
        let (region, rows) =
            (self.arguments.region(direction)?, collective.parts(ranks)[direction.index()]);
        let offset = region.offset + number * self.chunk;
        let rect = Rect {
            offset,
            size: [self.chunk_len(number), rows, 1],
            row_pitch: part,
            slice_pitch: part * rows,
        };
        Some(Cargo::of_rect(direction, &region.storage, Some(rect)))
    }

    pub async fn run(&self, task: &Task) -> Result<()> {
        // Every rank must start MPI's collectives in the same order.
        let turns = &Turns::default();
        let chunks = (0..self.chunk_count()).map(|number| async move {
            let slots = lock(&self.free).pop().expect("each chunk in flight has its slots");
            let cargoes = Direction::BOTH.map(|direction| self.cargo(direction, number));
            for (cargo, slot) in cargoes.iter().zip(&slots).filter(|(_, slot)| slot.lease.is_some())
            {
                cargo.as_ref().inspect(|cargo| pin(task, slot, cargo));
            }
            if let Some(cargo) = &cargoes[0] {
                cargo.copy(task, 0..cargo.len, slots[0].span().part(0, cargo.len)).await?;
                self.rewrite(&slots[0], cargo.len, encoding::encode);
            }
            let turn = turns.take(task, number).await?;
            let receipt = self.post(&slots);
            drop(turn);
            let check = || {
                if receipt.is_done() {
                    Ok(Some(()))
                } else {
                    self.endpoint.check_collective().map(|()| None)
                }
            };
            task.poll_until(check).await?;
            if let Some(cargo) = &cargoes[1] {
                self.rewrite(&slots[1], cargo.len, |arithmetic, bytes| {
                    encoding::decode(arithmetic, self.arguments.ranks, bytes)
                });
                cargo.copy(task, 0..cargo.len, slots[1].span().part(0, cargo.len)).await?;
            }
            lock(&self.free).push(slots);
            Ok(())
        });
        // The vote may have cut the parts into more chunks than this rank had expected.
        let depth = lock(&self.free).len();
        pipeline(task, depth, chunks).await
    }

    /// Encodes or decodes the slot's elements, of which a reduction has `len` bytes. Other collectives have none.
    fn rewrite(&self, slot: &WireSlot, len: usize, change: impl FnOnce(Arithmetic, &mut [u8])) {
        if let Collective::AllReduce(arithmetic) = self.arguments.collective {
            let bytes = slot.span().part(0, len * self.arguments.collective.widening());
            // SAFETY: a slot's bytes are initialised, and neither a device nor MPI is using them.
            change(arithmetic, unsafe {
                std::slice::from_raw_parts_mut(bytes.start(), bytes.len())
            });
        }
    }

    /// Makes the calls that a failed job has left out, on zeros, since the other ranks make them.
    pub fn make_remaining_calls(&self, comm: &Comm) -> Result<()> {
        let parts = self.arguments.collective.parts(self.arguments.ranks);
        let widening = self.arguments.collective.widening();
        while self.calls.load(SeqCst) < self.chunk_count() {
            let [src, dst] = parts.map(|parts| zeros(self.chunk * parts * widening));
            comm.voter().wait(self.post(&[src?, dst?]))?;
        }
        Ok(())
    }

    /// Posts the call for the next chunk. The chunk's bytes of each part lie one after the other in a slot.
    fn post(&self, slots: &[WireSlot; 2]) -> Receipt {
        let len = self.chunk_len(self.calls.fetch_add(1, SeqCst));
        let [src, dst] = slots.each_ref().map(|slot| slot.span().start());
        let call = match self.arguments.collective {
            Collective::Broadcast { root } => {
                let dst = if root as usize == self.arguments.rank { src } else { dst };
                Call { peer: root, dst, ..Call::new(CallKind::Broadcast, len) }
            }
            Collective::AllGather => Call { src, dst, ..Call::new(CallKind::AllGather, len) },
            Collective::AllToAll => Call { src, dst, ..Call::new(CallKind::AllToAll, len) },
            Collective::AllReduce(arithmetic) => Call {
                src,
                dst,
                ..Call::all_reduce(encoding::for_mpi(arithmetic), len / arithmetic.element())
            },
        };
        // SAFETY: each slot holds that many bytes of each of its parts, and nothing else uses it.
        unsafe { self.endpoint.mailbox.post(call, slots.clone()) }
    }
}

fn zeros(len: usize) -> Result<WireSlot> {
    WireSlot::on_heap(len).inspect(|slot| slot.span().zero())
}

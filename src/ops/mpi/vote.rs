//! A small all-reduce by which the ranks check that they are doing the same thing, and that all can.
//!
//! Making a communicator, closing it and each collective begin with one. All votes have one shape, so
//! ranks that disagree get an error, where MPI's own collectives would hang.
#![allow(unsafe_code)]

use std::array;

use bytemuck::Pod;

use super::comm::Comm;
use crate::base::error::{Error, Result};
use crate::planner::arithmetic::{Arithmetic, DataType, Reduction};
use crate::schedule::Scheduler;
use crate::wire::Rank;
use crate::wire::endpoint::Endpoint;
use crate::wire::mpi::backend::{Call, CallKind};
use crate::wire::mpi::mailbox::{Mailbox, Pumped, finalised_error};
use crate::wire::receipt::Receipt;
use crate::wire::slots::WireSlot;

/// What each rank says.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ballot {
    /// What it is doing: `CLOSING`, `ADDING_BLOCKS`, a collective's number, or the protocol's version.
    pub subject: i64,
    pub bytes: i64,
    /// A collective's root or arithmetic.
    pub argument: i64,
    /// One more than its rank if it has failed or is not ready, and otherwise 0. `Voter::vote` sets it.
    pub not_ready: i64,
    /// 1 if it can make the collective from messages.
    pub can_use_messages: i64,
    /// The most bytes of each part that it can stage at once.
    pub chunk: i64,
}

impl Ballot {
    /// In the greatest values of a vote, the last rank that has failed or is not ready.
    pub fn rank_not_ready(&self) -> Option<i32> {
        (self.not_ready > 0).then(|| self.not_ready as i32 - 1)
    }
}

pub const CLOSING: i64 = 0;
pub const ADDING_BLOCKS: i64 = 16;

const FIELDS: usize = 6;

/// Makes MPI's small collectives, and keeps all other work moving while it waits for them.
pub struct Voter<'a> {
    pub scheduler: &'a Scheduler,
    pub mailbox: &'a Mailbox,
    /// It is `None` while the communicator is being made.
    pub endpoint: Option<&'a Endpoint>,
    pub rank: Rank,
}

impl Voter<'_> {
    /// Returns the least and the greatest value of each field.
    pub fn vote(&self, ballot: Ballot, is_ready: bool) -> Result<[Ballot; 2]> {
        let Ballot { subject, bytes, argument, can_use_messages, chunk, .. } = ballot;
        let not_ready = if is_ready { 0 } else { i64::from(self.rank) + 1 };
        // The greatest of the negated values gives the least.
        let values = [subject, bytes, argument, not_ready, can_use_messages, chunk]
            .map(|value| [-value, value]);
        let all = self.greatest(values.as_flattened())?;
        let all: [[i64; 2]; FIELDS] = array::from_fn(|field| [all[2 * field], all[2 * field + 1]]);
        Ok(array::from_fn(|side| {
            let [subject, bytes, argument, not_ready, can_use_messages, chunk] =
                all.map(|[negated, greatest]| [-negated, greatest][side]);
            Ballot { subject, bytes, argument, not_ready, can_use_messages, chunk }
        }))
    }

    /// The greatest of all ranks' values at each position.
    pub fn greatest(&self, values: &[i64]) -> Result<Vec<i64>> {
        let max = Arithmetic { reduction: Reduction::Max, data_type: DataType::I64 };
        self.call(Call::all_reduce(max, values.len()), values, values.len())
    }

    pub fn barrier(&self) -> Result<()> {
        self.call(Call::new(CallKind::Barrier, 0), &[0u8], 0).map(drop)
    }

    /// Gathers one value from each of the `count` ranks, in the order of the ranks.
    pub fn gather<T: Pod>(&self, value: T, count: usize) -> Result<Vec<T>> {
        self.call(Call::new(CallKind::AllGather, size_of::<T>()), &[value], count)
    }

    /// As `gather`, among the ranks of this node.
    pub fn gather_on_node<T: Pod>(&self, value: T, count: usize) -> Result<Vec<T>> {
        self.call(Call::new(CallKind::AllGatherOnNode, size_of::<T>()), &[value], count)
    }

    /// Makes a call that reads the values, and writes `count` others.
    fn call<T: Pod>(&self, call: Call, values: &[T], count: usize) -> Result<Vec<T>> {
        let (size, read) = (size_of::<T>(), size_of_val(values));
        let memory = WireSlot::on_heap(read + size * count)?;
        let (src, dst) = (memory.span().part(0, read), memory.span().part(read, size * count));
        src.copy_from_slice(bytemuck::cast_slice(values));
        // SAFETY: the call uses those two parts of the memory, which is read only once the call has ended.
        self.wait(unsafe {
            self.mailbox.post(Call { src: src.start(), dst: dst.start(), ..call }, memory.clone())
        })?;
        Ok(dst.to_vec().chunks_exact(size).map(bytemuck::pod_read_unaligned).collect())
    }

    /// Waits for the latest of MPI's collectives, unless that can never end.
    pub fn wait(&self, receipt: Receipt) -> Result<()> {
        let check = || match self.endpoint {
            Some(endpoint) => endpoint.check_collective(),
            None if self.mailbox.pump(None) == Pumped::MpiHasEnded => Err(finalised_error()),
            None => Ok(()),
        };
        let ended = || if receipt.is_done() { Some(Ok(())) } else { check().err().map(Err) };
        self.scheduler.wait_on_ranks(None, None, ended).expect("there is no deadline")
    }
}

impl Comm {
    /// The least of each field, if all ranks agree and none has failed. `local` is this rank's outcome.
    pub(super) fn agree<T>(&self, ballot: Ballot, local: Result<T>) -> Result<(Ballot, T)> {
        let counted = self.voter().vote(ballot, local.is_ok());
        let local = local?;
        let [least, most] = counted?;
        let problem = if least.subject == CLOSING {
            "another rank has closed its communicator".into()
        } else if let Some(rank) = most.rank_not_ready() {
            let reason = "its part of the collective failed".into();
            return Err(Error::Remote { rank, reason });
        } else if (least.subject, least.argument) != (most.subject, most.argument) {
            "the ranks differ in their collective, or in its root, type or operation".into()
        } else if least.bytes != most.bytes {
            format!("the ranks' parts differ in size, from {} to {} bytes", least.bytes, most.bytes)
        } else {
            return Ok((least, local));
        };
        Err(Error::Invalid(problem))
    }
}

//! A small all-reduce by which the ranks check that they are doing the same thing, and that all can.
//!
//! Making a communicator, closing it and each collective begin with one. All votes have one shape, so
//! ranks that disagree get an error, where MPI's own collectives would hang.
#![allow(unsafe_code)]

use std::array;

use bytemuck::Pod;

use crate::base::error::Result;
use crate::ops::collective::{Arithmetic, Reduction};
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
    /// What it is doing: `CLOSING`, a collective's number, or the protocol's version.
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
        let max = Arithmetic::of::<i64>(Reduction::Max);
        let call = Call {
            data_type: max.data_type,
            operation: max.operation(),
            ..Call::new(CallKind::AllReduce, 2 * FIELDS)
        };
        let all: [[i64; 2]; FIELDS] = self.call(call, values, 1)?[0];
        Ok(array::from_fn(|side| {
            let [subject, bytes, argument, not_ready, can_use_messages, chunk] =
                all.map(|[negated, greatest]| [-negated, greatest][side]);
            Ballot { subject, bytes, argument, not_ready, can_use_messages, chunk }
        }))
    }

    pub fn barrier(&self) -> Result<()> {
        self.call(Call::new(CallKind::Barrier, 0), 0u8, 0).map(drop)
    }

    /// Gathers one value from each of the `count` ranks of this node, in the order of the ranks.
    pub fn gather_on_node<T: Pod>(&self, value: T, count: usize) -> Result<Vec<T>> {
        self.call(Call::new(CallKind::AllGatherOnNode, size_of::<T>()), value, count)
    }

    /// Makes a call that reads one value and writes `count`.
    fn call<T: Pod>(&self, call: Call, value: T, count: usize) -> Result<Vec<T>> {
        let size = size_of::<T>();
        let memory = WireSlot::on_heap(size * (1 + count))?;
        let (src, dst) = (memory.span().part(0, size), memory.span().part(size, size * count));
        src.copy_from_slice(bytemuck::bytes_of(&value));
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

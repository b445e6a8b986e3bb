//! A small all-reduce by which the ranks check that they are doing the same thing, and that all can.
//!
//! Making a communicator, closing it and each collective begin with one. All votes have one shape, so
//! ranks that disagree get an error, where MPI's own collectives would hang.
#![allow(unsafe_code)]

use std::array;

use super::backend::{Call, CallKind, InFlight};
use super::transport::Transport;
use crate::ops::collective::{Arithmetic, Reduction};

/// What each rank says.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ballot {
    /// What it is doing: `CLOSING`, a collective's number, or the protocol's version.
    pub subject: i64,
    pub bytes: i64,
    /// A collective's root or arithmetic.
    pub argument: i64,
    /// One more than its rank if it has failed or is not ready, and otherwise 0. `Vote::start` sets it.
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
type Values = [[i64; 2]; FIELDS];

pub struct Vote(InFlight<Box<[Values; 2]>>);

impl Vote {
    pub fn start(transport: &Transport, ballot: Ballot, is_ready: bool) -> Self {
        let Ballot { subject, bytes, argument, can_use_messages, chunk, .. } = ballot;
        let not_ready = if is_ready { 0 } else { i64::from(transport.rank) + 1 };
        // The greatest of the negated values gives the least.
        let own =
            [subject, bytes, argument, not_ready, can_use_messages, chunk].map(|one| [-one, one]);
        let (mut values, max) = (Box::new([own; 2]), Arithmetic::of::<i64>(Reduction::Max));
        let [src, dst] = values.each_mut().map(|half| half.as_mut_ptr().cast::<u8>());
        let (data_type, operation) = (max.data_type, max.operation());
        let call =
            Call { src, dst, data_type, operation, ..Call::new(CallKind::AllReduce, 2 * FIELDS) };
        // SAFETY: both halves lie in the box.
        Self(unsafe { InFlight::start(&transport.backend, call, values) })
    }

    /// The least and the greatest value of each field, once all ranks have voted.
    pub fn poll(&mut self) -> Option<[Ballot; 2]> {
        let all = self.0.test()?[1];
        Some(array::from_fn(|side| {
            let [subject, bytes, argument, not_ready, can_use_messages, chunk] =
                all.map(|[negated, greatest]| [-negated, greatest][side]);
            Ballot { subject, bytes, argument, not_ready, can_use_messages, chunk }
        }))
    }
}

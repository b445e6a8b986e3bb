//! The pinned memory that an exchange keeps for its graph.
//!
//! A step's commands may wait behind the app's work for any time, so they cannot use the pool's slots.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::error::Result;
use crate::base::units::PAGE;
use crate::driver::span::Span;
use crate::memory::pool::Pool;
use crate::memory::pool::arena::Arena;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::{PinTarget, Purpose};

/// One set of memory for a step, or two. With two, a step reads while the step before it still writes.
pub struct Staging {
    block: Block,
    set_len: usize,
    in_use: Vec<AtomicBool>,
    _arena: Arena,
}

/// One set, lent until it drops.
pub struct StagingSet<'a> {
    pub span: Span<'a>,
    in_use: &'a AtomicBool,
}

impl Staging {
    /// It has at most `max_sets`, and is `None` if the pool's budget has no room for one. The targets'
    /// contexts must outlive it.
    pub fn allocate(
        pool: &Pool,
        len: usize,
        max_sets: usize,
        targets: &[PinTarget],
    ) -> Result<Option<Self>> {
        let set_len = len.next_multiple_of(PAGE);
        let lent = (1..=max_sets).rev().find_map(|sets| pool.lend_whole_arena(sets * set_len));
        let Some(arena) = lent else { return Ok(None) };
        let block = pool.pinner.allocate(arena.len(), targets, Purpose::Slab)?;
        let in_use = (0..arena.len() / set_len).map(|_| false.into()).collect();
        Ok(Some(Self { block, set_len, in_use, _arena: arena }))
    }

    pub fn serves(&self, len: usize, targets: &[PinTarget]) -> bool {
        len <= self.set_len && targets.iter().all(|one| self.block.pinned_for(one.scope).is_some())
    }

    /// It is `None` while earlier steps have all the sets.
    pub fn take(&self) -> Option<StagingSet<'_>> {
        let index = self.in_use.iter().position(|in_use| !in_use.swap(true, Acquire))?;
        let span = self.block.span().part(index * self.set_len, self.set_len);
        Some(StagingSet { span, in_use: &self.in_use[index] })
    }
}

impl Drop for StagingSet<'_> {
    fn drop(&mut self) {
        self.in_use.store(false, Release);
    }
}

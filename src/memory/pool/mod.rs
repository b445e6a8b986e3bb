//! The shared pool of pinned host memory.
//!
//! It grows to its budget in blocks called slabs. A transfer borrows part of a slab, called a slot,
//! for each chunk that it stages.

pub mod arena;
pub mod block;
mod free_list;
pub mod pinner;
mod request;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;

use self::free_list::FreeList;
use crate::base::sync::lock;
use crate::base::units::{MIB, PAGE};
use crate::driver::opencl::Context;
use crate::driver::span::Span;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::{PinTarget, Pinner};

/// Room for two slots of one page.
pub const MIN_BUDGET: usize = 2 * PAGE;

/// Pinning costs about 0.6 ms per MiB, which the first copy pays for a whole slab.
const SLAB: usize = 16 * MIB;

pub struct Pool {
    pub pinner: Arc<Pinner>,
    budget: usize,
    timeout: Option<Duration>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    slabs: Vec<Slab>,
    /// The bytes of all slabs, those that are being pinned included.
    size: usize,
    lent: usize,
    /// The lent bytes that a device which timed out may still write.
    set_aside: usize,
    /// The part of the budget that is lent as arenas.
    in_arenas: usize,
    /// The requests that wait for a slot. They are served in the order in which they came.
    waiting: VecDeque<u64>,
}

struct Slab {
    block: Arc<Block>,
    free: FreeList,
}

impl State {
    /// The first slab that has room, and needs no more pinning for these targets.
    fn ready_slab(&self, len: usize, targets: &[PinTarget]) -> Option<usize> {
        let is_ready = |slab: &Slab| {
            targets.iter().all(|target| slab.block.pinned_for(target.scope).is_some())
        };
        self.slabs
            .iter()
            .position(|slab| slab.free.has_room(len.next_multiple_of(PAGE)) && is_ready(slab))
    }

    /// Freeing a slab calls its driver, so the caller drops the result outside the lock.
    #[must_use]
    fn remove(&mut self, index: usize) -> Slab {
        self.size -= self.slabs[index].block.span().len();
        self.slabs.remove(index)
    }
}

/// What one transfer has borrowed. It changes only under the pool's lock.
#[derive(Default)]
pub struct Account {
    lent: AtomicUsize,
    set_aside: AtomicBool,
}

impl Pool {
    pub fn new(budget: usize, timeout: Option<Duration>) -> Self {
        Self {
            pinner: Arc::default(),
            budget: budget / PAGE * PAGE,
            timeout,
            state: Arc::default(),
        }
    }

    /// Two slots always fit, so that a read can overlap a write.
    pub fn max_slot_len(&self) -> usize {
        self.budget.min(SLAB) / 2 / PAGE * PAGE
    }

    /// The bytes of all slabs, and the bytes that are lent out.
    pub fn usage(&self) -> (usize, usize) {
        let state = lock(&self.state);
        (state.size, state.lent)
    }

    /// A slot with no wait, if no request is waiting and a slab that is ready has room.
    pub fn take<'a>(
        &'a self,
        len: usize,
        targets: &[PinTarget],
        account: &'a Account,
    ) -> Option<Slot<'a>> {
        let mut state = lock(&self.state);
        let slab = state.waiting.is_empty().then(|| state.ready_slab(len, targets))??;
        self.lend(&mut state, slab, len, account)
    }

    fn lend<'a>(
        &'a self,
        state: &mut State,
        slab: usize,
        len: usize,
        account: &'a Account,
    ) -> Option<Slot<'a>> {
        assert!(0 < len && len <= self.max_slot_len());
        let Slab { block, free } = &mut state.slabs[slab];
        let _contexts = block.hold_contexts()?;
        let range = free.take(len.next_multiple_of(PAGE))?;
        state.lent += range.len();
        account.lent.fetch_add(range.len(), Relaxed);
        Some(Slot { pool: self, account, block: block.clone(), range, len, _contexts })
    }

    /// Gives up on the slots of a transfer that timed out. The pool may grow to replace them, by at
    /// most the budget again.
    pub fn set_aside(&self, account: &Account) {
        let mut state = lock(&self.state);
        account.set_aside.store(true, Relaxed);
        state.set_aside += account.lent.load(Relaxed);
    }

    /// The most bytes that the slabs may have now.
    fn limit(&self, state: &State) -> usize {
        (self.budget - state.in_arenas).saturating_add(state.set_aside.min(self.budget))
    }
}

/// Part of one slab, lent until it drops.
pub struct Slot<'a> {
    pool: &'a Pool,
    account: &'a Account,
    block: Arc<Block>,
    range: Range<usize>,
    len: usize,
    /// The apps' contexts in which the slab is pinned.
    _contexts: SmallVec<[Arc<Context>; 2]>,
}

impl Slot<'_> {
    pub fn span(&self) -> Span<'_> {
        self.block.span().part(self.range.start, self.len)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let (mut state, len) = (lock(&self.pool.state), self.range.len());
        state.lent -= len;
        self.account.lent.fetch_sub(len, Relaxed);
        if self.account.set_aside.load(Relaxed) {
            state.set_aside -= len;
        }
        let Some(at) = state.slabs.iter().position(|slab| Arc::ptr_eq(&slab.block, &self.block))
        else {
            return;
        };
        state.slabs[at].free.give(self.range.clone());
        // The pool shrinks back once slots that were set aside have returned. `self.block` is the
        // last reference then, and frees the slab outside the lock.
        if state.size > self.pool.limit(&state) && state.slabs[at].free.is_idle() {
            drop(state.remove(at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::{Error, Result};

    fn take<'a>(pool: &'a Pool, account: &'a Account) -> Result<Option<Slot<'a>>> {
        pool.request(PAGE, &[], account).poll()
    }

    #[test]
    fn past_the_budget_requests_wait_and_are_served_in_order() {
        let (pool, account) = (Pool::new(2 * PAGE + 100, None), Account::default());
        let held = [take(&pool, &account).unwrap(), take(&pool, &account).unwrap()];
        let (first, second) = (pool.request(1, &[], &account), pool.request(1, &[], &account));
        assert!(first.poll().unwrap().is_none());
        assert_eq!(pool.usage(), (2 * PAGE, 2 * PAGE));
        drop(held);
        assert!(second.poll().unwrap().is_none() && pool.take(1, &[], &account).is_none());
        assert!(first.poll().unwrap().is_some());
        drop(first);
        assert!(second.poll().unwrap().is_some());
        drop(second);
        assert!(pool.take(1, &[], &account).is_some());
    }

    #[test]
    fn short_replacement_slabs_make_way_for_a_long_slot() {
        let (pool, accounts) = (Pool::new(10 * PAGE, None), <[Account; 3]>::default());
        let take = |pages: usize, account: usize| {
            pool.request(pages * PAGE, &[], &accounts[account]).poll().unwrap()
        };
        let mut held = vec![take(3, 0), take(3, 1), take(4, 2)];
        for account in &accounts[..2] {
            pool.set_aside(account);
            held.push(take(3, 2));
        }
        assert!(held.iter().all(Option::is_some));
        held.swap(0, 2);
        drop(held);
        assert!((0..3).any(|_| take(5, 2).is_some()));
    }

    #[test]
    fn slots_set_aside_are_replaced_up_to_the_cap_and_the_pool_shrinks_back() {
        let (pool, accounts) = (Pool::new(2 * PAGE, None), <[Account; 3]>::default());
        let mut stuck = Vec::new();
        for account in &accounts[..2] {
            stuck.extend([0, 1].map(|_| take(&pool, account).unwrap().unwrap()));
            pool.set_aside(account);
        }
        assert!(matches!(take(&pool, &accounts[2]), Err(Error::Stalled { .. })));
        drop(stuck);
        assert_eq!(pool.usage(), (2 * PAGE, 0));
    }
}

//! The shared pool of pinned host memory: slabs that grow to a budget, lent out as slots.

mod block;
mod errand;
mod free_list;
mod pinner;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use self::block::Block;
use self::free_list::FreeList;
pub use self::pinner::{Pinner, User};
use crate::backend::span::Span;
use crate::error::{Error, Result};
use crate::exit::Inside;
use crate::sync::{lock, unique_id};
use crate::units::{MIB, PAGE};

/// Pinning costs about 0.6 ms per MiB, which the first copy pays for a whole slab.
const SLAB: usize = 16 * MIB;

/// Room for two slots of one page.
pub const SMALLEST_BUDGET: usize = 2 * PAGE;

/// Pinning gets this on top of the engine's timeout, since it may have to make a context first.
const GRACE: Duration = Duration::from_secs(5);

pub struct Pool {
    pub pinner: Arc<Pinner>,
    budget: usize,
    timeout: Option<Duration>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    slabs: Vec<Slab>,
    /// Bytes of slabs, those that are being made included.
    size: usize,
    lent: usize,
    /// The lent bytes that a device which timed out may still write.
    set_aside: usize,
    /// The part of the budget that communicators have for their own slots.
    ceded: usize,
    /// Requests are served in the order in which they came.
    line: VecDeque<u64>,
}

impl State {
    /// The first that has room, and needs no more pinning for these users.
    fn ready_slab(&self, len: usize, users: &[User]) -> Option<usize> {
        let known = |slab: &Slab| users.iter().all(|u| slab.block.pinned_for(u.reach).is_some());
        let len = len.next_multiple_of(PAGE);
        self.slabs.iter().position(|slab| slab.free.has_room(len) && known(slab))
    }
}

struct Slab {
    block: Arc<Block>,
    free: FreeList,
}

/// What one transfer has borrowed. Changed only under the pool's lock.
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

    /// The longest slot. Two always fit, so that a read can overlap a write.
    pub fn longest_slot(&self) -> usize {
        self.budget.min(SLAB) / 2 / PAGE * PAGE
    }

    /// The bytes of all slabs, and of those lent out.
    pub fn usage(&self) -> (usize, usize) {
        let state = lock(&self.state);
        (state.size, state.lent)
    }

    /// A slot with no wait, if nobody is in the line and a slab that is ready has room.
    pub fn take<'a>(
        &'a self,
        len: usize,
        users: &[User],
        account: &'a Account,
    ) -> Option<Slot<'a>> {
        let mut state = lock(&self.state);
        let slab = state.line.is_empty().then(|| state.ready_slab(len, users))??;
        self.lend(&mut state, slab, len, account)
    }

    fn lend<'a>(
        &'a self,
        state: &mut State,
        slab: usize,
        len: usize,
        account: &'a Account,
    ) -> Option<Slot<'a>> {
        assert!(0 < len && len <= self.longest_slot());
        let Slab { block, free } = &mut state.slabs[slab];
        let range = free.take(len.next_multiple_of(PAGE))?;
        state.lent += range.len();
        account.lent.fetch_add(range.len(), Relaxed);
        Some(Slot { pool: self, account, block: block.clone(), range, len })
    }

    /// Joins the line for a slot.
    pub fn request<'a>(
        &'a self,
        len: usize,
        users: &'a [User],
        account: &'a Account,
    ) -> Request<'a> {
        assert!(0 < len && len <= self.longest_slot());
        let place = unique_id();
        lock(&self.state).line.push_back(place);
        Request { pool: self, account, users, len, place }
    }

    /// Gives up on an account's slots. They are replaced, by at most the budget again.
    pub fn set_aside(&self, account: &Account) {
        let mut state = lock(&self.state);
        account.set_aside.store(true, Relaxed);
        state.set_aside += account.lent.load(Relaxed);
    }

    /// Gives up at most `wanted` bytes of the budget, and half of it in all, and says how many.
    #[cfg(feature = "mpi")]
    pub fn cede(&self, wanted: usize) -> usize {
        let mut state = lock(&self.state);
        // Half of what is left, so that later callers get a fair part too.
        let left = self.budget / 2 - state.ceded;
        let ceded = wanted.min((left / 2).max(left.min(MIB))) / PAGE * PAGE;
        state.ceded += ceded;
        // A slab that is busy goes when its last slot comes back.
        let mut freed = Vec::new();
        while state.size > self.limit(&state)
            && let Some(idle) = state.slabs.iter().position(|slab| slab.free.is_idle())
        {
            let slab = state.slabs.remove(idle);
            state.size -= slab.block.span().len();
            freed.push(slab);
        }
        drop(state);
        ceded
    }

    #[cfg(feature = "mpi")]
    pub fn regain(&self, ceded: usize) {
        lock(&self.state).ceded -= ceded;
    }

    fn limit(&self, state: &State) -> usize {
        (self.budget - state.ceded).saturating_add(state.set_aside.min(self.budget))
    }
}

/// A place in the line. Dropping it leaves the line.
pub struct Request<'a> {
    pool: &'a Pool,
    account: &'a Account,
    users: &'a [User],
    len: usize,
    place: u64,
}

impl<'a> Request<'a> {
    /// A slot, if it is this request's turn and there is room.
    pub fn poll(&self) -> Result<Option<Slot<'a>>> {
        let mut state = lock(&self.pool.state);
        if state.line.front() != Some(&self.place) {
            return Ok(None);
        }
        let len = self.len.next_multiple_of(PAGE);
        let find = |test: &dyn Fn(&Slab) -> bool| {
            state.slabs.iter().position(|slab| slab.free.has_room(len) && test(slab))
        };
        let room = self.pool.limit(&state).saturating_sub(state.size).min(SLAB);
        if let Some(slab) = state.ready_slab(len, self.users) {
            Ok(self.lend(&mut state, slab))
        } else if let Some(idle) = find(&|slab| slab.free.is_idle()) {
            let slab = state.slabs.remove(idle);
            let size = slab.block.span().len();
            self.prepare(state, size, |pinner, users| {
                pinner.register(&slab.block, users);
                Ok(slab.block)
            })
        } else if room >= len {
            state.size += room;
            self.prepare(state, room, move |pinner, users| {
                pinner.allocate(room, users).map(Arc::new)
            })
        } else if let Some(unpinned) = find(&|_| true) {
            Ok(self.lend(&mut state, unpinned))
        } else if let Some(short) = state.slabs.iter().position(|slab| slab.free.is_idle())
            && state.slabs.iter().all(|slab| slab.block.span().len() < len)
        {
            // Only short replacements are left of slabs that were set aside. Make room.
            let slab = state.slabs.remove(short);
            state.size -= slab.block.span().len();
            drop(state);
            Ok(None)
        } else if state.set_aside > 0 && state.lent == state.set_aside {
            Err(Error::Stalled { what: "the pinned pool" })
        } else {
            Ok(None)
        }
    }

    /// Readies a slab outside the lock and the line, since pinning takes milliseconds.
    fn prepare(
        &self,
        mut state: MutexGuard<'_, State>,
        size: usize,
        make: impl FnOnce(&Pinner, &[User]) -> Result<Arc<Block>> + Send + 'static,
    ) -> Result<Option<Slot<'a>>> {
        state.line.pop_front();
        state.lent += size;
        drop(state);
        let block = self.pin_in_time(size, make)?;
        let mut state = lock(&self.pool.state);
        state.lent -= size;
        let block = block.inspect_err(|_| state.size -= size)?;
        state.slabs.push(Slab { block, free: FreeList::new(size) });
        let last = state.slabs.len() - 1;
        Ok(self.lend(&mut state, last))
    }

    /// The outer error is a timeout. The slab's bytes are then set aside until the device answers.
    fn pin_in_time(
        &self,
        size: usize,
        make: impl FnOnce(&Pinner, &[User]) -> Result<Arc<Block>> + Send + 'static,
    ) -> Result<Result<Arc<Block>>> {
        let Pool { pinner, timeout, state, .. } = self.pool;
        let can_time_out = !self.users.is_empty() && self.users.iter().all(User::outlasts_work);
        let after = timeout.filter(|_| can_time_out).map(|time| time.saturating_add(GRACE));
        let Some((after, inside)) = after.zip(Inside::ask()) else {
            return Ok(make(pinner, self.users));
        };
        let (pinner, users, books) = (pinner.clone(), self.users.to_vec(), Arc::downgrade(state));
        let returned = move || {
            let Some(books) = books.upgrade() else { return };
            let state = &mut *lock(&books);
            for bytes in [&mut state.size, &mut state.lent, &mut state.set_aside] {
                *bytes -= size;
            }
        };
        let abandoned = || lock(state).set_aside += size;
        errand::run(inside, after, move || make(&pinner, &users), abandoned, returned).ok_or_else(
            || {
                let devices: Vec<_> =
                    self.users.iter().map(|user| user.info().to_string()).collect();
                Error::TimedOut { operation: "pinning", device: devices.join(" or "), after }
            },
        )
    }

    fn lend(&self, state: &mut State, slab: usize) -> Option<Slot<'a>> {
        self.pool.lend(state, slab, self.len, self.account)
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        lock(&self.pool.state).line.retain(|&place| place != self.place);
    }
}

/// Part of one slab, lent until it drops.
pub struct Slot<'a> {
    pool: &'a Pool,
    account: &'a Account,
    block: Arc<Block>,
    range: Range<usize>,
    len: usize,
}

impl Slot<'_> {
    pub fn span(&self) -> Span<'_> {
        self.block.span().part(self.range.start, self.len)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        let len = self.range.len();
        state.lent -= len;
        self.account.lent.fetch_sub(len, Relaxed);
        if self.account.set_aside.load(Relaxed) {
            state.set_aside -= len;
        }
        let own = |slab: &Slab| Arc::ptr_eq(&slab.block, &self.block);
        let Some(at) = state.slabs.iter().position(own) else { return };
        state.slabs[at].free.give(self.range.clone());
        // Shrink back once slots that were set aside have returned. `self.block` then frees the
        // slab, outside the lock.
        if state.size > self.pool.limit(&state) && state.slabs[at].free.is_idle() {
            state.slabs.remove(at);
            state.size -= self.block.span().len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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

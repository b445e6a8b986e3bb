//! Arenas: parts of the pool's budget that are lent for a long time.
//!
//! A slot from a slab must come back soon, because other transfers queue for it. A borrower that
//! holds memory for as long as it likes takes an arena instead. It maps that much ordinary memory
//! itself, and the pool keeps fewer slabs until the arena is dropped.

use std::sync::{Arc, Mutex, MutexGuard};

use super::{Pool, State};
use crate::base::sync::lock;
use crate::base::units::{MIB, PAGE};

/// The right to pin [`len`](Self::len) bytes. Dropping it returns them to the pool's budget.
pub struct Arena {
    pool: Arc<Mutex<State>>,
    len: usize,
}

impl Pool {
    /// Lends at most `wanted` bytes, and possibly none. All arenas together get at most half the
    /// budget. One arena gets at most half of that, unless this would leave it less than 1 MiB.
    pub fn lend_arena(&self, wanted: usize) -> Arena {
        let (state, total) = (lock(&self.state), self.budget / 2);
        let len = wanted.min((total / 2).max(MIB)).min(total - state.in_arenas) / PAGE * PAGE;
        self.lend_as_arena(state, len)
    }

    /// Lends all of `len` or nothing. It is at most a quarter of the budget, and leaves an eighth for
    /// later borrowers that cannot do without.
    pub fn lend_whole_arena(&self, len: usize) -> Option<Arena> {
        let state = lock(&self.state);
        let fits = self.could_lend_whole_arena(len) && state.in_arenas + len <= self.budget / 8 * 3;
        fits.then(|| self.lend_as_arena(state, len))
    }

    /// Whether it would lend that much if nothing else were lent.
    pub fn could_lend_whole_arena(&self, len: usize) -> bool {
        len <= self.budget / 4
    }

    fn lend_as_arena(&self, mut state: MutexGuard<'_, State>, len: usize) -> Arena {
        state.in_arenas += len;
        // Idle slabs over the new limit are freed now, and busy ones when their last slot returns.
        let mut freed = Vec::new();
        while state.size > self.limit(&state)
            && let Some(idle) = state.slabs.iter().position(|slab| slab.free.is_idle())
        {
            freed.push(state.remove(idle));
        }
        // Freeing a slab calls its driver, which must not happen under the lock.
        drop(state);
        Arena { pool: self.state.clone(), len }
    }
}

impl Arena {
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        lock(&self.pool).in_arenas -= self.len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::pool::Account;

    #[test]
    fn arenas_displace_slabs_take_at_most_half_the_budget_and_return_it() {
        let (pool, account) = (Pool::new(8 * MIB, None), Account::default());
        let slab_bytes = || {
            drop(pool.request(PAGE, &[], &account).poll().unwrap().unwrap());
            pool.usage().0
        };
        assert_eq!(slab_bytes(), 8 * MIB);
        let arenas = [(); 3].map(|()| pool.lend_arena(usize::MAX));
        assert_eq!(arenas.each_ref().map(Arena::len), [2 * MIB, 2 * MIB, 0]);
        assert_eq!(slab_bytes(), 4 * MIB);
        drop(arenas);
        assert_eq!(pool.lend_arena(MIB + 1).len(), MIB);
    }

    #[test]
    fn whole_arenas_leave_room_for_a_borrower_that_comes_later() {
        let pool = Pool::new(8 * MIB, None);
        let arenas = [3, 2, 2, 1, 1].map(|mebibytes| pool.lend_whole_arena(mebibytes * MIB));
        assert_eq!(arenas.each_ref().map(Option::is_some), [false, true, false, true, false]);
        assert_eq!(pool.lend_arena(usize::MAX).len(), MIB);
    }
}

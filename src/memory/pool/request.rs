//! Waits for a slot, and grows the pool or pins a slab for more devices when that is needed.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Duration;

use itertools::Itertools;

use super::free_list::FreeList;
use super::{Account, Pool, SLAB, Slab, Slot, State};
use crate::base::error::{Error, Result};
use crate::base::exit::Stage;
use crate::base::sync::{lock, unique_id};
use crate::base::units::PAGE;
use crate::base::worker::Worker;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::{PinTarget, Pinner, Purpose};

/// Pinning gets this on top of the engine's timeout, since a driver may first have to start up.
const GRACE: Duration = Duration::from_secs(5);

/// A place in the queue for slots. Dropping it leaves the queue.
pub struct SlotRequest<'a> {
    pool: &'a Pool,
    account: &'a Account,
    targets: &'a [PinTarget],
    len: usize,
    id: u64,
}

impl Pool {
    pub fn request<'a>(
        &'a self,
        len: usize,
        targets: &'a [PinTarget],
        account: &'a Account,
    ) -> SlotRequest<'a> {
        assert!(0 < len && len <= self.max_slot_len());
        let id = unique_id();
        lock(&self.state).waiting.push_back(id);
        SlotRequest { pool: self, account, targets, len, id }
    }
}

impl<'a> SlotRequest<'a> {
    /// A slot, if this request is the first in the queue and there is room.
    pub fn poll(&self) -> Result<Option<Slot<'a>>> {
        let mut state = lock(&self.pool.state);
        if state.waiting.front() != Some(&self.id) {
            return Ok(None);
        }
        let len = self.len.next_multiple_of(PAGE);
        let find = |test: &dyn Fn(&Slab) -> bool| state.slabs.iter().position(test);
        let room = self.pool.limit(&state).saturating_sub(state.size).min(SLAB);
        let discard = |mut state: MutexGuard<'_, State>, index| {
            let slab = state.remove(index);
            drop((state, slab));
            self.poll()
        };
        if let Some(lost) = find(&|slab| slab.block.has_lost_a_context()) {
            discard(state, lost)
        } else if let Some(ready) = state.ready_slab(len, self.targets) {
            Ok(self.pool.lend(&mut state, ready, self.len, self.account))
        } else if let Some(idle) = find(&|slab| slab.free.is_idle() && slab.free.has_room(len)) {
            let slab = state.slabs.remove(idle);
            self.pin_slab(state, slab.block.span().len(), |pinner, targets| {
                pinner.extend(slab.block, targets)
            })
        } else if room >= len {
            state.size += room;
            self.pin_slab(state, room, move |pinner, targets| {
                pinner.allocate(room, targets, Purpose::Slab).map(Arc::new)
            })
        } else if let Some(unpinned) = find(&|slab| slab.free.has_room(len)) {
            Ok(self.pool.lend(&mut state, unpinned, self.len, self.account))
        } else if let Some(short) = find(&|slab| slab.free.is_idle())
            && state.slabs.iter().all(|slab| slab.block.span().len() < len)
        {
            // All slabs are short ones that replaced slots which were set aside.
            discard(state, short)
        } else if state.set_aside > 0 && state.lent == state.set_aside {
            Err(Error::Stalled { what: "the pinned pool" })
        } else {
            Ok(None)
        }
    }

    /// Runs `pin` outside the lock and lets other requests pass, since it takes milliseconds.
    fn pin_slab(
        &self,
        mut state: MutexGuard<'_, State>,
        size: usize,
        pin: impl FnOnce(&Pinner, &[PinTarget]) -> Result<Arc<Block>> + Send + 'static,
    ) -> Result<Option<Slot<'a>>> {
        state.waiting.pop_front();
        state.lent += size;
        drop(state);
        let abandoned = Arc::new(OnceLock::new());
        let block = self.pin_in_time(abandoned.clone(), pin);

        let mut state = lock(&self.pool.state);
        if let Err(error @ Error::TimedOut { .. }) = block {
            state.set_aside += size;
            drop(state);
            abandoned.get_or_init(|| Abandoned { pool: Arc::downgrade(&self.pool.state), size });
            return Err(error);
        }
        state.lent -= size;
        let block = block.inspect_err(|_| state.size -= size)?;
        state.slabs.push(Slab { block, free: FreeList::new(size) });
        state.waiting.push_front(self.id);
        let last = state.slabs.len() - 1;
        Ok(self.pool.lend(&mut state, last, self.len, self.account))
    }

    /// Pinning blocks inside the driver, so it runs on a thread that can be abandoned.
    fn pin_in_time(
        &self,
        abandoned: Arc<OnceLock<Abandoned>>,
        pin: impl FnOnce(&Pinner, &[PinTarget]) -> Result<Arc<Block>> + Send + 'static,
    ) -> Result<Arc<Block>> {
        // An app may destroy its CUDA context once its transfer has ended, under an abandoned thread.
        let can_abandon =
            !self.targets.is_empty() && self.targets.iter().all(|target| target.opencl().is_some());
        let Some(timeout) =
            self.pool.timeout.filter(|_| can_abandon && !Stage::Halted.is_reached())
        else {
            return pin(&self.pool.pinner, self.targets);
        };
        let (pinner, targets, after) =
            (self.pool.pinner.clone(), self.targets.to_vec(), timeout.saturating_add(GRACE));
        let worker = Worker::spawn("clferry-pin", after, move || {
            let _abandoned = abandoned;
            pin(&pinner, &targets)
        })?;
        worker.wait(|| {
            let contexts = self.targets.iter().filter_map(PinTarget::opencl);
            Error::TimedOut {
                operation: "pinning",
                device: contexts.map(|context| context.info().to_string()).dedup().join(" or "),
                after,
            }
        })
    }
}

impl Drop for SlotRequest<'_> {
    fn drop(&mut self) {
        lock(&self.pool.state).waiting.retain(|&id| id != self.id);
    }
}

/// A slab whose pinning timed out. It stays set aside until the driver answers and this drops.
struct Abandoned {
    pool: Weak<Mutex<State>>,
    size: usize,
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            let state = &mut *lock(&pool);
            for bytes in [&mut state.size, &mut state.lent, &mut state.set_aside] {
                *bytes -= self.size;
            }
        }
    }
}

//! The scheduler's books: which jobs wait, which may run, and what each leaves behind.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::job::{Class, Job, Spec, Work};
use crate::error::{Error, Result};
use crate::plan::order::{Order, Ticket};
use crate::route::Task;
use crate::storage::Access;

/// What an engine has done, from [`Engine::counters`](crate::Engine::counters).
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Work that has been submitted and has not ended.
    pub pending: usize,
    /// Work that has succeeded.
    pub completed: u64,
    /// Work that has failed, timed out or been cancelled.
    pub failed: u64,
    /// The bytes that successful transfers moved.
    pub bytes_moved: u64,
    /// The size of the staging pool.
    pub pool_bytes: usize,
    /// The part of the pool that transfers hold now.
    pub pool_bytes_in_use: usize,
}

/// Up to this many, idle classes stay on the books, since the next copy is likely to be of one.
const KEPT_CLASSES: usize = 64;

#[derive(Default)]
pub struct Board {
    order: Order,
    /// Behind conflicting work.
    blocked: FxHashMap<Ticket, Arc<Job>>,
    classes: FxHashMap<Class, Places>,
    /// Admitted, and to be polled.
    pub running: Vec<Arc<Job>>,
    pub counters: Counters,
}

#[derive(Default)]
struct Places {
    taken: usize,
    line: VecDeque<Arc<Job>>,
}

impl Board {
    pub fn add(&mut self, spec: Spec, task: Arc<Task>, work: Option<Work>) -> Arc<Job> {
        let (ticket, free) =
            self.order.add(spec.accesses.iter().map(Access::touch), spec.class == Class::Held);
        let job = Arc::new(Job::new(spec, task, work, ticket));
        self.counters.pending += 1;
        if free {
            self.line_up(job.clone());
        } else {
            self.blocked.insert(ticket, job.clone());
        }
        job
    }

    /// Those that wait, and those that are to be polled.
    pub fn jobs(&self) -> Vec<Arc<Job>> {
        let lined_up = self.classes.values().flat_map(|places| &places.line);
        self.blocked.values().chain(lined_up).chain(&self.running).cloned().collect()
    }

    fn line_up(&mut self, job: Arc<Job>) {
        let places = self.classes.entry(job.spec.class).or_default();
        if places.taken == job.spec.class.places() {
            return places.line.push_back(job);
        }
        places.taken += 1;
        job.admit();
        if job.spec.class != Class::Held {
            self.running.push(job);
        }
    }

    /// Whether a failure with `error` must make the job's destination unreadable. A cancel or a
    /// refusal that wrote nothing need not, unless later work is already counting on the new bytes.
    pub fn spoils(&self, job: &Job, error: &Error) -> bool {
        !matches!(error, Error::Cancelled | Error::RouteUnavailable { .. })
            || job.task.has_written()
            || self.order.is_awaited_as_writer(job.ticket)
    }

    /// Takes an admitted job out of the order, and says whether that let others run.
    pub fn retire(&mut self, job: &Job, outcome: &Result<()>, spoils: bool) -> bool {
        // A fence's copy is a job of its own.
        let counted = !matches!(job.spec.class, Class::Fence | Class::Held);
        self.record(&job.spec.accesses, outcome, spoils, counted.then_some(job.spec.bytes));

        self.running.retain(|running| running.ticket != job.ticket);
        let (before, crowded) = (self.running.len(), self.classes.len() > KEPT_CLASSES);

        if let Some(places) = self.classes.get_mut(&job.spec.class) {
            places.taken -= 1;
            match places.line.pop_front() {
                Some(next) => self.line_up(next),
                None if places.taken > 0 => {}
                None if crowded => self.classes.retain(|_, places| places.taken > 0),
                None => places.line.shrink_to_fit(),
            }
        }
        self.leave_order(job.ticket, &job.spec.accesses);
        self.running.len() > before
    }

    /// Whether nothing else uses its root, and its bytes are sound.
    pub fn is_clear(&self, access: &Access) -> bool {
        let root = &access.root;
        !self.order.is_in_use(root.id) && !root.is_stuck() && access.check().is_ok()
    }

    /// A place for work with no job, if the way is clear.
    pub fn add_inline(&mut self, access: &Access) -> Option<Ticket> {
        if !self.is_clear(access) {
            return None;
        }
        self.counters.pending += 1;
        Some(self.order.add(std::iter::once(access.touch()), false).0)
    }

    /// Says whether that let others run.
    pub fn retire_inline(&mut self, ticket: Ticket, access: Access, outcome: &Result<()>) -> bool {
        let (before, bytes, accesses) = (self.running.len(), access.bytes.len(), [access]);
        self.record(&accesses, outcome, true, Some(bytes));
        self.leave_order(ticket, &accesses);
        self.running.len() > before
    }

    /// `bytes` is `None` for work that is not counted.
    fn record(
        &mut self,
        accesses: &[Access],
        outcome: &Result<()>,
        spoils: bool,
        bytes: Option<usize>,
    ) {
        match outcome {
            Ok(()) => accesses.iter().for_each(Access::heal),
            Err(error) => accesses.iter().filter(|_| spoils).for_each(|access| access.spoil(error)),
        }
        match (outcome, bytes) {
            (_, None) => {}
            (Ok(()), Some(bytes)) => {
                self.counters.completed += 1;
                self.counters.bytes_moved += bytes as u64;
            }
            (Err(_), _) => self.counters.failed += 1,
        }
        self.counters.pending -= 1;
    }

    fn leave_order(&mut self, ticket: Ticket, accesses: &[Access]) {
        for ticket in self.order.finish(ticket) {
            if let Some(freed) = self.blocked.remove(&ticket) {
                self.line_up(freed);
            }
        }
        let apps = accesses.iter().map(|access| &access.root).filter(|root| root.is_an_apps);
        apps.filter(|root| !self.order.is_in_use(root.id)).for_each(|root| root.forget_damage());
    }
}

//! Knows whether a range of addresses still has the pages that it had when its watch began.
//!
//! A thread that unmaps watched memory waits until the watcher's thread has read the change, and may hold any
//! lock meanwhile: the driver's, `malloc`'s or ours. So the watcher's thread takes no lock and allocates
//! nothing. It only marks slots in a fixed table.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;

use clferry::untyped::layer::mappings;
use clferry::untyped::layer::summary::Refusal;
use rangemap::RangeSet;

use super::host_range::{Hull, common_part, overlap, pages_of};
use super::userfaultfd::{Change, Userfaultfd};
use super::{MAX_PINS, background};

static USERFAULTFD: OnceLock<Result<Userfaultfd, Refusal>> = OnceLock::new();
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// Half of them are for pins that have been retired, and wait for their last commands.
static SLOTS: [Slot; 2 * MAX_PINS] = [const { Slot::free() }; 2 * MAX_PINS];

/// Goes up before a change is read, which lets the thread that made it go on, and again once it is marked.
static READS: AtomicU64 = AtomicU64::new(0);

/// All pages that have been discarded while they were registered.
static DISCARDED: Hull = Hull::empty();

/// All pages that have been watched.
static WATCHED: Hull = Hull::empty();

struct Slot {
    is_taken: AtomicBool,
    start: AtomicUsize,
    end: AtomicUsize,
    is_stale: AtomicBool,
}

impl Slot {
    const fn free() -> Self {
        Self {
            is_taken: AtomicBool::new(false),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            is_stale: AtomicBool::new(false),
        }
    }
}

/// Whether there can be any pins. A forked child has pages of its own, no registration and none of our threads.
pub fn has_started() -> bool {
    HAS_STARTED.load(SeqCst)
}

/// Whether a pin can lie in the same pages as any of these bytes.
pub fn may_watch(bytes: &Range<usize>) -> bool {
    !bytes.is_empty() && overlap(bytes, &WATCHED.get()) && has_started()
}

/// A forked child must leave the pins' locks alone, since a thread of its parent may have held them.
pub fn is_forked() -> bool {
    !has_started() && matches!(USERFAULTFD.get(), Some(Ok(_)))
}

/// A number that differs once any registered memory has changed.
pub fn changes() -> u64 {
    READS.load(SeqCst)
}

/// Waits until every change whose system call has returned is marked.
pub fn catch_up() {
    let reads = READS.load(SeqCst);
    while reads % 2 == 1 && READS.load(SeqCst) == reads {
        thread::yield_now();
    }
}

fn start() -> Result<Userfaultfd, Refusal> {
    extern "C" fn in_child() {
        // The descriptor acts on the parent's memory.
        if HAS_STARTED.swap(false, SeqCst)
            && let Some(Ok(userfaultfd)) = USERFAULTFD.get()
        {
            // SAFETY: the child never uses or drops it.
            unsafe { libc::close(userfaultfd.raw()) };
        }
    }
    let userfaultfd = Userfaultfd::open()?;
    if !userfaultfd.tells_registered_memory_from_other() {
        return Err(Refusal::OldKernel);
    }
    let run = || {
        HAS_STARTED.store(true, SeqCst);
        if let Ok(userfaultfd) = USERFAULTFD.wait() {
            mark_changes(userfaultfd);
        }
    };
    if !(background::start() && background::spawn("clferry-watcher", run).is_some()) {
        return Err(Refusal::Forbidden);
    }
    // A thread allocates as it starts, so nothing may be registered until then.
    while !has_started() {
        thread::yield_now();
    }
    // SAFETY: the handler stores to a static and closes a descriptor, which is allowed after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Ok(userfaultfd)
}

/// Returns only if the program closes the descriptor, which ends all registrations.
fn mark_changes(userfaultfd: &Userfaultfd) {
    let mut is_open = true;
    while is_open {
        userfaultfd.wait_for_change();
        READS.fetch_add(1, SeqCst);
        match userfaultfd.read_change() {
            Ok(None) => {}
            Ok(Some(Change::Unmapped(pages))) => mark(&pages),
            Ok(Some(Change::Moved(places))) => places.iter().for_each(mark),
            Ok(Some(Change::Discarding(pages))) => {
                DISCARDED.add(&pages);
                mark(&pages);
            }
            Err(_) => {
                mark(&(0..usize::MAX));
                is_open = false;
            }
        }
        READS.fetch_add(1, SeqCst);
    }
}

fn mark(changed: &Range<usize>) {
    for slot in &SLOTS {
        if overlap(changed, &(slot.start.load(SeqCst)..slot.end.load(SeqCst))) {
            slot.is_stale.store(true, SeqCst);
            background::wake();
        }
    }
}

/// The watch over one range.
pub struct Watch {
    userfaultfd: &'static Userfaultfd,
    slot: &'static Slot,
    /// The range's pages, with one part for each mapping.
    parts: Vec<Range<usize>>,
    /// Pages that an earlier `madvise` might not have discarded yet, although it has been reported.
    doubtful: RangeSet<usize>,
}

impl Watch {
    /// It is `None` if no slot is free, or another thread has changed the mappings just then.
    pub fn begin(bytes: &Range<usize>) -> Result<Option<Self>, Refusal> {
        let userfaultfd = USERFAULTFD.get_or_init(start).as_ref().map_err(|refusal| *refusal)?;
        if userfaultfd.has_a_rival() {
            return Err(Refusal::ProgramsUserfaultfd);
        }
        let pages = pages_of(bytes);
        // Whole mappings are registered. A part would become a mapping of its own, and the program's `mremap`
        // of the whole would then fail. They stay registered, since undoing it could split them too.
        let mappings = anonymous_mappings_under(&pages)?;
        if !mappings.iter().all(|mapping| userfaultfd.register(mapping)) {
            return Ok(None);
        }
        let Some(slot) = SLOTS.iter().find(|slot| !slot.is_taken.swap(true, SeqCst)) else {
            return Ok(None);
        };
        WATCHED.add(&pages);
        slot.is_stale.store(false, SeqCst);
        slot.start.store(pages.start, SeqCst);
        slot.end.store(pages.end, SeqCst);
        // Only what is seen from here on cannot have changed unnoticed.
        catch_up();
        let doubtful = common_part(&pages, &DISCARDED.get()).into_iter().collect();
        let parts = mappings.iter().filter_map(|mapping| common_part(mapping, &pages)).collect();
        let watch = Self { userfaultfd, slot, parts, doubtful };
        Ok(watch.verify(&pages).then_some(watch))
    }

    /// Whether any page is known to have changed.
    pub fn is_stale(&self) -> bool {
        self.slot.is_stale.load(SeqCst)
    }

    /// Says that the watch still holds, after asking the kernel about those of its pages that are in `pages`.
    /// That finds a change which another thread is still in the middle of.
    pub fn verify(&self, pages: &Range<usize>) -> bool {
        let mut asked = self.parts.iter().filter_map(|part| common_part(part, pages));
        if !self.is_stale() && !asked.all(|part| self.userfaultfd.is_registered(&part)) {
            self.slot.is_stale.store(true, SeqCst);
        }
        catch_up();
        !self.is_stale()
    }

    /// Notes that a call moves bytes in each of these pages, so the program is past any `madvise` of them.
    pub fn confirm(&mut self, bytes: &Range<usize>) {
        if !self.doubtful.is_empty() {
            self.doubtful.remove(pages_of(bytes));
        }
    }

    /// Whether every change from now on will be reported.
    pub fn is_confirmed(&self) -> bool {
        self.doubtful.is_empty()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.slot.end.store(0, SeqCst);
        self.slot.is_taken.store(false, SeqCst);
    }
}

/// A file can shrink, and shared memory can be discarded by another process, with no word to us.
fn anonymous_mappings_under(pages: &Range<usize>) -> Result<Vec<Range<usize>>, Refusal> {
    let all =
        mappings::private_and_writable().take_while(|mapping| mapping.bytes.start < pages.end);
    let anonymous = all.filter(|mapping| mapping.is_anonymous).map(|mapping| mapping.bytes);
    let under: Vec<_> = anonymous.filter(|mapping| overlap(mapping, pages)).collect();
    let covered: RangeSet<usize> = under.iter().cloned().collect();
    match covered.gaps(pages).next() {
        None => Ok(under),
        Some(_) => Err(Refusal::NotAnonymous),
    }
}

//! What the layer counts, and how `clferry run` puts that into words.

use std::{env, fmt};

/// The variable that makes the layer take every call that it safely can, and pin every range that recurs.
pub const ALWAYS: &str = "CLFERRY_ALWAYS";
/// The variable that keeps it from printing.
pub const QUIET: &str = "CLFERRY_QUIET";
/// The variable that names the files of counters, one on each line. It is not for users.
pub const FILES: &str = "CLFERRY_RUN_COUNTERS";

/// Reads a switch as `CLFERRY_PEER` is read.
pub fn is_set(variable: &str) -> bool {
    let value = env::var(variable).unwrap_or_default();
    matches!(&*value.trim().to_lowercase(), "1" | "on" | "true" | "yes")
}

/// Why a call went to the driver.
#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Short,
    Pinned,
    InHostMemory,
    NotStarted,
    DriverAsQuick,
    NotBlocking,
    SharedQueue,
    Unpinning,
    Unusual,
    Failed,
}

/// The name in JSON and the words for each `Reason`, in its order.
pub const REASONS: [(&str, &str); 10] = [
    ("short", "they were under 2 MiB"),
    ("pinned", "their host memory was already pinned, mapped or the driver's own"),
    ("host-memory", "the device is a CPU, or the buffer lies in host memory"),
    (
        "not-started",
        "the program had not yet moved 64 MiB in long calls, or the driver was being timed",
    ),
    ("driver-as-quick", "the driver measured as quick at that size"),
    ("non-blocking", "they did not block, and a barrier would not have paid or been safe"),
    ("shared-queue", "another thread was using their queue, or could have been"),
    (
        "unpinning",
        "a pin that no longer fitted their memory could not end yet, so they used a copy",
    ),
    ("arguments", "their arguments were wrong or unusual"),
    ("failure", "clferry failed"),
];

/// Why a range that recurs was not pinned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    Forbidden,
    OldKernel,
    ProgramsUserfaultfd,
    NotAnonymous,
    Driver,
}

/// The name in JSON and the words for each `Refusal`, in its order.
pub const REFUSALS: [(&str, &str); 5] = [
    (
        "no-userfaultfd",
        "the kernel or a container refuses userfaultfd, without which a pin could outlive its memory",
    ),
    ("old-kernel", "this kernel's userfaultfd cannot write-protect, or is older than Linux 5.13"),
    (
        "own-userfaultfd",
        "the program has a userfaultfd of its own, which a pin could get in the way of",
    ),
    ("not-anonymous", "it is shared, read-only or part of a file"),
    ("driver", "the driver refused"),
];

/// Each pair is a number of calls and their bytes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Counters<T> {
    /// Those whose loader has loaded the layer.
    pub processes: T,
    pub taken: [T; 2],
    /// The time that the taken calls spent moving bytes.
    pub nanoseconds: T,
    /// Calls that went to the driver on memory that the layer had pinned.
    pub pinned: [T; 2],
    /// How often a range that recurs was not pinned.
    pub refusals: [T; REFUSALS.len()],
    pub passed: [[T; 2]; REASONS.len()],
    /// Writes of memory that had just been read from another context.
    pub relayed: [T; 2],
    /// How many ranges were relayed again and again, as a time loop does with its halos.
    pub halos: T,
}

impl<T> Counters<T> {
    /// Visits the counters in the order in which they lie in memory.
    pub fn map<U>(&self, mut change: impl FnMut(&T) -> U) -> Counters<U> {
        Counters {
            processes: change(&self.processes),
            taken: self.taken.each_ref().map(&mut change),
            nanoseconds: change(&self.nanoseconds),
            pinned: self.pinned.each_ref().map(&mut change),
            refusals: self.refusals.each_ref().map(&mut change),
            passed: self.passed.each_ref().map(|pair| pair.each_ref().map(&mut change)),
            relayed: self.relayed.each_ref().map(&mut change),
            halos: change(&self.halos),
        }
    }
}

impl Counters<u64> {
    pub fn gb_per_s(&self) -> Option<f64> {
        (self.nanoseconds > 0).then(|| self.taken[1] as f64 / self.nanoseconds as f64)
    }

    pub fn all_passed(&self) -> [u64; 2] {
        [0, 1].map(|part| self.passed.iter().map(|pair| pair[part]).sum())
    }
}

fn amount([calls, bytes]: [u64; 2]) -> String {
    let plural = if calls == 1 { "" } else { "s" };
    format!("{calls} call{plural} ({:.1} MiB)", bytes as f64 / f64::from(1 << 20))
}

impl fmt::Display for Counters<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "clferry: took {}", amount(self.taken))?;
        if let Some(speed) = self.gb_per_s() {
            write!(f, " at {speed:.1} GB/s")?;
        }
        write!(f, ", pinned the memory of {}", amount(self.pinned))?;
        write!(f, ", and passed {} on to the driver.", amount(self.all_passed()))?;
        for (&pair, (_, why)) in self.passed.iter().zip(REASONS).filter(|(pair, _)| pair[0] > 0) {
            write!(f, "\n  {}: {why}", amount(pair))?;
        }
        for (_, (_, why)) in self.refusals.iter().zip(REFUSALS).filter(|(count, _)| **count > 0) {
            write!(f, "\nclferry: memory that recurs was not pinned, because {why}.")?;
        }
        if self.relayed[0] > 0 {
            let advice = if self.halos > 0 {
                "The same ranges do so at every step, which suits an exchange (clferry_exchange_create): \
                 it overlaps the reads with the writes, and goes peer to peer where the hardware can."
            } else {
                "If the program only passes it on, clferry_copy would do better than the read and the write."
            };
            let relayed = amount(self.relayed);
            write!(
                f,
                "\nclferry: {relayed} wrote memory that had just been read from another context. {advice}"
            )?;
        }
        Ok(())
    }
}

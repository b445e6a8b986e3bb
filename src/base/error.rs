//! The library's one error type.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// The result of any fallible call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a transfer failed.
///
/// An error that a submitting call returns has changed nothing. An error that a
/// [`Transfer`](crate::Transfer) ends with leaves the source as it was and the destination range
/// unreadable ([`Error::Damaged`]) until it is written again.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The OpenCL loader library is not installed.
    #[error("no OpenCL loader was found. Install one, and a driver:\n{INSTALL_ADVICE}")]
    NoLoader,

    /// There is a loader, but no driver offers a device.
    #[error("no OpenCL driver offers a device. Install one:\n{INSTALL_ADVICE}")]
    NoDriver,

    /// A selector matches no device.
    #[error("no device matches '{selector}'. The devices are:{}", list(candidates))]
    #[non_exhaustive]
    UnknownDevice { selector: String, candidates: Vec<String> },

    /// A selector matches several devices.
    #[error("'{selector}' matches several devices. Name one by its index:{}", list(candidates))]
    #[non_exhaustive]
    AmbiguousDevice { selector: String, candidates: Vec<String> },

    /// A range is reversed or ends past its buffer. It counts what the call counts: elements in
    /// a typed buffer, and bytes in an app's raw handles.
    #[error("{subject}range {start}..{end} does not lie within a buffer of {len} {unit}")]
    #[non_exhaustive]
    OutOfBounds {
        start: usize,
        end: usize,
        len: usize,
        #[doc(hidden)]
        unit: &'static str,
        #[doc(hidden)]
        subject: String,
    },

    /// An offset or a size does not fit in `usize`.
    #[error("{subject}{left} {operator} {right} overflows the address space")]
    #[non_exhaustive]
    Overflow {
        left: usize,
        operator: char,
        right: usize,
        #[doc(hidden)]
        subject: String,
    },

    /// The two ends of a copy hold different numbers of elements.
    #[error("the source has {src} elements but the destination has {dst}")]
    #[non_exhaustive]
    LengthMismatch { src: usize, dst: usize },

    /// One transfer would write bytes that it also reads, or write them twice.
    #[error("{subject} overlap: they are bytes {first:?} and {second:?} of the same memory")]
    #[non_exhaustive]
    Overlap {
        first: Range<usize>,
        second: Range<usize>,
        #[doc(hidden)]
        subject: String,
    },

    /// A buffer or device was made by another engine.
    #[error("this belongs to engine {owner}, but was given to engine {engine}")]
    #[non_exhaustive]
    WrongEngine { owner: u64, engine: u64 },

    /// An app's raw handle cannot be used, or its event has failed. `code` is the one that OpenCL would give.
    #[error("{subject}{problem} ({})", cl3::error_codes::error_text(*code))]
    #[non_exhaustive]
    BadHandle {
        code: i32,
        problem: &'static str,
        #[doc(hidden)]
        subject: String,
    },

    /// An allocation is larger than the device allows.
    #[error("{bytes} bytes is more than the {limit} that {device} can allocate at once")]
    #[non_exhaustive]
    TooLarge { bytes: usize, limit: u64, device: String },

    /// The host refused an allocation.
    #[error("the host cannot allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfHostMemory { bytes: usize },

    /// A stated limit of the library was passed.
    #[error("{count} {what} is past the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, count: usize, limit: usize },

    /// An argument or setting makes no sense, or cannot be met on this system; the text says why.
    #[error("{0}")]
    Invalid(String),

    /// The forced route cannot serve this copy.
    #[error("route '{route}' was forced but cannot apply: {reason}")]
    #[non_exhaustive]
    RouteUnavailable { route: &'static str, reason: &'static str },

    /// A driver call, or the command that it enqueued, failed.
    #[error("{operation} failed on {device}: {call} gave {name} ({code}). {}", remedy(name))]
    #[non_exhaustive]
    Driver { operation: &'static str, device: String, call: &'static str, code: i32, name: String },

    /// A device left a command unanswered for the engine's whole timeout.
    #[error(
        "{operation} made no progress on {device} for {after:?}. \
         Check the device, or raise the engine's timeout"
    )]
    #[non_exhaustive]
    TimedOut { operation: &'static str, device: String, after: Duration },

    /// Memory that this work needs is still held by a command that timed out.
    #[error("{what} is still held by a command that timed out. Check the device")]
    #[non_exhaustive]
    Stalled { what: &'static str },

    /// [`Transfer::cancel`](crate::Transfer::cancel) stopped the work.
    #[error("the transfer was cancelled")]
    Cancelled,

    /// A compressed chunk failed its checks.
    #[error(
        "compressed bytes were damaged on their way. Check the devices, their drivers and the network"
    )]
    Corrupted,

    /// The work would read bytes that a failed or cancelled transfer was to write.
    #[error("bytes {bytes:?} cannot be read until they are written again, because: {cause}")]
    #[non_exhaustive]
    Damaged { bytes: Range<usize>, cause: Arc<Error> },

    /// Waiting for these bytes could never end, because the caller itself holds them.
    #[error("bytes {bytes:?} are in use by {holder}")]
    #[non_exhaustive]
    InUse { bytes: Range<usize>, holder: &'static str },

    /// A message and the receive that it matched differ in length. Nothing was written.
    #[error("a message of {sent} bytes met a receive of {expected}")]
    #[non_exhaustive]
    MessageLength { sent: usize, expected: usize },

    /// The other end of a message failed, or closed its communicator.
    #[error("rank {rank} could not do its part: {reason}")]
    #[non_exhaustive]
    Remote { rank: i32, reason: String },

    /// This process is a fork of one that had made an engine. Drivers do not survive a fork.
    #[error(
        "this process was forked after its parent had made an engine, and OpenCL does not survive a fork. Start a new program instead, or fork before the first OpenCL call"
    )]
    Forked,

    /// A closure of the caller's returned this error.
    #[error("the caller's closure failed: {0}")]
    Closure(Arc<dyn std::error::Error + Send + Sync>),

    /// Code that ran as part of the work panicked with this message.
    #[error("panic: {0}")]
    Panic(String),
}

/// What a closure of the caller's may fail with.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) const SOURCE: &str = "source";
pub(crate) const DESTINATION: &str = "destination";
/// The names of a copy's ends, in the order in which arrays of two ends hold them.
pub(crate) const ENDS: [&str; 2] = [SOURCE, DESTINATION];

/// Adds to an error what the layer that raised it could not know.
pub(crate) trait About {
    /// Names the argument at fault, such as "source" or "piece 3".
    fn about(self, argument: impl std::fmt::Display) -> Self;
    /// Says that the call counts in bytes.
    fn in_bytes(self) -> Self;
}

impl About for Error {
    #[cold]
    fn about(mut self, argument: impl std::fmt::Display) -> Self {
        if let Self::OutOfBounds { subject, .. }
        | Self::Overflow { subject, .. }
        | Self::BadHandle { subject, .. }
        | Self::Invalid(subject) = &mut self
        {
            *subject = format!("{argument}: {subject}");
        }
        self
    }

    #[cold]
    fn in_bytes(mut self) -> Self {
        if let Self::OutOfBounds { unit, .. } = &mut self {
            *unit = "bytes";
        }
        self
    }
}

impl<T> About for Result<T> {
    #[inline]
    fn about(self, argument: impl std::fmt::Display) -> Self {
        self.map_err(|error| error.about(argument))
    }

    #[inline]
    fn in_bytes(self) -> Self {
        self.map_err(Error::in_bytes)
    }
}

impl Error {
    /// Whether a device had no room for a buffer. Drivers differ in the code that they give.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        use cl3::error_codes::{
            CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY,
            CL_OUT_OF_RESOURCES,
        };
        matches!(
            self,
            Self::Driver {
                code: CL_INVALID_BUFFER_SIZE
                    | CL_MEM_OBJECT_ALLOCATION_FAILURE
                    | CL_OUT_OF_HOST_MEMORY
                    | CL_OUT_OF_RESOURCES,
                ..
            }
        )
    }

    pub(crate) fn out_of_bounds(Range { start, end }: Range<usize>, len: usize) -> Self {
        Self::OutOfBounds { start, end, len, unit: "elements", subject: String::new() }
    }

    pub(crate) fn overflow(left: usize, operator: char, right: usize) -> Self {
        Self::Overflow { left, operator, right, subject: String::new() }
    }

    pub(crate) fn source_overlaps(first: Range<usize>, second: Range<usize>) -> Self {
        Self::Overlap { first, second, subject: "the source and the destination".into() }
    }

    pub(crate) fn bad_handle(code: i32, problem: &'static str) -> Self {
        Self::BadHandle { code, problem, subject: String::new() }
    }

    /// Logs a failure to release something, which no caller could act on. A forked child stays
    /// quiet, since what it would release belongs to its parent.
    pub(crate) fn log_cleanup(self, what: &'static str) {
        if !matches!(self, Self::Forked) {
            log::warn!("{}", self.during(what));
        }
    }

    /// Names the user's operation in an error that a lower layer raised without knowing it.
    pub(crate) fn during(mut self, what: &'static str) -> Self {
        if let Self::Driver { operation, .. } = &mut self {
            *operation = what;
        }
        self
    }

    pub(crate) fn from_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::Panic(text.unwrap_or("no message").to_owned())
    }
}

const INSTALL_ADVICE: &str = "  \
  Debian, Ubuntu: apt install ocl-icd-libopencl1 pocl-opencl-icd
  Fedora:         dnf install ocl-icd pocl
  Arch:           pacman -S ocl-icd pocl
  Windows:        the graphics driver from NVIDIA, AMD or Intel holds both
PoCL runs on the CPU. For a GPU, add its vendor's OpenCL driver.";

fn list(candidates: &[String]) -> String {
    candidates.iter().map(|line| format!("\n  {line}")).collect()
}

fn remedy(name: &str) -> &'static str {
    let memory = ["MEMORY", "RESOURCES", "ALLOCATION", "BUFFER_SIZE"];
    if memory.iter().any(|word| name.contains(word)) {
        "Free some memory, or use smaller buffers or a smaller pinned budget"
    } else {
        "Run `clferry check` to test the driver"
    }
}

//! Errors as OpenCL's codes, and warnings on standard error.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cl3::error_codes::{ClError, *};

use crate::base::error::{About, Error};

/// OpenCL's code for the error, and its text with lengths in bytes.
pub fn describe_error(error: Error) -> (i32, String) {
    (code(&error), error.in_bytes().to_string())
}

fn code(error: &Error) -> cl_int {
    match error {
        Error::BadHandle { code, .. } | Error::Driver { code: code @ ..0, .. } => *code,
        Error::Damaged { cause, .. } => code(cause),
        Error::Overlap { .. } => CL_MEM_COPY_OVERLAP,
        Error::OutOfBounds { .. }
        | Error::Overflow { .. }
        | Error::LengthMismatch { .. }
        | Error::MessageLength { .. }
        | Error::Limit { what: "pieces" | "blocks", .. }
        | Error::Invalid(_) => CL_INVALID_VALUE,
        Error::TooLarge { .. } => CL_INVALID_BUFFER_SIZE,
        Error::RouteUnavailable { .. } | Error::InUse { .. } | Error::Forked => {
            CL_INVALID_OPERATION
        }
        Error::Closure(cause) if let Some(code) = cause.downcast_ref::<ClError>() => code.0,
        Error::NoLoader | Error::NoDriver => CL_DEVICE_NOT_FOUND,
        Error::OutOfHostMemory { .. } => CL_OUT_OF_HOST_MEMORY,
        _ => CL_OUT_OF_RESOURCES,
    }
}

pub fn print(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "clferry: {text}");
}

/// A C or Python program has no logger of its own to show our warnings.
pub fn log_to_stderr() {
    struct Stderr;
    impl log::Log for Stderr {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            print(record.args());
        }
        fn flush(&self) {}
    }
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

pub fn panics_as_errors<T>(call: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}

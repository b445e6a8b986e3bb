//! Small helpers for sharing state between threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

/// Locks past poisoning: no caller's code runs half-way through a change to what these guard.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that this process has never used, unlike an address or a driver's handle.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// As `Box::pin`, but a future is made where it will lie. Moving one copies all of its kilobytes.
pub fn box_pin<T>(make: impl FnOnce() -> T) -> Pin<Box<T>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

/// Runs a caller's code on a thread that may belong to someone else, who must not see it panic.
pub fn catch_panic(code: impl FnOnce()) {
    // Dropping the payload could panic again.
    let _ = catch_unwind(AssertUnwindSafe(code)).map_err(std::mem::forget);
}

/// For a future whose event wakes nobody, such as the end of a driver's command.
pub fn poll_again<T>(context: &Context<'_>) -> Poll<T> {
    context.waker().wake_by_ref();
    Poll::Pending
}

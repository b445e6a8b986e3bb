//! The handle to submitted work.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::exit;
use crate::schedule::{Job, Report, Scheduler};

/// A copy or a kernel that has been submitted.
///
/// The work owns its buffers and runs whether or not anyone asks after it; dropping or forgetting
/// the handle only detaches it. The handle is also a [`Future`], which needs no runtime.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
/// let transfer = engine.copy(&x, &y)?;
/// while transfer.wait_timeout(std::time::Duration::from_millis(100)).is_none() {
///     println!("{} bytes so far", transfer.bytes_done());
/// }
/// assert_eq!(transfer.wait()?.bytes, 64);
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// In any executor:
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
/// let moved = async { Ok::<_, clferry::Error>(engine.copy(&x, &y)?.await?.bytes) };
/// # let (mut moved, waker) = (std::pin::pin!(moved), std::task::Waker::noop());
/// # let bytes = loop {
/// #     let polled = moved.as_mut().poll(&mut std::task::Context::from_waker(waker));
/// #     if let std::task::Poll::Ready(bytes) = polled { break bytes? }
/// # };
/// # assert_eq!(bytes, 64);
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Transfer {
    pub(crate) job: Arc<Job>,
    pub(crate) scheduler: Arc<Scheduler>,
}

impl Transfer {
    /// Blocks until the work has ended. It can be called again, and gives the same answer.
    pub fn wait(&self) -> Result<Report> {
        loop {
            if let Some(outcome) = self.scheduler.wait(&self.job, None) {
                return outcome;
            }
        }
    }

    /// As [`wait`](Self::wait), but `None` if `timeout` passes first. The work then goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        self.scheduler.wait(&self.job, Instant::now().checked_add(timeout))
    }

    /// How the work ended, or `None` if it has not. It does not wait.
    pub fn try_wait(&self) -> Option<Result<Report>> {
        self.scheduler.drive_if_halted();
        self.glance()
    }

    /// As `try_wait`, for use inside other work: it drives nothing but this.
    pub(crate) fn glance(&self) -> Option<Result<Report>> {
        if self.job.is_admitted() {
            self.scheduler.drive(&self.job);
        }
        self.job.outcome()
    }

    /// Asks the work to stop after the chunks that are in flight, and returns at once.
    ///
    /// It then ends with [`Error::Cancelled`](crate::Error::Cancelled), unless it was too far along
    /// to stop. If it had begun to write, or later work was already waiting for it, its whole
    /// destination is unreadable until written again; otherwise the old contents stand.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let transfer = engine.copy(&x, &y)?;
    /// if transfer.try_wait().is_none() {
    ///     transfer.cancel();
    /// }
    /// assert!(matches!(transfer.wait(), Ok(_) | Err(clferry::Error::Cancelled)));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn cancel(&self) {
        self.scheduler.cancel(&self.job);
    }

    /// How many bytes have arrived. It only rises, a chunk at a time.
    pub fn bytes_done(&self) -> usize {
        self.job.task.bytes()
    }
}

impl Future for Transfer {
    type Output = Result<Report>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = self.try_wait().or_else(|| self.job.outcome_or_wake(context.waker()));
        outcome.map(Poll::Ready).unwrap_or_else(|| {
            self.scheduler.nudge(true);
            if exit::Stage::Halted.is_reached() {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("route", &self.job.route())
            .field("bytes", &self.job.spec.bytes)
            .field("outcome", &self.job.outcome())
            .finish()
    }
}

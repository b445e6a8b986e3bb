//! The handle to submitted work.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::base::error::Result;
use crate::base::exit;
use crate::route::task::Task;
use crate::schedule::{Job, Report, Scheduler};

/// A copy or a kernel that has been submitted.
///
/// The work owns its buffers and runs whether or not anyone waits for it; dropping or forgetting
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
        if crate::base::process::is_forked() {
            return self.wait_timeout(Duration::ZERO);
        }
        self.scheduler.drive_if_halted();
        self.poll_once()
    }

    /// Waits for a transfer of borrowed memory, even if something unwinds through the wait.
    pub(crate) fn wait_borrowed(self) -> Result<Report> {
        struct Borrowing(Transfer);
        impl Drop for Borrowing {
            fn drop(&mut self) {
                if !self.0.job.has_ended() {
                    self.0.cancel();
                    let _ = self.0.wait();
                }
            }
        }
        Borrowing(self).0.wait()
    }

    /// Drives this transfer as the work of another job, whose `task` takes on its progress, its route
    /// and its start. The transfer is cancelled once `should_cancel` holds.
    pub(crate) async fn drive_within(
        &self,
        task: &Task,
        should_cancel: impl Fn() -> bool,
    ) -> Result<()> {
        // The background thread leaves it to whoever drives the outer job.
        self.job.waiters.fetch_add(1, SeqCst);
        let report = poll_fn(|_| {
            if should_cancel() {
                self.cancel();
            }
            let steps = self.job.task.steps();
            let outcome = self.poll_once();
            if self.job.task.steps() != steps {
                task.step();
            }
            task.add_bytes(self.bytes_done() - task.bytes());
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        self.job.waiters.fetch_sub(1, SeqCst);
        // A cancelled job can have ended and still need a poll to leave the order.
        let report = report.inspect_err(|_| self.scheduler.wake(true))?;
        task.note_rerouted(self.job.spec.route, report.route);
        task.add_saved_bytes(report.bytes - report.link_bytes);
        task.late_start.get_or_init(|| self.job.submitted + report.queued);
        Ok(())
    }

    /// As `try_wait`, for use inside other work: it drives nothing but this.
    fn poll_once(&self) -> Option<Result<Report>> {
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
            self.scheduler.wake(true);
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

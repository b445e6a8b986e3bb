//! The handle to submitted work.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::base::error::Result;
use crate::route::app_queues::Commitment;
use crate::schedule::{Claim, Job, Report, Scheduler, Urgency};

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
    /// The claim of work with another rank, which ends when the caller hears how that work has.
    pub(crate) claim: Option<Arc<Claim>>,
}

impl Transfer {
    /// Blocks until the work has ended. It can be called again, and gives the same answer.
    pub fn wait(&self) -> Result<Report> {
        loop {
            if let Some(outcome) = self.wait_until(None) {
                return outcome;
            }
        }
    }

    /// As [`wait`](Self::wait), but `None` if `timeout` passes first. The work then goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    pub(crate) fn wait_until(&self, deadline: Option<Instant>) -> Option<Result<Report>> {
        self.scheduler.wait(&self.job, deadline).inspect(|_| self.release_claim())
    }

    fn release_claim(&self) {
        self.claim.iter().for_each(|claim| claim.release());
    }

    /// How the work ended, or `None` if it has not. It does not wait.
    pub fn try_wait(&self) -> Option<Result<Report>> {
        if crate::base::process::is_forked()
            || self.job.is_remote()
            || self.scheduler.relies_on_waiters()
        {
            return self.wait_timeout(Duration::ZERO);
        }
        self.scheduler.drive(&self.job);
        self.job.outcome()
    }

    /// Whether the work ends while the caller waits. It gives the app's earlier work `app_time` to end,
    /// and then the work itself `own_time`.
    pub(crate) fn ends_soon(&self, app_time: Duration, own_time: Duration) -> bool {
        let began = Instant::now();
        while self.job.is_admitted()
            && self.job.awaits_app.load(SeqCst)
            && began.elapsed() < app_time
        {
            if !self.scheduler.drive(&self.job) {
                std::thread::yield_now();
            }
        }
        !self.job.awaits_app.load(SeqCst) && self.wait_timeout(own_time).is_some()
    }

    /// As `wait`, for a caller that no cancel need reach while the app's earlier work runs. With
    /// `Commitment::Joins` the work's last writes may still be queued when it returns.
    pub(crate) fn commit(
        &self,
        commitment: Commitment,
        deadline: Option<Instant>,
    ) -> Option<Result<()>> {
        if !self.scheduler.commit(&self.job, commitment, deadline) {
            return None;
        }
        // A stream that cannot be made to wait, as one that is being captured, leaves that to the host.
        if self.job.is_joined() && !self.job.has_ended() && self.job.hold_app_streams().is_ok() {
            self.release_claim();
            return Some(Ok(()));
        }
        Some(self.wait_until(deadline)?.map(drop))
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
            self.scheduler.wake(Urgency::Now);
            if self.scheduler.relies_on_waiters() {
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

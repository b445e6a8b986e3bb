//! Keeps several chunks of a transfer in flight.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use smallvec::SmallVec;

use crate::base::error::{Error, Result};
use crate::base::sync::box_pin;
use crate::route::task::Task;

/// The iterator's item, built in its box because a future is too large to move cheaply.
type BoxedChunk<F> = Pin<Box<Option<F>>>;

/// Runs `chunks` in order, at most `depth` at once. After an error it begins no more, lets those
/// in flight end, and returns the error that came first.
pub async fn pipeline<F>(
    task: &Task,
    depth: usize,
    mut chunks: impl Iterator<Item = F>,
) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    // No chunk is held by value in a variable: each would add its size to every copy's future.
    if chunks.size_hint() == (1, Some(1)) {
        return chunks.next().expect("there is one").await;
    }
    let mut flying: SmallVec<[BoxedChunk<F>; 4]> = SmallVec::new();
    let (mut outcome, mut more) = (Ok(()), true);
    poll_fn(|context| {
        flying.retain(|chunk| advance(task, chunk, context, &mut outcome));
        // One poll starts a bounded number, so that chunks which end at once cannot hog the thread.
        for _ in flying.len()..depth.max(1) {
            let next = (more && outcome.is_ok()).then(|| box_pin(|| chunks.next()));
            let Some(mut chunk) = next.filter(|chunk| chunk.is_some()) else {
                more = false;
                break;
            };
            outcome = task.check_cancelled();
            if outcome.is_ok() && advance(task, &mut chunk, context, &mut outcome) {
                flying.push(chunk);
            }
        }
        if more || !flying.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    })
    .await;
    outcome
}

/// Polls a chunk, and says whether it is still in flight.
fn advance(
    task: &Task,
    chunk: &mut BoxedChunk<impl Future<Output = Result<()>>>,
    context: &mut Context<'_>,
    outcome: &mut Result<()>,
) -> bool {
    let Some(chunk) = chunk.as_mut().as_pin_mut() else { return false };
    let Poll::Ready(ended) = chunk.poll(context) else { return true };
    task.step();
    if ended.is_err() {
        task.note_failure();
        // Chunks that stop because another failed say `Cancelled`, and may end before it.
        if matches!(outcome, Ok(()) | Err(Error::Cancelled)) {
            *outcome = ended;
        }
    }
    false
}

/// Runs all of the futures side by side, each to its end whatever happens to the others. Their outcomes
/// come in the order given.
pub async fn join_isolated<F>(
    task: &Task,
    futures: impl Iterator<Item = F>,
) -> SmallVec<[Result<()>; 4]>
where
    F: Future<Output = Result<()>>,
{
    let mut running: SmallVec<[_; 4]> =
        futures.map(|future| Some(Box::pin(task.isolated(future)))).collect();
    let mut outcomes: SmallVec<[_; 4]> = running.iter().map(|_| Ok(())).collect();
    poll_fn(|context| {
        for (entry, outcome) in running.iter_mut().zip(&mut outcomes) {
            if let Some(future) = entry
                && let Poll::Ready(ended) = future.as_mut().poll(context)
            {
                (*entry, *outcome) = (None, ended);
                task.step();
            }
        }
        if running.iter().all(Option::is_none) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    outcomes
}

/// Lets the chunks of a pipeline pass one point in the order of their numbers.
#[derive(Default)]
pub struct Turns(AtomicUsize);

/// The next chunk has its turn once this has been dropped.
pub struct Turn<'a>(&'a Turns);

impl Turns {
    /// It needs no waker, since a pipeline polls its chunks in order.
    pub async fn take(&self, task: &Task, number: usize) -> Result<Turn<'_>> {
        poll_fn(|_| {
            task.check_cancelled()?;
            if self.0.load(Relaxed) == number { Poll::Ready(Ok(Turn(self))) } else { Poll::Pending }
        })
        .await
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Relaxed);
    }
}

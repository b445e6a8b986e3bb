//! Through the pool: reads into slots overlap writes out of them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Port;
use super::pipeline::pipeline;
use super::port::Side;
use crate::error::Result;
use crate::plan::chunks::{Pace, READ_AHEAD};
use crate::pool::User;

pub async fn copy(src: &Port<'_>, dst: &Port<'_>, pace: Pace) -> Result<()> {
    let task = src.task;
    let users: SmallVec<[User; 2]> =
        [src.view.storage.user(), dst.view.storage.user()].into_iter().flatten().collect();
    let (users, reading) = (&users, &AtomicUsize::new(0));
    let most = if matches!([&src.side, &dst.side], [Side::Driver(..), Side::Driver(..)]) {
        READ_AHEAD
    } else {
        usize::MAX
    };
    let chunks = pace.cut(src.view.len).map(|chunk| async move {
        task.until(|| Ok((reading.load(Relaxed) < most).then_some(()))).await?;
        let read = task.count(reading)?;
        let slot = task.slot(chunk.len(), users).await?;
        src.relay(chunk.start, slot.span()).await?;
        drop(read);
        dst.relay(chunk.start, slot.span()).await?;
        task.arrived(chunk.len());
        Ok(())
    });
    pipeline(task, pace.depth, chunks).await
}

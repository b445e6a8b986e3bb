//! A copy that needs no slot, because at least one end is host memory or is mapped to become so.

use super::Chunk;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::memory::lock::BufferLock;
use crate::route::port::{HostCopy, Port};

pub async fn copy(Chunk { task, src, dst, len, choice }: Chunk<'_>) -> Result<()> {
    let open =
        |end, direction| Port::open(task, end, direction, HostCopy::chosen(choice, direction));
    let (src, dst) = (open(src, Direction::Read)?, open(dst, Direction::Write)?);
    let _lock = task.acquire(BufferLock::request([src.lock_request(), dst.lock_request()])).await?;
    let from = src.map(len).await?;
    let write = async {
        let _writing = task.writing()?;
        let to = dst.map(len).await?;
        let moved = match (&from, &to) {
            (Some(from), Some(to)) => {
                task.copy_on_host(from.span(), to.span(), choice.memcpy).await;
                Ok(())
            }
            (Some(from), None) => dst.copy_by_driver(from.span()).await,
            (None, Some(to)) => src.copy_by_driver(to.span()).await,
            (None, None) => unreachable!("one hop is planned only with an end on the host"),
        };
        moved.and(dst.unmap(to).await)
    };
    let written = write.await;
    written.and(src.unmap(from).await)
}

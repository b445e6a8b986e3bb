//! Adds the moves of an exchange that have another rank as an end.

use super::comm::Comm;
use super::region::Region;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::core::exchange::Exchange;
use crate::core::moves::RankMove;
use crate::route::remote::item::Walk;
use crate::wire::Rank;

impl Comm {
    /// Adds a region that is read and sent to `rank`, or that is written with what comes from there.
    pub(crate) fn add_to(
        &self,
        exchange: &Exchange,
        (region, walk): (&Region, Walk),
        direction: Direction,
        rank: Rank,
        tag: i32,
    ) -> Result<()> {
        exchange.core.check_owns(&self.core)?;
        self.check_end(region, Some(rank), Some(tag))?;
        let mv =
            RankMove { storage: &region.storage, rect: region.rect, walk, direction, rank, tag };
        exchange
            .add(|moves| moves.add_rank_moves(&self.endpoint, &self.messenger.device_path, &[mv]))
    }
}

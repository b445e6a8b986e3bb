//! Blocks that lie on several ranks: how the ranks learn of each other's, and the moves of this rank's.

use std::array;

use itertools::Itertools;

use super::comm::Comm;
use super::vote::{ADDING_BLOCKS, Ballot};
use crate::api::block::{PlacedBlock, add_local_move, local_rects, rects_of};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::exchange::Exchange;
use crate::core::moves::{MAX_MOVES, RankMove};
use crate::planner::blocks::strided::Rects;
use crate::planner::blocks::{AXES, BlockMove, BlockPlan, BlockShape, Cells, Field};
use crate::route::remote::item::Walk;
use crate::wire::Rank;

/// Every rank holds the shapes of all blocks while it plans.
const MAX_BLOCKS: usize = 1 << 20;

/// A shape as MPI carries it: three boxes, and the order of the axes.
const SHAPE_WORDS: usize = 3 * 6 + AXES;

/// A plan, this rank's blocks in it, and the rank of any block.
pub(super) struct RankBlocks<'a> {
    pub plan: BlockPlan<'a>,
    pub blocks: &'a [PlacedBlock],
    pub rank_of: &'a dyn Fn(usize) -> Rank,
    pub tag: i32,
}

/// A move, as this rank sees it.
enum Share<'a> {
    Local([&'a PlacedBlock; 2]),
    /// This rank's block is read or written, and the other end is on that rank.
    Remote(&'a PlacedBlock, Direction, Rank, Rects<1>),
}

impl RankBlocks<'_> {
    fn share_of(&self, mv: &BlockMove) -> Share<'_> {
        let BlockPlan { field, shapes, local, .. } = &self.plan;
        let own = mv.blocks.map(|block| self.blocks.get(block.checked_sub(local.start)?));
        let (block, direction) = match own {
            [Some(src), Some(dst)] => return Share::Local([src, dst]),
            [Some(src), None] => (src, Direction::Read),
            [None, dst] => {
                (dst.expect("a plan lists only moves with a local end"), Direction::Write)
            }
        };
        let rank = (self.rank_of)(mv.blocks[direction.opposite().index()]);
        let end = (block, mv.starts[direction.index()]);
        Share::Remote(
            block,
            direction,
            rank,
            rects_of(field, &shapes[mv.blocks[0]], mv.size, [end]),
        )
    }

    /// Fails if `add_to` would.
    fn check_room(&self, exchange: &Exchange) -> Result<()> {
        let (mut local, mut remote) = (0usize, 0usize);
        exchange.add(|moves| {
            self.plan.try_for_each(|mv| {
                match self.share_of(&mv) {
                    Share::Local(ends) => local += local_rects(&self.plan.field, ends, &mv).count(),
                    Share::Remote(.., rects) => remote += rects.count(),
                }
                moves.check_room_with_ranks(local, remote)
            })
        })
    }

    pub fn add_to(&self, comm: &Comm, exchange: &Exchange) -> Result<()> {
        let mut remote = Vec::new();
        exchange.add(|moves| {
            self.plan.try_for_each(|mv| match self.share_of(&mv) {
                Share::Local(ends) => add_local_move(moves, &self.plan.field, ends, &mv),
                Share::Remote(block, direction, rank, rects) => {
                    let (storage, tag) = (&block.region.storage, self.tag);
                    let as_move = |[rect]: [_; 1]| RankMove {
                        storage,
                        rect: Some(rect),
                        walk: Walk::Straight,
                        direction,
                        rank,
                        tag,
                    };
                    remote.extend(rects.each().map(as_move));
                    Ok(())
                }
            })?;
            moves.add_rank_moves(&comm.endpoint, &comm.messenger.device_path, &remote)
        })
    }
}

impl Comm {
    /// This is collective. A rank whose own arguments are wrong still calls it, so that the others do not wait.
    pub(crate) fn add_blocks(
        &self,
        arguments: Result<(&Exchange, Field, Vec<PlacedBlock>)>,
        tag: i32,
    ) -> Result<()> {
        self.check_usable()?;
        let ballot = Ballot { subject: ADDING_BLOCKS, ..Ballot::default() };
        let arguments = arguments
            .and_then(|arguments| self.check_exchange(arguments.0, tag).map(|()| arguments));
        let (_, (exchange, field, blocks)) = self.agree(ballot, arguments)?;
        let (field, firsts) = self.gather_fields(field, blocks.len(), tag)?;
        let own = firsts[self.rank() as usize]..firsts[self.rank() as usize + 1];
        let shapes = self.gather_shapes(&blocks, own.start, firsts[firsts.len() - 1])?;
        let rank_of = |block| firsts.partition_point(|&first| first <= block) - 1;
        let name =
            |block| format!("block {} of rank {}", block - firsts[rank_of(block)], rank_of(block));
        // All ranks have the same shapes, so all of them find the same fault here.
        let plan = BlockPlan::new(field, &shapes, own, MAX_MOVES, name)?;
        let planned =
            RankBlocks { plan, blocks: &blocks, rank_of: &|block| rank_of(block) as Rank, tag };
        self.agree(ballot, planned.check_room(exchange))?;
        planned.add_to(self, exchange)
    }

    /// The field of all ranks, and the number of each rank's first block, and then that of all blocks.
    /// A rank with no blocks need not know the cells.
    fn gather_fields(&self, field: Field, count: usize, tag: i32) -> Result<(Field, Vec<usize>)> {
        let Field { item_size, components, period: [x, y, z], corners, numpy_dimensions } = field;
        let own = [
            count,
            item_size,
            components,
            x,
            y,
            z,
            corners.into(),
            tag as usize,
            numpy_dimensions.unwrap_or(0),
        ];
        let all = self.voter().gather(own, self.size() as usize)?;
        let with_blocks = || all.iter().enumerate().filter(|(_, said)| said[0] > 0);
        let arguments =
            [(1..3, "size of a cell"), (3..6, "period"), (6..7, "corners"), (7..8, "tag")];
        for ((first, said), (second, other)) in with_blocks().tuple_windows() {
            if let Some((_, name)) =
                arguments.iter().find(|(at, _)| said[at.clone()] != other[at.clone()])
            {
                return Err(Error::Invalid(format!(
                    "ranks {first} and {second} differ in the {name} of their blocks"
                )));
            }
        }
        let field = with_blocks().next().map_or(
            field,
            |(_, &[_, item_size, components, x, y, z, corners, _, dimensions])| Field {
                item_size,
                components,
                period: [x, y, z],
                corners: corners != 0,
                numpy_dimensions: (dimensions > 0).then_some(dimensions),
            },
        );
        let mut firsts = vec![0usize];
        all.iter().for_each(|said| firsts.push(firsts[firsts.len() - 1].saturating_add(said[0])));
        match firsts[all.len()] {
            ..=MAX_BLOCKS => Ok((field, firsts)),
            count => Err(Error::Limit { what: "blocks", count, limit: MAX_BLOCKS }),
        }
    }

    /// The shapes of all `count` blocks. Those of this rank start at `first`.
    fn gather_shapes(
        &self,
        blocks: &[PlacedBlock],
        first: usize,
        count: usize,
    ) -> Result<Vec<BlockShape>> {
        // MPI's gather needs parts of one size, so each rank leaves the others' places at the least value.
        let mut words = vec![[i64::MIN; SHAPE_WORDS]; count];
        words[first..]
            .iter_mut()
            .zip(blocks)
            .for_each(|(words, block)| *words = encode(&block.shape));
        let all = self.voter().greatest(words.as_flattened())?;
        Ok(all.as_chunks().0.iter().map(decode).collect())
    }
}

fn encode(shape: &BlockShape) -> [i64; SHAPE_WORDS] {
    let boxes = [shape.stored, shape.owned, shape.wanted];
    let boxes = boxes
        .into_iter()
        .flat_map(|cells| cells.origin.into_iter().chain(cells.size.map(|len| len as i64)));
    boxes.chain(shape.order.map(|axis| axis as i64)).collect_array().expect("they are that many")
}

fn decode(words: &[i64; SHAPE_WORDS]) -> BlockShape {
    let [stored, owned, wanted] = [0, 6, 12].map(|at| {
        Cells::new(
            array::from_fn(|axis| words[at + axis]),
            array::from_fn(|axis| words[at + 3 + axis] as usize),
        )
    });
    BlockShape {
        stored,
        owned,
        wanted,
        order: array::from_fn(|place| words[18 + place] as usize % AXES),
    }
}

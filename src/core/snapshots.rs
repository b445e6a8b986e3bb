//! Sets aside the sources that an exchange overwrites, in temporary memory on their own devices.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::base::error::Result;
use crate::core::moves::{Move, Moves, RankMoves};
use crate::driver::rect::Rect;
use crate::memory::storage::Storage;
use crate::route::remote::item::Item;

type Source = (Arc<Storage>, Rect);

/// Splits the moves into two stages. The first copies each source that lies in one of the `overwritten`
/// spaces, and the second reads it from the copy.
pub(super) fn split(moves: &Moves, overwritten: &FxHashSet<u64>) -> Result<[Moves; 2]> {
    let [mut snapshots, mut rest] = [(); 2].map(|()| Moves::new(moves.operation));
    let pieces = moves.pieces.iter().map(|piece| moves.move_of(piece));
    let copies: Vec<_> = pieces.chain(moves.rects.iter().map(|(mv, _)| mv.clone())).collect();
    let sent = moves.ranks.iter().flat_map(|rank| rank.items[0].iter());
    let of_copies = copies.iter().map(|mv| (mv.storages[0].clone(), mv.rects[0]));
    let of_ranks = sent.map(|item| (moves.buffers[item.buffer as usize].clone(), item.rect()));
    let mut sources: Vec<Source> = of_copies.chain(of_ranks).collect();

    let at_risk =
        sources.iter_mut().filter(|(storage, _)| overwritten.contains(&storage.allocation.space));
    let mut at_risk: Vec<_> = at_risk.sorted_by_key(|(storage, _)| storage.location()).collect();
    for together in at_risk.chunk_by_mut(|a, b| a.0.location() == b.0.location()) {
        set_aside(together, &mut snapshots)?;
    }

    let mut sources = sources.into_iter();
    for (Move { storages: [_, dst], rects: [_, to] }, (src, from)) in
        copies.into_iter().zip(&mut sources)
    {
        rest.add(Move::rect([src, dst], [from, to]))?;
    }
    for RankMoves { channel, items: [sent, received] } in &moves.ranks {
        let mut relocate = |item: &Item, (storage, rect): Source| {
            Item::new(rest.position(&storage, 0).buffer, item.tag, rect, item.walk())
        };
        let sent: Vec<_> =
            sent.iter().zip(&mut sources).map(|(item, source)| relocate(item, source)).collect();
        let in_place = |item: &Item| {
            relocate(item, (moves.buffers[item.buffer as usize].clone(), item.rect()))
        };
        let received: Vec<_> = received.iter().map(in_place).collect();
        rest.ranks
            .push(RankMoves { channel: channel.clone(), items: [sent, received].map(Arc::new) });
    }
    Ok([snapshots, rest])
}

/// Replaces sources of one location by their copies, and adds the moves that make those.
fn set_aside(mut sources: &mut [&mut Source], snapshots: &mut Moves) -> Result<()> {
    while let Some(first) = sources.first().map(|source| source.0.clone()) {
        // As many sources as the device allows share one temporary buffer.
        let max = first.device().map_or(u64::MAX, |device| device.max_allocation);
        let (mut count, mut len) = (1, sources[0].1.bytes());
        while let Some(next) =
            sources.get(count).filter(|next| (len + next.1.bytes()) as u64 <= max)
        {
            (count, len) = (count + 1, len + next.1.bytes());
        }
        let (temporary, mut offset) = (first.temporary(len)?, 0);
        let (sharing, later) = sources.split_at_mut(count);
        for (storage, rect) in sharing.iter_mut().map(|source| &mut **source) {
            let packed = Rect::packed(rect.size, offset);
            snapshots.add(Move::rect([storage.clone(), temporary.clone()], [*rect, packed]))?;
            (*storage, *rect) = (temporary.clone(), packed);
            offset += packed.bytes();
        }
        sources = later;
    }
    Ok(())
}

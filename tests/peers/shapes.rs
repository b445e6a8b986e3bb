//! Rectangles and short pieces take peer routes too.

use clferry::Route;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

/// Exchanges a column, a wide rectangle and short pieces between an app's buffers, in both directions,
/// until the probes have passed and no byte goes through the host.
pub fn halos_go_by(route: Route) {
    let (ferry, contexts, [pitch, rows]) = (Ferry::new(&[]), app_contexts(0), [KIB, 16 * KIB]);
    let mut model = [1, 2].map(|seed| noise(seed, pitch * rows));
    let (mems, exchange) =
        ([0, 1].map(|side| contexts[side].buffer(0, &model[side])), CExchange::of(&ferry, &[]));
    for (from, to) in [(0, 1), (1, 0)] {
        let at = |side: usize, offset| on(&contexts[side], &mems[side], offset);
        let mut moved = Vec::new();
        for (x, width, height) in [(0, 4, rows), (8, 200, 300)] {
            let [src, dst] =
                [at(from, x), at(to, x + 512)].map(|place| Rect(place, [0; 3], pitch, 0));
            assert_eq!(exchange.add_rect(&src, &dst, [width, height, 1]), 0);
            moved.extend((0..height).map(|row| (row * pitch + x, width)));
        }
        let pieces: Vec<_> = (0..400).map(|row| (row * pitch + 300, 100)).collect();
        assert_eq!(
            exchange.add(
                &pieces
                    .iter()
                    .map(|&(x, len)| Piece(at(from, x), at(to, x + 512), len))
                    .collect::<Vec<_>>()
            ),
            0
        );
        let [src, dst] = model.get_disjoint_mut([from, to]).unwrap();
        moved
            .into_iter()
            .chain(pieces)
            .for_each(|(x, len)| dst[x + 512..][..len].copy_from_slice(&src[x..][..len]));
    }
    eventually("nothing is staged", || {
        (0..2).for_each(|side| drop(contexts[side].fill(&mems[side].part(512, 512), 4, 0, None)));
        let reads =
            || layer::count("clEnqueueReadBuffer") + layer::count("clEnqueueReadBufferRect");
        let before = reads();
        assert_eq!(exchange.run(), 0, "{}", last_error());
        reads() == before
    });
    assert_eq!(exchange.report().unwrap().0, route.name());
    (0..2).for_each(|side| {
        assert_same(&contexts[side].read(&mems[side], pitch * rows), &model[side])
    });
}

#[cfg(feature = "cuda")]
cuda_test!(
    2,
    "",
    "",
    fn halos_of_any_shape_go_by_cuda_peer() {
        halos_go_by(Route::CudaPeer)
    }
);

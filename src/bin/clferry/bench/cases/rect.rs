//! The case `rect`: each face of a cube of `f32`, beside a rectangle read and then a write.

use std::cell::RefCell;

use anyhow::Result;
use clferry::Grid;

use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::cases::buffers::EngineBuffers;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::pattern::Pattern;

const ELEMENT: usize = size_of::<f32>();

/// `bytes` is the most that the cube may take.
pub fn run(bench: &mut Bench<'_>, bytes: usize) -> Result<()> {
    let edge = (2..).take_while(|edge: &usize| edge.pow(3) * ELEMENT <= bytes).last().unwrap_or(2);
    let (row, slice, len) = (edge * ELEMENT, edge * edge * ELEMENT, edge.pow(3) * ELEMENT);
    let (ours, plain) = (
        EngineBuffers::new(bench, len, Default::default())?,
        Pair::plain(bench.from, bench.to, len)?,
    );
    let pinned = RefCell::new(plain.pinned(slice)?);
    for axis in 0..3 {
        let (mut size, mut origin) = ([row, edge, edge], [0; 3]);
        size[axis] = [ELEMENT, 1, 1][axis];
        // As in a halo exchange: the source's last layer becomes the destination's first.
        origin[axis] = [row - ELEMENT, edge - 1, edge - 1][axis];
        let (pitches, grid) = ([row, slice], Grid::slices(row, slice));
        let by_clferry = || {
            Ok(Some(
                bench
                    .engine
                    .copy_rect(&ours.x, grid.at(origin), &ours.y, grid, size)?
                    .wait()?
                    .route,
            ))
        };
        let serially = || {
            let host = &mut pinned.borrow_mut();
            plain.from.queue.copy_rect_host(&plain.src, origin, size, pitches, host, false)?;
            plain
                .to
                .queue
                .copy_rect_host(&plain.dst, [0; 3], size, pitches, host, true)
                .map(|()| None)
        };
        let face = Face { origin, size, pitches };
        let methods = [
            face.method(&ours.pair, ours.pair.method("clferry", by_clferry)),
            face.method(&plain, plain.method("pinned-serial", serially)),
        ];
        let work = Work::between("rect", bench.from, bench.to, slice, "pinned-serial");
        bench
            .results
            .add(&Work { shape: Some(Shape::Face { axis, edge }), ..work }, &measure(&methods)?);
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Face {
    origin: [usize; 3],
    size: [usize; 3],
    pitches: [usize; 2],
}

impl Face {
    /// Fills and verifies the face alone, which is far shorter than the cube.
    fn method<'a>(self, pair: &'a Pair<'_>, method: Method<'a>) -> Method<'a> {
        let (Self { origin, size, pitches }, len) = (self, self.size.iter().product());
        let prepare = move |pattern: Pattern| {
            pair.from.queue.copy_rect_host(
                &pair.src,
                origin,
                size,
                pitches,
                &mut pattern.bytes(0, len),
                true,
            )
        };
        let verify = move |pattern: Pattern| {
            let mut found = vec![0; len];
            pair.to.queue.copy_rect_host(&pair.dst, [0; 3], size, pitches, &mut found, false)?;
            Ok(pattern.matches(0, &found))
        };
        Method { prepare: Box::new(prepare), verify: Box::new(verify), ..method }
    }
}

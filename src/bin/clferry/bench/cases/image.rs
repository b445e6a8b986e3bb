//! The case `image`: an app's RGBA float image, to and from ordinary memory and between contexts.
#![allow(unsafe_code)]

use std::cell::RefCell;

use anyhow::Result;
use clferry::{Engine, Grid, Image, Route};

use crate::bench::app::device::AppDevice;
use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::results::Work;
use crate::pattern::Pattern;
use crate::raw::Mem;

const PIXEL: usize = 16;

type Run<'a> = &'a dyn Fn() -> Result<Option<Route>>;

/// An image as the app has it, and as clferry has adopted it.
struct Picture<'a> {
    device: &'a AppDevice,
    adopted: Image,
    mem: Mem,
}

impl<'a> Picture<'a> {
    fn new(engine: &Engine, device: &'a AppDevice, size: [usize; 3]) -> Result<Self> {
        let mem = device.queue.alloc_rgba_float(size[0], size[1])?;
        // SAFETY: the handles are live, and the image is used in this queue alone.
        let adopted = unsafe { engine.adopt_queue(device.queue.handle)?.adopt_image(mem.0) }?;
        Ok(Self { device, adopted, mem })
    }

    /// The driver's own blocking read or write.
    fn by_driver(&self, host: &mut [u8], write: bool) -> Result<()> {
        self.device
            .queue
            .copy_image_host(&self.mem, self.adopted.size(), host, write)
            .and(self.device.wait())
    }
}

/// `bytes` is the most that the image may take. Its sides are as 3 to 2.
pub fn run(bench: &mut Bench<'_>, bytes: usize) -> Result<()> {
    let height = (bytes / PIXEL * 2 / 3).isqrt().max(1);
    let size = [height * 3 / 2, height, 1];
    let len = size[0] * size[1] * PIXEL;
    let (x, y) = (
        Picture::new(bench.engine, bench.from, size)?,
        Picture::new(bench.engine, bench.to, size)?,
    );
    let (host, spare) = (&RefCell::new(vec![1; len]), &RefCell::new(vec![1; len]));
    let pinned = RefCell::new(Pair::plain(bench.from, bench.to, 1)?.pinned(len)?);

    // `None` is the host. `spare` carries the pattern to and from an image, outside the timing.
    let mut time = |ends: [Option<&Picture<'_>>; 2], runs: [(&'static str, Run<'_>); 2]| {
        let prepare = |pattern: Pattern| {
            let bytes = &mut if ends[0].is_some() { spare } else { host }.borrow_mut();
            pattern.fill(0, bytes);
            ends[0].map_or(Ok(()), |src| src.by_driver(bytes, true))
        };
        let verify = |pattern: Pattern| {
            let Some(dst) = ends[1] else { return Ok(pattern.matches(0, &host.borrow())) };
            let bytes = &mut spare.borrow_mut();
            bytes.fill(0);
            dst.by_driver(bytes, false).map(|()| pattern.matches(0, bytes))
        };
        let methods = runs.map(|(name, run)| Method {
            name,
            prepare: Box::new(prepare),
            run: Box::new(run),
            verify: Box::new(verify),
        });
        let [from, to] = ends.map(|end| end.map_or("host".into(), |end| end.device.name()));
        let work = Work::between("image", bench.from, bench.to, len, runs[1].0);
        let same_gpu = work.same_gpu && ends.iter().all(Option::is_some);
        measure(&methods)
            .map(|timings| bench.results.add(&Work { from, to, same_gpu, ..work }, &timings))
    };
    time(
        [None, Some(&x)],
        [
            ("clferry", &|| {
                Ok(Some(x.adopted.write([0; 3], &host.borrow(), Grid::PACKED, size)?.route))
            }),
            ("driver", &|| x.by_driver(&mut host.borrow_mut(), true).map(|()| None)),
        ],
    )?;
    time(
        [Some(&x), None],
        [
            ("clferry", &|| {
                Ok(Some(x.adopted.read([0; 3], &mut host.borrow_mut(), Grid::PACKED, size)?.route))
            }),
            ("driver", &|| x.by_driver(&mut host.borrow_mut(), false).map(|()| None)),
        ],
    )?;
    let serially = || {
        let host = &mut pinned.borrow_mut();
        x.by_driver(host, false).and_then(|()| y.by_driver(host, true)).map(|()| None)
    };
    time(
        [Some(&x), Some(&y)],
        [
            ("clferry", &|| {
                Ok(Some(
                    bench
                        .engine
                        .copy_image(x.adopted.at([0; 3]), y.adopted.at([0; 3]), size)?
                        .route,
                ))
            }),
            ("pinned-serial", &serially),
        ],
    )
}

//! The case `host`: ordinary host memory to and from a device, beside the driver's own call.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use clferry::Route;

use crate::bench::app::device::AppDevice;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure, measure_each_afresh};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::raw::Mem;

/// Long enough for the threads that copy to go to sleep, as they do between an app's steps.
const IDLE: Duration = Duration::from_millis(3);

type Run<'a> = Box<dyn Fn() -> Result<Option<Route>> + 'a>;

/// Pageable memory, and a buffer that it goes to or comes from.
pub struct Link<'a> {
    pub side: &'a AppDevice,
    pub mem: Mem,
    pub host: RefCell<Vec<u8>>,
}

impl Link<'_> {
    pub fn method<'m>(&'m self, name: &'static str, up: bool, run: Run<'m>) -> Method<'m> {
        let len = self.host.borrow().len();
        let prepare = move |pattern: crate::pattern::Pattern| match up {
            true => {
                pattern.fill(0, &mut self.host.borrow_mut());
                Ok(())
            }
            false => self.side.fill(&self.mem, len, pattern),
        };
        let verify = move |pattern: crate::pattern::Pattern| match up {
            true => self.side.holds(&self.mem, len, pattern),
            false => Ok(pattern.matches(0, &self.host.borrow())),
        };
        Method { name, prepare: Box::new(prepare), run, verify: Box::new(verify) }
    }
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let side = bench.from;
    let buffer = side.device.alloc::<u8>(len)?;
    let link = |mem| Link { side, mem, host: RefCell::new(vec![1; len]) };
    let (ours, plain) = (link(Mem::of(&buffer)?), link(side.queue.alloc(len)?));
    for up in [true, false] {
        let by_clferry = || {
            let host = &mut ours.host.borrow_mut();
            Ok(Some(if up { buffer.write(host) } else { buffer.read(host) }?.route))
        };
        let by_driver = || {
            let (host, queue) = (&mut plain.host.borrow_mut(), &side.queue);
            if up { queue.write(&plain.mem, 0, host) } else { queue.read(&plain.mem, 0, host) }
                .map(|()| None)
        };
        let methods = [
            ours.method("clferry", up, Box::new(by_clferry)),
            plain.method("driver", up, Box::new(by_driver)),
        ];
        let [from, to] =
            if up { ["host".into(), side.name()] } else { [side.name(), "host".into()] };
        let work =
            Work { from, to, same_gpu: false, ..Work::between("host", side, side, len, "driver") };
        bench.results.add(&work, &measure(&methods)?);
        let after_idle = methods.map(|Method { name, prepare, run, verify }| {
            let prepare =
                Box::new(move |pattern| prepare(pattern).map(|()| std::thread::sleep(IDLE)));
            Method { name, prepare, run, verify }
        });
        bench.results.add(
            &Work { shape: Some(Shape::AfterIdle), ..work },
            &measure_each_afresh(&after_idle)?,
        );
    }
    Ok(())
}

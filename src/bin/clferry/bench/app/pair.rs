//! A source and a destination, as plain OpenCL sees them.

use std::cell::RefCell;
use std::ops::DerefMut;

use anyhow::Result;
use clferry::{DeviceKind, Route};

use crate::bench::app::device::AppDevice;
use crate::bench::model::measure::Method;
use crate::raw::{Mem, Pinned};

pub struct Pair<'a> {
    pub from: &'a AppDevice,
    pub to: &'a AppDevice,
    pub src: Mem,
    pub dst: Mem,
    pub len: usize,
}

impl<'a> Pair<'a> {
    pub fn plain(from: &'a AppDevice, to: &'a AppDevice, len: usize) -> Result<Self> {
        Ok(Self { from, to, src: from.queue.alloc(len)?, dst: to.queue.alloc(len)?, len })
    }

    /// A method that should make the destination equal to the source.
    pub fn method<'m>(
        &'m self,
        name: &'static str,
        run: impl Fn() -> Result<Option<Route>> + 'm,
    ) -> Method<'m> {
        Method {
            name,
            prepare: Box::new(|pattern| self.from.fill(&self.src, self.len, pattern)),
            run: Box::new(run),
            verify: Box::new(|pattern| self.to.holds(&self.dst, self.len, pattern)),
        }
    }

    /// One blocking read into `host`, then one blocking write out of it.
    pub fn serial<'m>(
        &'m self,
        name: &'static str,
        host: impl DerefMut<Target = [u8]> + 'm,
    ) -> Method<'m> {
        let host = RefCell::new(host);
        self.method(name, move || {
            let mut host = host.borrow_mut();
            self.from.queue.read(&self.src, 0, &mut host)?;
            self.to.queue.write(&self.dst, 0, &host).map(|()| None)
        })
    }

    /// Pinned by the end that gains from it, which is the best that the baselines can do.
    pub fn pinned(&self, len: usize) -> Result<Pinned> {
        let side =
            if self.from.device.info().kind == DeviceKind::Cpu { self.to } else { self.from };
        side.queue.alloc_pinned(len)
    }
}

//! Takes the place of `mapping` and `fd_channel` on systems other than Linux.
//!
//! No communicator can be made there, so no value of these types ever exists. Declaring them keeps
//! conditional compilation out of the layers above.

use std::io;

use crate::base::error::Result;
use crate::wire::Rank;

const ABSENT: &str = "communicators exist only on Linux";

pub enum Descriptor {}

pub enum Mapping {}

impl Mapping {
    pub fn private(_bytes: usize) -> Result<Self> {
        unreachable!("{ABSENT}")
    }

    pub fn shareable(_name: &str, _len: usize) -> io::Result<(Self, Descriptor)> {
        unreachable!("{ABSENT}")
    }

    pub fn of(descriptor: &Descriptor, _len: usize) -> io::Result<Self> {
        match *descriptor {}
    }

    pub fn start(&self) -> *mut u8 {
        match *self {}
    }
}

pub struct Address {
    pub process: i32,
}

pub enum FdChannel {}

impl FdChannel {
    pub fn send(&self, _to: &Address, _name: u64, _: &Descriptor) -> io::Result<()> {
        match *self {}
    }

    pub fn take(&mut self, _from: Rank, _name: u64) -> io::Result<Descriptor> {
        match *self {}
    }
}

//! Allocations. Each has an address that faults when touched, and hidden bytes behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUmemAccessDesc, CUmemAllocationProp};

use crate::State;

const GRANULE: usize = 2 << 20;

/// Follows the bytes of a shared allocation. The test layer sets its first byte while OpenCL has
/// acquired the memory.
const TRAILER: usize = 4096;

#[derive(PartialEq)]
pub enum Kind {
    Plain,
    Managed,
    /// From a memory pool, which peer access between contexts does not open to other GPUs.
    Pooled,
    /// With the GPUs that have been given access.
    Shared(BTreeSet<i32>),
    Host,
}

pub struct Allocation {
    pub kind: Kind,
    pub context: usize,
    gpu: i32,
    len: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<usize, Allocation>,
    reserved: BTreeSet<usize>,
    /// The file of each physical allocation.
    physical: BTreeMap<usize, i32>,
}

fn map(len: usize, access: i32, file: i32) -> usize {
    let flags = if file < 0 { libc::MAP_PRIVATE | libc::MAP_ANONYMOUS } else { libc::MAP_SHARED };
    let start = unsafe { libc::mmap(null_mut(), len, access, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start as usize
}

fn new_file(gpu: i32, len: i64) -> i32 {
    let file = unsafe { libc::memfd_create(format!("stand-in {gpu}\0").as_ptr().cast(), 0) };
    assert_eq!(unsafe { libc::ftruncate(file, len) }, 0);
    file
}

fn unmap(start: usize, len: usize) {
    assert_eq!(unsafe { libc::munmap(start as *mut c_void, len) }, 0);
}

const OPEN: i32 = libc::PROT_READ | libc::PROT_WRITE;

impl Memory {
    pub fn live(&self) -> usize {
        self.allocations.len() + self.reserved.len() + self.physical.len()
    }

    pub fn any_in(&self, context: usize) -> bool {
        self.allocations.values().any(|allocation| allocation.context == context)
    }

    pub fn find(&self, address: usize) -> Option<(usize, &Allocation)> {
        let (&start, found) = self.allocations.range(..=address).next_back()?;
        (address < start + found.len).then_some((start, found))
    }

    /// Where `gpu` finds these device bytes, if it may touch them now.
    pub fn resolve(&self, address: usize, len: usize, gpu: i32) -> usize {
        let (start, found) = self.find(address).expect("the memory is allocated");
        assert!(found.kind != Kind::Host && address + len <= start + found.len);
        assert!(found.kind != Kind::Pooled || found.gpu == gpu, "the pool is open to this GPU");
        if let Kind::Shared(granted) = &found.kind {
            assert!(granted.contains(&gpu), "cuMemSetAccess comes first");
        }
        found.bytes + (address - start)
    }
}

impl State {
    fn allocate(&mut self, kind: Kind, len: usize) -> usize {
        let address = map(len, libc::PROT_NONE, -1);
        self.record(address, kind, len, map(len, OPEN, -1));
        address
    }

    fn record(&mut self, address: usize, kind: Kind, len: usize, bytes: usize) {
        let context = self.contexts.current();
        let gpu = self.contexts.gpu(context);
        self.memory.allocations.insert(address, Allocation { kind, context, gpu, len, bytes });
    }

    fn remove(&mut self, address: usize) -> Allocation {
        let gone = self.memory.allocations.remove(&address).expect("it is an allocation's start");
        assert!(!self.streams.any_uses(address..address + gone.len), "its copies have ended");
        gone
    }
}

driver! {
    fn cuMemAlloc_v2(state, address: *mut usize, len: usize) { *address = state.allocate(Kind::Plain, len) }
    fn cuMemAllocManaged(state, address: *mut usize, len: usize, _flags: u32) { *address = state.allocate(Kind::Managed, len) }
    fn cuMemAllocAsync(state, address: *mut usize, len: usize, _stream: usize) { *address = state.allocate(Kind::Pooled, len) }
    fn cuMemFree_v2(state, address: usize) {
        let gone = state.remove(address);
        [address, gone.bytes].into_iter().for_each(|start| unmap(start, gone.len));
    }
    fn cuMemHostRegister_v2(state, start: usize, len: usize, _flags: u32) {
        if state.memory.find(start).is_some() {
            return 712;
        }
        state.record(start, Kind::Host, len, start);
    }
    fn cuMemHostUnregister(state, start: usize) { assert!(state.remove(start).kind == Kind::Host) }

    fn cuMemGetAllocationGranularity(_state, granule: *mut usize, _of: *const CUmemAllocationProp, _which: u32) { *granule = GRANULE }
    fn cuMemCreate(state, physical: *mut usize, len: usize, of: *const CUmemAllocationProp, _flags: u64) {
        assert!(len.is_multiple_of(GRANULE));
        let file = new_file((*of).location.id, (len + TRAILER) as i64);
        *physical = state.handle();
        state.memory.physical.insert(*physical, file);
    }
    fn cuMemRelease(state, physical: usize) { libc::close(state.memory.physical.remove(&physical).unwrap()); }
    fn cuMemExportToShareableHandle(state, file: *mut i32, physical: usize, _kind: u32, _flags: u64) {
        *file = libc::dup(state.memory.physical[&physical]);
    }
    fn cuMemImportFromShareableHandle(state, physical: *mut usize, file: usize, _kind: u32) {
        // The file's name says which GPU made it.
        let name = std::fs::read_link(format!("/proc/self/fd/{file}")).unwrap();
        let owner = name.to_str().unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        let own = state.contexts.gpu(state.contexts.current());
        if crate::direction_is("closed", own, owner) {
            return 101;
        }
        let len = libc::lseek(file as i32, 0, libc::SEEK_END);
        let blind = crate::direction_is("blind", owner, own);
        *physical = state.handle();
        state.memory.physical.insert(*physical, if blind { new_file(own, len) } else { libc::dup(file as i32) });
    }
    fn cuMemAddressReserve(state, address: *mut usize, len: usize, _align: usize, _at: usize, _flags: u64) {
        *address = map(len, libc::PROT_NONE, -1);
        state.memory.reserved.insert(*address);
    }
    fn cuMemAddressFree(state, address: usize, len: usize) {
        assert!(state.memory.find(address).is_none() && state.memory.reserved.remove(&address), "unmap comes first");
        unmap(address, len);
    }
    fn cuMemMap(state, address: usize, len: usize, _offset: usize, physical: usize, _flags: u64) {
        assert!(state.memory.reserved.contains(&address));
        let bytes = map(len + TRAILER, OPEN, state.memory.physical[&physical]);
        state.record(address, Kind::Shared(BTreeSet::new()), len, bytes);
    }
    fn cuMemUnmap(state, address: usize, len: usize) { unmap(state.remove(address).bytes, len + TRAILER) }
    fn cuMemSetAccess(state, address: usize, _len: usize, access: *const CUmemAccessDesc, _count: usize) {
        let (found, gpu) = (state.memory.allocations.get_mut(&address).unwrap(), (*access).location.id);
        let Kind::Shared(granted) = &mut found.kind else { panic!("it is mapped memory") };
        if crate::direction_is("closed", gpu, state.contexts.gpu(found.context)) {
            return 101;
        }
        granted.insert(gpu);
    }

    fn cuPointerGetAttributes(state, count: u32, asked: *const u32, answers: *const *mut c_void, address: usize) {
        let Some((start, found)) = state.memory.find(address) else { return 0 };
        for i in 0..count as usize {
            let answer = *answers.add(i);
            match *asked.add(i) {
                1 => *answer.cast() = found.context,
                2 => *answer.cast() = if found.kind == Kind::Host { 1u32 } else { 2 },
                8 => *answer.cast() = u32::from(found.kind == Kind::Managed),
                9 => *answer.cast() = state.contexts.gpu(found.context),
                11 => *answer.cast() = start,
                12 => *answer.cast() = found.len,
                17 => *answer.cast() = usize::from(found.kind == Kind::Pooled),
                other => panic!("attribute {other}"),
            }
        }
    }
}

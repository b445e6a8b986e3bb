//! Turns the places that C and Python name, in an app's memory objects or behind its pointers, into moves.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::engine::Engine;
use super::header::*;
use crate::api::buffer::HostBuffer;
use crate::api::buffer::extent::Extent;
use crate::api::image::{ImageEnd, refuse_image, size_in_bytes};
use crate::base::error::{About, DESTINATION, ENDS, Error, Result, SOURCE};
use crate::base::sync::lock;
use crate::base::units::add;
use crate::core::moves::{Move, Moves};
use crate::driver::opencl;
use crate::interop::Queue;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::rect::Grid;

impl clferry_place {
    fn is_device_pointer(&self) -> bool {
        [CLFERRY_SVM, CLFERRY_CUDA].contains(&self.mem.addr())
    }

    fn names_memory(&self) -> bool {
        !self.host.is_null() || !self.mem.is_null() && !self.is_device_pointer()
    }
}

/// The allocations from `clferry_alloc_host`, by address.
#[derive(Default)]
pub struct PinnedMemory(pub Mutex<BTreeMap<usize, HostBuffer<u8>>>);

impl PinnedMemory {
    /// The `size` bytes at `address`, if that lies in one of the allocations.
    pub fn find(&self, address: usize, size: usize) -> Result<Option<Extent>> {
        let (end, all) = (add(address, size)?, lock(&self.0));
        let found = all
            .range(..=address)
            .next_back()
            .filter(|(first, buffer)| address - **first < buffer.len());
        found
            .map(|(first, buffer)| buffer.extent.slice::<u8>(address - first..end - first))
            .transpose()
    }
}

/// Adopts each queue and each buffer once.
pub struct Places {
    engine: Engine,
    address_space: Arc<Storage>,
    /// Whether the handles are kept beyond one call, while the app goes on using its queues.
    is_lasting: bool,
    pub queues: Vec<Queue>,
    /// By the addresses of the queue or stream, and of the memory object or device pointer.
    buffers: FxHashMap<[usize; 2], Extent>,
}

impl Places {
    /// For a blocking call, which borrows the app's queues.
    pub fn borrowing(engine: &Engine) -> Self {
        Self {
            engine: engine.clone(),
            address_space: Storage::address_space(),
            is_lasting: false,
            queues: Vec::new(),
            buffers: FxHashMap::default(),
        }
    }

    /// For work that outlasts its call, and retains the queues.
    pub fn retaining(engine: &Engine) -> Self {
        Self { is_lasting: true, ..Self::borrowing(engine) }
    }

    /// The queue of a place that has been adopted, if it names one.
    pub fn queue_of(&self, place: &clferry_place) -> Option<Arc<opencl::Queue>> {
        self.queues
            .iter()
            .find(|known| known.queue.raw() == place.queue)
            .map(|known| known.queue.clone())
    }

    /// Releases the queues that a failed call has adopted.
    pub fn forget_queues_from(&mut self, first: usize) {
        self.queues.truncate(first);
        self.buffers.clear();
    }

    pub unsafe fn queue(&mut self, raw: *mut c_void) -> Result<&Queue> {
        let at = self
            .queues
            .iter()
            .position(|known| known.queue.raw() == raw)
            .unwrap_or(self.queues.len());
        if at == self.queues.len() {
            self.queues.push(unsafe { Queue::wrap(&self.engine.typed, raw, self.is_lasting) }?);
        }
        Ok(&self.queues[at])
    }

    /// All of a buffer or an image.
    pub unsafe fn memory_object(
        &mut self,
        queue: *mut c_void,
        mem: *mut c_void,
    ) -> Result<&Extent> {
        let key = [queue.addr(), mem.addr()];
        if !self.buffers.contains_key(&key) {
            let device = unsafe { self.queue(queue) }?.device();
            let region = unsafe { device.wrap_object(mem, device.app_queue.clone()) }?;
            self.buffers.insert(key, Extent::of_bytes(&self.engine.typed.0, region));
        }
        Ok(&self.buffers[&key])
    }

    /// At least the first `len` bytes behind a place's SVM or CUDA pointer.
    unsafe fn device_pointer(&mut self, place: &clferry_place, len: usize) -> Result<&Extent> {
        let key = [place.queue.addr(), place.host.addr()];
        if self.buffers.get(&key).is_none_or(|known| known.len < len) {
            let extent = if place.mem.addr() == CLFERRY_SVM {
                let device = unsafe { self.queue(place.queue) }?.device();
                unsafe { device.wrap_svm(place.host.cast::<u8>(), len, device.app_queue.clone()) }?
                    .extent
            } else {
                let address = place.host.expose_provenance() as u64;
                let region = unsafe { adopt_cuda(&self.engine.typed, place.queue, address, len) }?;
                Extent::of_bytes(&self.engine.typed.0, region)
            };
            self.buffers.insert(key, extent);
        }
        Ok(&self.buffers[&key])
    }

    /// `size` bytes from the place on.
    pub unsafe fn extent(&mut self, place: &clferry_place, size: usize) -> Result<Extent> {
        let &clferry_place { queue, mem, host, offset } = place;
        if size == 0 && !place.names_memory() {
            return Ok(Extent::of_bytes(&self.engine.typed.0, Region::empty()));
        }
        if place.is_device_pointer() {
            let end = add(offset, size)?;
            return unsafe { self.device_pointer(place, end) }?.slice::<u8>(offset..end);
        }
        if host.is_null() {
            let object = unsafe { self.memory_object(queue, mem) }?;
            refuse_image(&object.region)?;
            return object.slice::<u8>(offset..add(offset, size)?);
        }
        if !mem.is_null() {
            return Err(Error::Invalid("a place has both a buffer and a host pointer".into()));
        }
        if !queue.is_null() {
            unsafe { self.queue(queue) }?;
        }
        let address = add(host.expose_provenance(), offset)?;
        Ok(self.engine.pinned.find(address, size)?.unwrap_or_else(|| {
            Extent::of_bytes(
                &self.engine.typed.0,
                Region { storage: self.address_space.clone(), offset: address, len: size },
            )
        }))
    }

    pub unsafe fn add_pieces(&mut self, moves: &mut Moves, pieces: &[clferry_piece]) -> Result<()> {
        // A pointer does not tell its length. Taking its furthest use first adopts it only once.
        let ends =
            pieces.iter().flat_map(|piece| [(&piece.src, piece.size), (&piece.dst, piece.size)]);
        let pointers = ends.filter(|(place, _)| place.is_device_pointer());
        for (place, size) in
            pointers.sorted_by_key(|(place, size)| Reverse(place.offset.saturating_add(*size)))
        {
            // The loop below meets the same error, and names the piece.
            let _ = unsafe { self.extent(place, size) };
        }
        for &clferry_piece { ref src, ref dst, size } in pieces {
            let [src, dst] = [(src, SOURCE), (dst, DESTINATION)].map(|(place, end)| {
                let extent = unsafe { self.extent(place, size) }
                    .about(format_args!("piece {}: {end}", moves.count()))?;
                Ok::<_, Error>(moves.position(&extent.region.storage, extent.region.offset))
            });
            moves.add_piece(src?, dst?, size)?;
        }
        Ok(())
    }

    /// The bytes that a rectangle of `size` spans, and where it lies in them.
    pub unsafe fn rect(&mut self, end: &clferry_rect, size: [usize; 3]) -> Result<(Extent, Grid)> {
        let row_pitch = if end.row_pitch == 0 { size[0] } else { end.row_pitch };
        let grid = if end.slice_pitch == 0 {
            Grid::rows(row_pitch)
        } else {
            Grid::slices(row_pitch, end.slice_pitch)
        };
        let spanned =
            grid.at(end.origin).locate(size, 1, usize::MAX)?.map_or(0, |rect| rect.bounds().end);
        Ok((unsafe { self.extent(&end.place, spanned) }?, grid.at(end.origin)))
    }

    pub unsafe fn rect_move(
        &mut self,
        [src, dst]: [&clferry_rect; 2],
        size: [usize; 3],
    ) -> Result<Move> {
        let src = unsafe { self.rect(src, size) }.about(SOURCE)?;
        let dst = unsafe { self.rect(dst, size) }.about(DESTINATION)?;
        Extent::rect_move(&self.engine.typed.0, [(&src.0, src.1), (&dst.0, dst.1)], size, 1)
    }

    /// The image that a rectangle names, if it names one.
    unsafe fn image(&mut self, end: &clferry_rect) -> Result<Option<Extent>> {
        let clferry_rect { place, row_pitch, slice_pitch, .. } = end;
        if !place.host.is_null() || place.is_device_pointer() {
            return Ok(None);
        }
        let object = unsafe { self.memory_object(place.queue, place.mem) }?;
        match (object.region.storage.image(), place.offset | row_pitch | slice_pitch) {
            (Some(_), 1..) => {
                Err(Error::Invalid("the offset and the pitches of an image must be 0".into()))
            }
            (image, _) => Ok(image.map(|_| object.clone())),
        }
    }

    pub unsafe fn image_move(
        &mut self,
        ends: [&clferry_rect; 2],
        region: [usize; 3],
    ) -> Result<Move> {
        let images = unsafe {
            [self.image(ends[0]).about(SOURCE)?, self.image(ends[1]).about(DESTINATION)?]
        };
        let size = size_in_bytes(images.iter().flatten(), region)?;
        let mut rects = [None, None];
        for end in (0..2).filter(|&end| images[end].is_none()) {
            rects[end] = Some(unsafe { self.rect(ends[end], size) }.about(ENDS[end])?);
        }
        let ends = [0, 1].map(|end| match (&images[end], &rects[end]) {
            (Some(image), _) => ImageEnd::in_image(image, ends[end].origin),
            (_, Some((bytes, grid))) => ImageEnd::in_buffer(bytes, *grid, 1),
            (None, None) => unreachable!("an end that is no image has its rectangle"),
        });
        ImageEnd::move_between(&self.engine.typed.0, ends, region)
    }
}

#[cfg(feature = "cuda")]
pub unsafe fn adopt_cuda(
    engine: &crate::api::engine::Engine,
    stream: *mut c_void,
    address: u64,
    size: usize,
) -> Result<Region> {
    if size == 0 && address == 0 {
        return Ok(Region::empty());
    }
    unsafe { engine.adopt_cuda::<u8>(address, size, stream) }.map(|buffer| buffer.extent.region)
}

#[cfg(not(feature = "cuda"))]
pub unsafe fn adopt_cuda(
    _: &crate::api::engine::Engine,
    _: *mut c_void,
    _: u64,
    _: usize,
) -> Result<Region> {
    let problem = "a CUDA pointer was given, but this library was built without the feature `cuda`";
    Err(Error::bad_handle(cl3::error_codes::CL_INVALID_OPERATION, problem))
}

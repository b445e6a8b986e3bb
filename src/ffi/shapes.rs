//! Rectangles, batches and broadcasts, whose ends are an app's buffers or host memory.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::boundary::{self, array, guard};
use super::engine::clferry_engine;
use super::{cl_command_queue, cl_int, cl_mem};
use crate::batch::Batch;
use crate::buffer::{Buffer, Extent};
use crate::collective::Group;
use crate::error::{Error, Result};
use crate::interop::Queue;
use crate::plan::rect::Grid;
use crate::storage::Root;
use crate::units::add;

#[repr(C)]
pub struct clferry_place {
    queue: cl_command_queue,
    mem: cl_mem,
    host: *mut c_void,
    offset: usize,
}

#[repr(C)]
pub struct clferry_rect {
    place: clferry_place,
    origin: [usize; 3],
    row_pitch: usize,
    slice_pitch: usize,
}

#[repr(C)]
pub struct clferry_piece {
    src: clferry_place,
    dst: clferry_place,
    size: usize,
}

impl clferry_place {
    /// Of `size` bytes in host memory.
    fn address(&self, size: usize) -> Result<*mut u8> {
        add(add(self.host as usize, self.offset)?, size)?;
        Ok(self.host.wrapping_byte_add(self.offset).cast())
    }
}

/// Adopts each queue and buffer of a call once.
pub struct Adopted<'a> {
    ferry: &'a clferry_engine,
    memory: Arc<Root>,
    pub queues: FxHashMap<cl_command_queue, Queue>,
    buffers: FxHashMap<(cl_command_queue, cl_mem), Buffer<u8>>,
}

impl<'a> Adopted<'a> {
    pub fn new(ferry: &'a clferry_engine) -> Self {
        Self {
            ferry,
            memory: Root::new().into(),
            queues: FxHashMap::default(),
            buffers: FxHashMap::default(),
        }
    }

    unsafe fn queue(&mut self, queue: cl_command_queue) -> Result<&Queue> {
        Ok(match self.queues.entry(queue) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(unsafe { self.ferry.engine.wrap_queue(queue, false) }?)
            }
        })
    }

    /// The whole buffer, or `None` for host memory.
    unsafe fn buffer(&mut self, place: &clferry_place) -> Result<Option<Buffer<u8>>> {
        let &clferry_place { queue, mem, host, .. } = place;
        if !host.is_null() {
            if !mem.is_null() {
                return Err(Error::Invalid("a place has both a buffer and a host pointer".into()));
            }
            if !queue.is_null() {
                unsafe { self.queue(queue) }?;
            }
            return Ok(None);
        }
        if !self.buffers.contains_key(&(queue, mem)) {
            let buffer = unsafe { self.queue(queue)?.device().adopt_buffer(mem) }?;
            self.buffers.insert((queue, mem), buffer);
        }
        Ok(Some(self.buffers[&(queue, mem)].clone()))
    }

    /// `size` bytes from the place on.
    pub unsafe fn extent(&mut self, place: &clferry_place, size: usize) -> Result<Extent> {
        match unsafe { self.buffer(place) }? {
            Some(buffer) => Ok(buffer.slice(place.offset..add(place.offset, size)?)?.extent),
            None => unsafe { self.ferry.host(place.address(size)?.cast(), size, &self.memory) },
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_rect(
    engine: *mut clferry_engine,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let size = *region.cast::<[usize; 3]>().as_ref().ok_or_else(|| boundary::null("region"))?;
        let mut adopted = Adopted::new(ferry);
        let [src, dst] = [src, dst].map(|end| {
            let end = end.as_ref().ok_or_else(|| boundary::null("src or dst"))?;
            let row_pitch = if end.row_pitch == 0 { size[0] } else { end.row_pitch };
            let grid = if end.slice_pitch == 0 {
                Grid::rows(row_pitch)
            } else {
                Grid::slices(row_pitch, end.slice_pitch)
            }
            .at(end.origin);
            let spanned = grid.locate(size, 1, usize::MAX)?.map_or(0, |rect| rect.hull().end);
            Ok::<_, Error>((adopted.extent(&end.place, spanned)?, grid))
        });
        let (src, dst) = (src?, dst?);
        ferry.after(adopted.queues.values(), || {
            ferry.engine.copy_extents([(&src.0, src.1), (&dst.0, dst.1)], size, 1)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_batch(
    engine: *mut clferry_engine,
    pieces: *const clferry_piece,
    count: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        if count > Batch::MOST_PIECES {
            return Err(Error::Limit { what: "pieces", count, limit: Batch::MOST_PIECES });
        }
        let (mut batch, mut adopted) = (ferry.engine.batch(), Adopted::new(ferry));
        for clferry_piece { src, dst, size } in array(pieces, count, "pieces")? {
            match (adopted.buffer(src)?, adopted.buffer(dst)?) {
                (Some(x), Some(y)) => {
                    batch.copy(&x, src.offset..add(src.offset, *size)?, &y, dst.offset)
                }
                (None, Some(y)) => batch.upload_raw(src.address(*size)?, *size, &y, dst.offset),
                (Some(x), None) => batch.download_raw(&x, src.offset, dst.address(*size)?, *size),
                (None, None) => Err(Error::Invalid("a piece has host memory at both ends".into())),
            }?;
        }
        let batch = batch.prepare()?;
        ferry.after(adopted.queues.values(), || batch.start())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_broadcast(
    engine: *mut clferry_engine,
    src: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut adopted = Adopted::new(ferry);
        let src = adopted.extent(src.as_ref().ok_or_else(|| boundary::null("src"))?, size)?;
        let dsts = array(dsts, count, "dsts")?.iter().map(|dst| adopted.extent(dst, size));
        let dsts: Vec<_> = dsts.collect::<Result<_>>()?;
        let devices: Vec<_> = adopted.queues.values().map(|queue| queue.device().clone()).collect();
        let (group, dsts) = (Group::new(&ferry.engine, &devices), dsts.iter().collect::<Vec<_>>());
        ferry.after(adopted.queues.values(), || group.broadcast_extents(&src, &dsts))
    })
}

//! Rectangles, images and batches, whose ends are an app's buffers or host memory.

use super::boundary::{guard, piece_list, reference, triple};
use crate::api::image::{self, ImageEnd};
use crate::base::error::{About, DESTINATION, Error, SOURCE};
use crate::core::moves::{Moves, Operation};
use crate::ffi::engine::clferry_engine;
use crate::untyped::BlockingCall;
use crate::untyped::header::*;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_rect(
    engine: *mut clferry_engine,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut places = ferry.untyped.places();
        let plan = ferry.prepare_copy(places.rect_move(
            [reference(src, "src")?, reference(dst, "dst")?],
            triple(region, "region")?,
        )?)?;
        ferry.run(BlockingCall { plan, queues: places.queues })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_batch(
    engine: *mut clferry_engine,
    pieces: *const clferry_piece,
    count: usize,
) -> cl_int {
    guard(|| unsafe {
        let (ferry, pieces) = (clferry_engine::at(engine)?, piece_list(pieces, count)?);
        let (mut moves, mut places) = (Moves::new(Operation::Batch), ferry.untyped.places());
        places.add_pieces(&mut moves, pieces)?;
        if let Some(index) = pieces
            .iter()
            .position(|piece| piece.size > 0 && piece.src.mem.is_null() && piece.dst.mem.is_null())
        {
            return Err(Error::Invalid(format!("piece {index}: both ends are host memory")));
        }
        ferry.run(BlockingCall {
            plan: ferry.untyped.typed.0.prepare(&moves)?,
            queues: places.queues,
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_image(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_origin: *const usize,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_origin: *const usize,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut places = ferry.untyped.places();
        let mut image = |queue, mem, origin| {
            let object = places.memory_object(queue, mem)?.clone();
            image::require_image(&object).map(|()| (object, origin))
        };
        let src = image(src_queue, src, triple(src_origin, "src_origin")?).about(SOURCE)?;
        let dst = image(dst_queue, dst, triple(dst_origin, "dst_origin")?).about(DESTINATION)?;
        let ends = [&src, &dst].map(|(image, origin)| ImageEnd::in_image(image, *origin));
        let one = ImageEnd::move_between(&ferry.untyped.typed.0, ends, triple(region, "region")?)?;
        ferry.run(BlockingCall { plan: ferry.prepare_copy(one)?, queues: places.queues })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_image_rect(
    engine: *mut clferry_engine,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut places = ferry.untyped.places();
        let plan = ferry.prepare_copy(places.image_move(
            [reference(src, "src")?, reference(dst, "dst")?],
            triple(region, "region")?,
        )?)?;
        ferry.run(BlockingCall { plan, queues: places.queues })
    })
}

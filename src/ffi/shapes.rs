//! Rectangles, images and batches, whose ends are an app's buffers or host memory.

use super::boundary::{guard, triple};
use super::places::piece_list;
use super::{cl_command_queue, cl_int, cl_mem};
use crate::api::image::{self, ImageEnd};
use crate::base::error::{About, DESTINATION, Error, SOURCE};
use crate::core::moves::{Moves, Operation};
use crate::ffi::engine::clferry_engine;
use crate::ffi::places::{Places, clferry_piece, clferry_rect};

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_rect(
    engine: *mut clferry_engine,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut places = Places::new(ferry);
        let plan = ferry.prepare_copy(places.rect_move([src, dst], region)?)?;
        ferry.run(&places.queues, plan)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_batch(
    engine: *mut clferry_engine,
    pieces: *const clferry_piece,
    count: usize,
) -> cl_int {
    guard(|| unsafe {
        let (ferry, pieces) = (clferry_engine::at(engine)?, piece_list(pieces, count)?);
        let (mut moves, mut places) = (Moves::new(Operation::Batch), Places::new(ferry));
        places.add_pieces(&mut moves, pieces)?;
        if let Some(index) =
            pieces.iter().position(|piece| piece.src.mem.is_null() && piece.dst.mem.is_null())
        {
            return Err(Error::Invalid(format!("piece {index}: both ends are host memory")));
        }
        ferry.run(&places.queues, ferry.engine.0.prepare(&moves)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_image(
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
        let mut places = Places::new(ferry);
        let mut image = |queue, mem, origin| {
            let object = places.memory_object(queue, mem)?.clone();
            image::require_image(&object).map(|()| (object, origin))
        };
        let src = image(src_queue, src, triple(src_origin, "src_origin")?).about(SOURCE)?;
        let dst = image(dst_queue, dst, triple(dst_origin, "dst_origin")?).about(DESTINATION)?;
        let ends = [&src, &dst].map(|(image, origin)| ImageEnd::in_image(image, *origin));
        let one = ImageEnd::move_between(&ferry.engine.0, ends, triple(region, "region")?)?;
        ferry.run(&places.queues, ferry.prepare_copy(one)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_image_rect(
    engine: *mut clferry_engine,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let mut places = Places::new(ferry);
        let plan = ferry.prepare_copy(places.image_move([src, dst], region)?)?;
        ferry.run(&places.queues, plan)
    })
}

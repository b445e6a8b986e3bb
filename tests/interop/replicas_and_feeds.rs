//! Replicas and the feed from C.

use std::ptr::null_mut;

use cl_sys::*;

use crate::support::app::*;

type Fill = extern "C" fn(&mut u8, *mut u8, &mut usize) -> i32;

unsafe extern "C" {
    fn clferry_replica_create(engine: Raw, size: usize, replica: *mut Raw) -> i32;
    fn clferry_replica_use(
        replica: Raw,
        queue: Raw,
        offset: usize,
        size: usize,
        access: u32,
        mem: *mut Raw,
    ) -> i32;
    fn clferry_replica_evict(replica: Raw, queue: Raw) -> i32;
    fn clferry_replica_destroy(replica: Raw);
    fn clferry_feed_create(
        engine: Raw,
        queue: Raw,
        size: usize,
        ahead: usize,
        fill: Option<Fill>,
        data: *mut u8,
        feed: *mut Raw,
    ) -> i32;
    fn clferry_feed_next(feed: Raw, mem: *mut Raw, size: *mut usize) -> i32;
    fn clferry_feed_destroy(feed: Raw);
}

fn retained(mem: Raw) -> Owned {
    Owned::mem(|code| unsafe {
        *code = clRetainMemObject(mem);
        mem
    })
}

#[test]
fn a_replica_fetches_what_another_queue_has_written() {
    let (ferry, [a, b], mut replica) = (Ferry::new(&[]), app_contexts(0), null_mut());
    assert_eq!(unsafe { clferry_replica_create(ferry.0, 4, &raw mut replica) }, 0);
    let declare = |on: &AppContext, size, access| {
        let mut mem = null_mut();
        match unsafe { clferry_replica_use(replica, on.queue.0, 0, size, access, &raw mut mem) } {
            0 => Ok(retained(mem)),
            code => Err(code),
        }
    };
    let evict = |on: &AppContext| unsafe { clferry_replica_evict(replica, on.queue.0) };
    a.fill(&declare(&a, 3, 3).unwrap(), 3, 7, None);
    assert_eq!(evict(&a), CL_INVALID_VALUE);
    b.fill(&declare(&b, 2, 2).unwrap(), 1, 9, None);
    assert_eq!(a.read(&declare(&a, 4, 1).unwrap(), 4), [9, 7, 7, 0]);
    assert_eq!(evict(&a), 0);
    assert_eq!(b.read(&declare(&b, 4, 1).unwrap(), 4), [9, 7, 7, 0]);
    assert_eq!([declare(&b, 5, 1).err(), declare(&b, 1, 0).err()], [Some(CL_INVALID_VALUE); 2]);
    unsafe { clferry_replica_destroy(replica) };
}

#[test]
fn a_feed_gives_its_batches_and_then_its_end_or_the_callbacks_code() {
    /// Counts down, with a batch of that many bytes each time. It fails at 100.
    extern "C" fn fill(left: &mut u8, batch: *mut u8, size: &mut usize) -> i32 {
        *left -= 1;
        *size = (*left).into();
        unsafe { batch.write_bytes(*left, *size) };
        if *left == 100 { -77 } else { 0 }
    }
    let (ferry, [a, _], mut feed) = (Ferry::new(&[]), app_contexts(0), null_mut());
    for (first, last, code) in [(9, 1, 0), (103, 101, -77)] {
        let (mut left, mut mem, mut size) = (first + 1, null_mut(), 0);
        assert_eq!(
            unsafe {
                clferry_feed_create(
                    ferry.0,
                    a.queue.0,
                    128,
                    2,
                    Some(fill),
                    &raw mut left,
                    &raw mut feed,
                )
            },
            0
        );
        for number in (last..=first).rev() {
            assert_eq!(unsafe { clferry_feed_next(feed, &raw mut mem, &raw mut size) }, 0);
            assert_eq!(a.read(&retained(mem), size), vec![number; number.into()]);
        }
        assert_eq!(
            (unsafe { clferry_feed_next(feed, &raw mut mem, null_mut()) }, mem),
            (code, null_mut())
        );
        unsafe { clferry_feed_destroy(feed) };
    }
    assert_eq!(
        unsafe { clferry_feed_create(ferry.0, a.queue.0, 1, 1, None, null_mut(), &raw mut feed) },
        CL_INVALID_VALUE
    );
}

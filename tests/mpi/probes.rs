//! Probing for a message, and waiting for several requests.

use std::ptr::null_mut;

use clferry::mpi::Request;

use crate::c_api::*;
use crate::launch::*;
use crate::support::app::{Ferry, Raw};
use crate::support::places::host;
use crate::support::*;

unsafe extern "C" {
    fn clferry_request_wait_all(requests: *mut Raw, count: usize, statuses: Raw) -> i32;
    fn clferry_request_wait_any(
        requests: *mut Raw,
        count: usize,
        index: *mut usize,
        status: Raw,
    ) -> i32;
    fn clferry_probe(comm: Raw, rank: i32, tag: i32, status: Raw, size: *mut usize) -> i32;
}

mpi_test!(
    [Job { ranks: 3, ..TWO }, PAIRS[1]],
    fn particles_migrate_in_messages_whose_sizes_only_the_sender_knows() {
        let Rank { comm, device, rank, .. } = &join();
        assert_eq!(comm.iprobe(None, None).unwrap(), None);
        let particles = |from: i32, to: i32, tag: i32| {
            noise(from as u64, [0, 24, MIB + 8][(from + to + tag) as usize % 3])
        };
        let one = device.alloc::<u8>(1).unwrap();
        comm.broadcast(&one, 0).unwrap();
        let envelopes = || itertools::iproduct!(0..comm.size(), 0..3);
        let outgoing: Vec<_> = envelopes()
            .map(|(to, tag)| (device.upload(&particles(*rank, to, tag)).unwrap(), to, tag))
            .collect();
        let sends: Vec<_> =
            outgoing.iter().map(|(x, to, tag)| comm.isend(x, *to, *tag).unwrap()).collect();
        assert_eq!(comm.probe(0, 2).unwrap().bytes, particles(0, *rank, 2).len());
        let mut next_tags = vec![0; comm.size() as usize];
        for _ in envelopes() {
            let found = comm.probe(None, None).unwrap();
            assert_eq!(comm.iprobe(found.peer, None).unwrap(), Some(found));
            assert_eq!(found.tag, next_tags[found.peer as usize]);
            next_tags[found.peer as usize] += 1;
            let y = device.alloc::<u8>(found.bytes).unwrap();
            comm.recv(&y, found.peer, found.tag).unwrap();
            assert_holds(&y, &particles(found.peer, *rank, found.tag));
        }
        assert_eq!(Request::wait_all(&sends).unwrap().len(), outgoing.len());
        assert_eq!(comm.iprobe(None, None).unwrap(), None);
        assert!(comm.probe(comm.size(), None).is_err() && comm.probe(0, -5).is_err());
    }
);

mpi_test!(
    [TWO],
    fn a_probe_for_a_rank_that_has_left_fails() {
        let Rank { comm, first, .. } = join();
        if first {
            assert!(comm.probe(1, None).unwrap_err().to_string().contains("closed"));
        }
    }
);

mpi_test!(
    PAIRS,
    fn waits_for_several_requests_give_each_once_and_free_all_after_a_failure() {
        let ferry = Ferry::new(&[]);
        let (comm, mut bytes, mut requests) =
            (CComm::new(&ferry, &world()), [0u8; 3], [null_mut(); 4]);
        let (start, data, all) = (bytes.as_mut_ptr(), [7u8, 8], requests.as_mut_ptr());
        let send = |len, tag| {
            let mut request = null_mut();
            assert_eq!(
                unsafe {
                    clferry_isend(
                        comm.raw,
                        &host(data.as_ptr(), 0),
                        len,
                        comm.peer,
                        tag,
                        &raw mut request,
                    )
                },
                0
            );
            request
        };
        let any = || {
            let mut index = 99;
            (unsafe { clferry_request_wait_any(all, 3, &raw mut index, null_mut()) }, index)
        };
        unsafe {
            for tag in 0..3 {
                assert_eq!(
                    clferry_irecv(
                        comm.raw,
                        &host(start, tag),
                        1,
                        comm.peer,
                        tag as i32,
                        all.add(tag)
                    ),
                    0
                );
            }
            // Each send ends only once the other rank has its message, so the ranks keep in step.
            let first = send(1, 1);
            assert_eq!(
                (any(), *all.add(1), clferry_request_wait(first, null_mut())),
                ((0, 1), null_mut(), 0)
            );
            mpi::traits::CommunicatorCollectives::barrier(&world());
            (*all.add(1), *all.add(3)) = (send(2, 0), send(1, 2));
            assert_eq!(clferry_request_wait_all(all, 4, null_mut()), cl_sys::CL_INVALID_VALUE);
            assert_eq!(
                (*all.cast::<[Raw; 4]>(), *start.cast::<[u8; 3]>(), any()),
                ([null_mut(); 4], [0, 7, 7], (0, 3))
            );
            let mut size = 99;
            assert_eq!(
                (
                    clferry_probe(
                        comm.raw,
                        mpi::ffi::RSMPI_PROC_NULL,
                        0,
                        null_mut(),
                        &raw mut size
                    ),
                    size
                ),
                (0, 0)
            );
        }
    }
);

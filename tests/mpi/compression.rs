//! Compressed messages.

use clferry::{Compression, Engine, Error};

use crate::failures::under;
use crate::launch::*;
use crate::support::layer::tell;
use crate::support::*;

mpi_test!(
    PAIRS,
    fn segments_shrink_one_by_one_and_arrive_exactly() {
        let Rank { comm, device, rank, peer, .. } =
            join_with(Engine::builder().compression(Compression::Always));
        let data = |seed| {
            [compressible(seed, 16 * MIB), noise(seed, 8 * MIB), compressible(!seed, MIB + 3)]
                .concat()
        };
        let (x, y) =
            (device.upload(&data(rank as u64)).unwrap(), device.alloc::<u8>(25 * MIB + 3).unwrap());
        let requests = [comm.irecv(&y, peer, 0).unwrap(), comm.isend(&x, peer, 0).unwrap()];
        for status in requests.map(|request| request.wait().unwrap()) {
            assert!(
                status.bytes == y.len() && (8 * MIB..15 * MIB).contains(&status.link_bytes),
                "{status:?}"
            );
        }
        assert_holds(&y, &data(peer as u64));
    }
);

mpi_test!(
    [TWO],
    fn a_message_is_compressed_only_if_both_ranks_allow_it() {
        for allowing in 0..2 {
            let compression = if mpi::traits::Communicator::rank(&world()) == allowing {
                Compression::Auto
            } else {
                Compression::Off
            };
            let Rank { comm, device, peer, first, .. } =
                join_with(Engine::builder().compression(compression));
            let x = device.upload(&compressible(first.into(), MIB)).unwrap();
            let status = if first { comm.send(&x, peer, 0) } else { comm.recv(&x, peer, 0) };
            assert_eq!(status.unwrap().link_bytes, MIB);
            assert_holds(&x, &compressible(1, MIB));
        }
    }
);

mpi_test!(
    under(""),
    fn a_failure_of_the_codec_fails_both_ends_and_no_scratch_memory_fails_neither() {
        let Rank { comm, device, peer, first, .. } =
            join_with(Engine::builder().compression(Compression::Always));
        let x = device.upload(&compressible(first.into(), MIB)).unwrap();
        let message = |orders: [&str; 2]| {
            tell(orders[usize::from(!first)]);
            let status = if first { comm.send(&x, peer, 0) } else { comm.recv(&x, peer, 0) };
            tell("clear");
            status.map(|status| status.link_bytes)
        };
        let full = "fail clEnqueueFillBuffer";
        assert_eq!([message(["", full]).unwrap(), message([full, ""]).unwrap()], [MIB; 2]);
        assert!(
            message(["", "drop clEnqueueWriteBuffer"])
                .unwrap_err()
                .to_string()
                .contains("were damaged")
        );
        assert!(first || matches!(x.to_vec(), Err(Error::Damaged { .. })));
        let fails = "late clEnqueueNDRangeKernel";
        for orders in [[fails, ""], ["", fails], ["", "late clEnqueueWriteBuffer"]] {
            assert!(
                message(orders).unwrap_err().to_string().contains("CL_OUT_OF_RESOURCES"),
                "{orders:?}"
            );
        }
        assert!(message(["", ""]).unwrap() < MIB / 2);
        assert_holds(&x, &compressible(1, MIB));
    }
);

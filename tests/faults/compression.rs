//! Long compressed copies, when `auto` backs off, and what happens when a driver fails.

use clferry::{Buffer, Compression, Engine, Error, Report, Route};

use crate::layered_test;
use crate::support::faults::*;
use crate::support::layer::{count, tell};
use crate::support::*;

const GPUS: &str = "set gpus 2; set watch";

struct Ends(Engine, Buffer<u8>, Buffer<u8>);

impl Ends {
    fn new(compression: Compression, data: &[u8]) -> Self {
        let (engine, a, b) =
            setup_with(Engine::builder().route(Route::Staged).compression(compression));
        Self(engine, a.upload(data).unwrap(), b.alloc(data.len()).unwrap())
    }

    fn copy(&self) -> Result<Report, Error> {
        self.0.copy(&self.1, &self.2)?.wait()
    }

    /// Checks the bytes, and returns how many crossed the link.
    fn link_bytes(&self) -> usize {
        self.2.write(&vec![1; self.2.len()]).unwrap();
        let report = self.copy().unwrap();
        assert_holds(&self.2, &self.1.to_vec().unwrap());
        report.link_bytes
    }
}

layered_test!(
    GPUS,
    fn each_chunk_is_judged_by_itself_and_auto_runs_no_kernel_on_noise() {
        let data =
            [compressible(1, 8 * MIB), noise(2, 8 * MIB), compressible(3, 2 * MIB + 5)].concat();
        for (compression, kernels) in
            [(Compression::Off, 0), (Compression::Auto, 4), (Compression::Always, 5)]
        {
            let ends = Ends::new(compression, &data);
            tell("clear; delay clEnqueueNDRangeKernel us=1");
            let (fired, sent) = (count("fired"), ends.link_bytes());
            assert_eq!(count("fired") - fired, kernels);
            assert!(
                if kernels == 0 { sent == data.len() } else { (8 * MIB..12 * MIB).contains(&sent) },
                "{sent}"
            );
        }
        assert_eq!(count("violations"), 0);
    }
);

layered_test!(
    GPUS,
    fn auto_keeps_compressing_only_where_the_link_is_slower_than_the_kernels() {
        for (slow, pays) in
            [("clEnqueueNDRangeKernel", false), ("clEnqueueReadBuffer min=65536", true)]
        {
            let ends = Ends::new(Compression::Auto, &compressible(1, MIB));
            tell(&format!("clear; delay {slow} us=1000000"));
            (0..4).for_each(|_| assert!(ends.copy().unwrap().link_bytes < MIB));
            assert_eq!(ends.copy().unwrap().link_bytes < MIB, pays);
        }
    }
);

layered_test!(
    GPUS,
    fn the_long_moves_of_an_exchange_are_compressed() {
        let Ends(engine, x, y) = &Ends::new(Compression::Always, &compressible(1, MIB));
        y.write(&compressible(2, MIB)).unwrap();
        let mut exchange = engine.exchange();
        exchange.add(x, y).and_then(|()| exchange.add(y, x)).unwrap();
        for seeds in [[2, 1], [1, 2]] {
            let report = if seeds[0] == 1 {
                exchange.run()
            } else {
                exchange.start().and_then(|()| exchange.wait())
            };
            assert!(report.unwrap().link_bytes < MIB);
            assert_holds(x, &compressible(seeds[0], MIB));
            assert_holds(y, &compressible(seeds[1], MIB));
        }
    }
);

layered_test!(
    GPUS,
    fn without_a_compiler_or_scratch_memory_the_bytes_go_plain() {
        let orders = [
            "fail clCreateBuffer",
            "late clEnqueueFillBuffer device=0",
            "fail clEnqueueFillBuffer device=1",
            "set no-compiler",
        ];
        for order in orders {
            all_is_released(|| {
                let ends = Ends::new(Compression::Always, &compressible(1, 64 * KIB));
                tell(order);
                assert_eq!(ends.link_bytes(), 64 * KIB, "{order}");
                tell("clear");
            });
        }
    }
);

layered_test!(
    GPUS,
    fn a_stream_that_does_not_arrive_is_an_error() {
        let ends = Ends::new(Compression::Always, &compressible(1, 64 * KIB));
        tell("drop clEnqueueWriteBuffer");
        assert!(matches!(ends.copy(), Err(Error::Corrupted)));
        tell("clear");
        assert!(matches!(ends.2.to_vec(), Err(Error::Damaged { .. })));
        assert!(ends.link_bytes() < 32 * KIB);
    }
);

layered_test!(
    GPUS,
    fn any_failed_command_or_cancel_leaves_no_wrong_byte() {
        all_is_released(|| {
            let data = compressible(1, 64 * KIB);
            let ends @ Ends(engine, x, y) = &Ends::new(Compression::Always, &data);
            let calls = ["clEnqueueNDRangeKernel", "clEnqueueRead", "clEnqueueWriteBuffer"];
            let faults = calls.map(|call| [format!("fail {call}"), format!("late {call}")]);
            let faults: Vec<_> = faults
                .iter()
                .flatten()
                .map(String::as_str)
                .chain(["fail clSetKernelArg"])
                .collect();
            fail_calls(
                &faults,
                engine,
                &[y],
                &data,
                || assert_holds(x, &data),
                || ends.copy().map(drop),
            );
            assert_eq!(
                cancel_at_each_command("hold *", engine, &[y], &data, || engine.copy(x, y)),
                8
            );
        });
    }
);

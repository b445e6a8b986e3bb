//! What collectives and replicas ask of the driver, and what they do when it fails.

use clferry::{Engine, Error, Reduction, Route};

use crate::layered_test;
use crate::support::faults::fail_each_call;
use crate::support::layer::{count, tell};
use crate::support::*;

layered_test!(
    "set gpus 2",
    fn a_staged_broadcast_reads_once_and_each_of_its_calls_can_fail() {
        faults::all_is_released(|| {
            let engine = Engine::builder().route(Route::Staged).build().unwrap();
            let devices = ["0", "1", "0", "1"].map(|name| engine.open(name).unwrap());
            let (group, data) = (engine.group(&devices).unwrap(), noise(1, MIB));
            let buffers = devices.each_ref().map(|device| device.upload(&data).unwrap());
            let commands = || ["clEnqueueReadBuffer", "clEnqueueWriteBuffer"].map(count);
            let (before, work) =
                (commands(), || group.broadcast(&buffers[0], &buffers)?.wait().map(drop));
            work().unwrap();
            assert_eq!(
                [0, 1].map(|i| commands()[i] - before[i]),
                [2, 6],
                "two chunks, to three others"
            );
            fail_each_call(
                &engine,
                &[&buffers[1], &buffers[2], &buffers[3]],
                &data,
                || assert_holds(&buffers[0], &data),
                work,
            );
        });
    }
);

layered_test!(
    "set gpus 2",
    fn each_call_of_an_all_reduce_can_fail() {
        faults::all_is_released(|| {
            let (engine, a, b) = setup();
            let group = engine.group(&[a.clone(), b.clone()]).unwrap();
            let srcs =
                [a.upload(&[0x0101_0101u32; 5]).unwrap(), b.upload(&[0x0202_0202; 5]).unwrap()];
            let bytes = [&a, &b].map(|device| device.alloc::<u8>(20).unwrap());
            // SAFETY: the buffers are live, and only the engine uses them.
            let dsts = bytes
                .each_ref()
                .map(|x| unsafe { x.device().adopt_buffer::<u32>(x.raw()) }.unwrap());
            let intact = || assert_eq!(srcs[1].to_vec().unwrap(), [0x0202_0202; 5]);
            let work = || group.all_reduce(Reduction::Sum, &srcs, &dsts)?.wait().map(drop);
            fail_each_call(&engine, &[&bytes[0], &bytes[1]], &[3; 20], intact, work);
        });
    }
);

layered_test!(
    "set gpus 1",
    fn f64_on_a_device_without_it_is_refused_in_words() {
        let (engine, a, b) = setup();
        let buffers = [&a, &b].map(|device| device.upload(&[1.0f64; 2]).unwrap());
        let refused = engine.group(&[a, b]).unwrap().all_reduce(Reduction::Sum, &buffers, &buffers);
        assert!(
            matches!(refused, Err(Error::Invalid(text)) if text.contains("device 0") && text.contains("f64"))
        );
    }
);

layered_test!(
    "",
    fn a_replica_loses_nothing_to_a_failed_fetch() {
        let (engine, a, b) = setup();
        let mut replica = engine.replica::<u8>(4).unwrap();
        replica.overwrite(&a, ..).unwrap().write(&[1, 2, 3, 4]).unwrap();
        tell("late clEnqueueWriteBuffer device=1");
        assert!(matches!(replica.read(&b, ..).unwrap().to_vec(), Err(Error::Damaged { .. })));
        assert!(replica.modify(&b, ..).is_err() && replica.evict(&a).is_err());
        tell("clear");
        assert_eq!(count("fired"), 3);
        replica.evict(&a).unwrap();
        assert_holds(&replica.read(&b, ..).unwrap(), &[1, 2, 3, 4]);
    }
);

layered_test!(
    "set gpus 1",
    fn a_replica_fetches_from_the_cheapest_holder() {
        let (engine, gpu, cpu) = setup();
        let (target, mut replica) =
            (engine.open("0").unwrap(), engine.replica::<u8>(8 * MIB).unwrap());
        replica.overwrite(&cpu, ..).unwrap().write(&vec![5; 8 * MIB]).unwrap();
        replica.read(&gpu, ..).unwrap().to_vec().unwrap();
        // By the built-in costs, one GPU is nearer to another than the CPU device is.
        tell("fail clEnqueue device=1");
        assert_holds(&replica.read(&target, ..).unwrap(), &vec![5; 8 * MIB]);
    }
);

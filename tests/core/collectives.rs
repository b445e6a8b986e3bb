//! Collectives and replicas on 1 to 5 contexts, held to a host model by seeded random sequences.

use std::ops::Range;

use clferry::{Buffer, Device, Engine, Error, Group, Number, Reduction, Route};

use crate::support::*;

/// Each device of the machine's in turn, if the pair under test was not named.
fn open(builder: clferry::EngineBuilder, count: usize) -> (Engine, Vec<Device>, Group) {
    let (engine, named) =
        (builder.build().unwrap(), std::env::var_os("CLFERRY_TEST_FROM").is_some());
    let all = clferry::devices()
        .unwrap()
        .iter()
        .filter(|info| info.has_opencl)
        .map(|info| info.index.to_string());
    let selectors = if named { selectors().into() } else { all.collect::<Vec<_>>() };
    let devices: Vec<_> =
        selectors.iter().cycle().take(count).map(|name| engine.open(name).unwrap()).collect();
    let group = engine.group(&devices).unwrap();
    (engine, devices, group)
}

#[test]
fn random_collectives_with_no_waits_match_the_model() {
    for count in 1..=5 {
        let builder =
            Engine::builder().pinned_budget(if count % 2 == 0 { 16 * KIB } else { 4 * MIB });
        let ((_engine, devices, group), mut random) = (open(builder, count), Random(count as u64));
        let slow = devices.iter().any(|device| device.info().platform == "Oclgrind");
        let room = if slow { 3000 } else { 400_000 };
        // Each collective reads one of a device's two buffers, and writes the other.
        let mut models: Vec<[Vec<u32>; 2]> = (0..count)
            .map(|_| [0, 1].map(|_| (0..room).map(|_| random.word() as u32).collect()))
            .collect();
        let buffers: Vec<_> = devices
            .iter()
            .zip(&models)
            .map(|(d, model)| [0, 1].map(|side| d.upload(&model[side]).unwrap()))
            .collect();
        for turn in 0..32 {
            let (from, to, root) = (turn / 8 % 2, 1 - turn / 8 % 2, random.below(count));
            let most = if random.below(3) == 0 { 4 } else { room / (count + 1) };
            let lens: Vec<_> = (0..count).map(|_| random.below(most)).collect();
            let (len, total) = (lens[0], lens.iter().sum());
            let part = |rank: usize| lens[..rank].iter().sum()..lens[..=rank].iter().sum();
            let one =
                |rank: usize, side: usize, len: usize| buffers[rank][side].slice(..len).unwrap();
            let each = |side, len: &dyn Fn(usize) -> usize| {
                (0..count).map(|rank| one(rank, side, len(rank))).collect::<Vec<_>>()
            };
            let source = |rank: usize, range: Range<usize>| models[rank][from][range].to_vec();
            let joined = |range: &dyn Fn(usize) -> Range<usize>| {
                (0..count).flat_map(|rank| source(rank, range(rank))).collect::<Vec<_>>()
            };
            let sum = |range: Range<usize>| {
                range
                    .map(|i| models.iter().fold(0, |sum: u32, m| sum.wrapping_add(m[from][i])))
                    .collect::<Vec<_>>()
            };
            let only_root = |rank, values| if rank == root { values } else { Vec::new() };

            let result = |rank: usize| match turn % 8 {
                0 => source(root, 0..len),
                1 => source(root, part(rank)),
                2 => only_root(rank, joined(&|other| 0..lens[other])),
                3 => joined(&|other| 0..lens[other]),
                4 => joined(&|other| group.share(lens[other], rank)),
                5 => only_root(rank, sum(0..len)),
                6 => sum(part(rank)),
                _ => sum(0..len),
            };
            let results: Vec<_> = (0..count).map(result).collect();
            let (dsts, uneven) =
                (each(to, &|rank| results[rank].len()), each(from, &|rank| lens[rank]));
            match turn % 8 {
                0 => group.broadcast(&one(root, from, len), &dsts),
                1 => group.scatter(&one(root, from, total), &dsts),
                2 => group.gather(&uneven, &dsts[root]),
                3 => group.all_gather(&uneven, &dsts),
                4 => group.all_to_all(&uneven, &dsts),
                5 => group.reduce(Reduction::Sum, &each(from, &|_| len), &dsts[root]),
                6 => group.reduce_scatter(Reduction::Sum, &each(from, &|_| total), &dsts),
                _ => group.all_reduce(Reduction::Sum, &each(from, &|_| len), &dsts),
            }
            .unwrap();
            for (model, (result, pair)) in models.iter_mut().zip(results.iter().zip(&buffers)) {
                model[to][..result.len()].copy_from_slice(result);
                if random.below(2) == 0 {
                    assert_same(&pair[to].to_vec().unwrap(), &model[to]);
                }
            }
        }
        buffers
            .iter()
            .flatten()
            .zip(models.iter().flatten())
            .for_each(|(x, model)| assert_same(&x.to_vec().unwrap(), model));
    }
}

/// Every operation, in place, against the same fold on the host, bit for bit.
fn reduces<T: Number>(
    group: &Group,
    devices: &[Device],
    make: fn(u64) -> T,
    folds: [fn(T, T) -> T; 4],
) {
    let mut random = Random(7);
    for (reduction, fold) in
        [Reduction::Sum, Reduction::Product, Reduction::Min, Reduction::Max].into_iter().zip(folds)
    {
        let data: Vec<Vec<T>> =
            devices.iter().map(|_| (0..1001).map(|_| make(random.word())).collect()).collect();
        let buffers: Vec<Buffer<T>> =
            devices.iter().zip(&data).map(|(device, data)| device.upload(data).unwrap()).collect();
        match group.all_reduce(reduction, &buffers, &buffers) {
            Err(Error::Invalid(text)) if text.contains("no double precision") => return,
            submitted => submitted.unwrap(),
        };
        let expected: Vec<_> =
            (0..1001).map(|i| data.iter().map(|values| values[i]).reduce(fold).unwrap()).collect();
        buffers.iter().for_each(|x| {
            assert_same::<u8>(
                bytemuck::cast_slice(&x.to_vec().unwrap()),
                bytemuck::cast_slice(&expected),
            )
        });
    }
}

#[test]
fn every_operation_and_type_gives_the_bits_of_a_fold_in_the_groups_order() {
    let (_engine, devices, group) = open(Engine::builder(), 3);
    macro_rules! integers {
        ($($type:ty),*) => {
            $(reduces::<$type>(&group, &devices, |bits| bits as $type, [<$type>::wrapping_add, <$type>::wrapping_mul, Ord::min, Ord::max]);)*
        };
    }
    integers!(i32, u32, i64, u64);
    reduces(
        &group,
        &devices,
        |bits| bits as i32 as f32 / 777.0,
        [|a, b| a + b, |a, b| a * b, f32::min, f32::max],
    );
    reduces(
        &group,
        &devices,
        |bits| bits as i64 as f64 / 777.0,
        [|a, b| a + b, |a, b| a * b, f64::min, f64::max],
    );

    let values = [f32::NAN, 2.0, f32::NAN];
    let buffers: Vec<_> = devices
        .iter()
        .zip(values)
        .map(|(device, value)| device.upload(&[value]).unwrap())
        .collect();
    group.reduce(Reduction::Min, &buffers, &buffers[2]).unwrap();
    assert_eq!(buffers[2].to_vec().unwrap(), [2.0]);
}

#[test]
fn halves_are_combined_in_single_precision_and_rounded_once() {
    let (_engine, devices, group) = open(Engine::builder(), 4);
    macro_rules! check {
        ($($type:ty),*) => {$(
            // Every exponent occurs, apart from those whose sums a device may flush to zero in single precision.
            let value = |rank: usize, at: usize| {
                let value = <$type>::from_bits(Random((rank << 20 | at) as u64).word() as u16);
                if value.to_f32().abs() < 1e-30 { <$type>::ZERO } else { value }
            };
            let folds: [(_, fn(_, _) -> f32, _); 3] =
                [(Reduction::Sum, |a, b| a + b, 1.0), (Reduction::Mean, |a, b| a + b, 4.0), (Reduction::Min, f32::min, 1.0)];
            for (reduction, fold, divisor) in folds {
                let upload = |rank: usize| devices[rank].upload(&(0..5001).map(|at| value(rank, at)).collect::<Vec<_>>());
                let buffers = [0, 1, 2, 3].map(|rank| upload(rank).unwrap());
                group.all_reduce(reduction, &buffers, &buffers).unwrap();
                for (at, found) in buffers[1].to_vec().unwrap().into_iter().enumerate() {
                    let wide = (0..4).map(|rank| value(rank, at).to_f32()).reduce(fold).unwrap();
                    let expected = <$type>::from_f32(wide / divisor);
                    assert!(found == expected || found.is_nan() && expected.is_nan(), "{reduction:?} at {at}: {found}, not {expected}");
                }
            }
        )*};
    }
    check!(half::f16, half::bf16);
    let integers = [0, 1, 2, 3].map(|rank| devices[rank].upload(&[1]).unwrap());
    assert!(matches!(
        group.all_reduce(Reduction::Mean, &integers, &integers),
        Err(Error::Invalid(_))
    ));
}

#[test]
fn what_does_not_fit_is_refused_before_anything_moves() {
    let (engine, devices, group) = open(Engine::builder(), 2);
    let buffers = |lens: [usize; 2], value| {
        [0, 1].map(|rank| devices[rank].upload(&vec![value; lens[rank]]).unwrap())
    };
    let (srcs, dsts, sum) = (buffers([4, 4], 1u32), buffers([4, 3], 9), Reduction::Sum);
    for refused in [
        group.broadcast(&srcs[0], &dsts),
        group.scatter(&srcs[0], &dsts),
        group.gather(&srcs, &dsts[0]),
        group.all_gather(&srcs, &dsts),
        group.all_to_all(&srcs, &dsts),
        group.reduce(sum, &dsts, &srcs[0]),
        group.reduce_scatter(sum, &srcs, &dsts),
        group.all_reduce(sum, &srcs, &dsts),
    ] {
        assert!(matches!(refused, Err(Error::LengthMismatch { .. })));
    }
    let shifted =
        |range: Range<usize>| srcs.each_ref().map(|src| src.slice(range.clone()).unwrap());
    assert!(matches!(
        group.all_reduce(sum, &shifted(0..3), &shifted(1..4)),
        Err(Error::Overlap { .. })
    ));
    assert!(matches!(group.all_to_all(&srcs, &srcs), Err(Error::Overlap { .. })));
    assert!(matches!(group.broadcast(&srcs[0], &srcs[..1]), Err(Error::Invalid(_))));
    assert!(matches!(
        group.broadcast(&srcs[0], &[srcs[1].clone(), srcs[0].clone()]),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(engine.group(&[]), Err(Error::Invalid(_))));
    assert_eq!((srcs[1].to_vec().unwrap(), dsts[0].to_vec().unwrap()), (vec![1; 4], vec![9; 4]));
}

#[test]
fn random_uses_of_a_replica_see_the_model_and_move_only_what_is_stale() {
    const LEN: usize = 500;
    for count in 2..=5 {
        let ((engine, devices, _), mut random) =
            (open(Engine::builder(), count), Random(count as u64));
        let (mut replica, mut model) = (engine.replica::<u16>(LEN).unwrap(), vec![0; LEN]);
        // For each device that has a copy, which elements are stale; and which were ever written.
        let (mut stale, mut written) = (vec![None::<Vec<bool>>; count], vec![false; LEN]);
        for turn in 1..300 {
            let (rank, start, action) = (random.below(count), random.below(LEN), random.below(12));
            let (device, range) =
                (&devices[rank], start..start + random.below((LEN - start).min(150) + 1));
            let before = replica.counters().bytes_moved;
            if action == 0 {
                let alone = stale[rank].is_some()
                    && stale.iter().flatten().count() == 1
                    && written.contains(&true);
                assert_eq!(replica.evict(device).is_err(), alone);
                if !alone {
                    // The model does not know who inherited, so it has everyone catch up.
                    stale[rank] = None;
                    for (own, device) in stale
                        .iter_mut()
                        .zip(&devices)
                        .filter_map(|(own, d)| Some((own.as_mut()?, d)))
                    {
                        assert_same(&replica.read(device, ..).unwrap().to_vec().unwrap(), &model);
                        own.fill(false);
                    }
                }
                continue;
            }
            let own = &mut stale[rank].get_or_insert_with(|| written.clone())[range.clone()];
            let needed = if (5..8).contains(&action) {
                0
            } else {
                own.iter().filter(|&&stale| stale).count()
            };
            own.fill(false);
            let buffer = match action {
                1 => replica.prefetch(device, range.clone()).map(|()| None),
                2..5 => replica.modify(device, range.clone()).map(Some),
                5..8 => replica.overwrite(device, range.clone()).map(Some),
                _ => replica.read(device, range.clone()).map(Some),
            };
            assert_eq!(replica.counters().bytes_moved - before, 2 * needed as u64);
            let Some(buffer) = buffer.unwrap() else { continue };
            if !(5..8).contains(&action) {
                assert_same(&buffer.to_vec().unwrap(), &model[range.clone()]);
            }
            if action < 8 {
                model[range.clone()].fill(turn);
                written[range.clone()].fill(true);
                buffer.write(&model[range.clone()]).unwrap();
                let others = stale.iter_mut().enumerate().filter(|other| other.0 != rank);
                others
                    .filter_map(|other| other.1.as_mut())
                    .for_each(|other| other[range.clone()].fill(true));
            }
        }
        assert!(matches!(replica.read(&devices[0], ..LEN + 1), Err(Error::OutOfBounds { .. })));
    }
}

#[test]
fn an_estimate_names_the_route_and_grows_with_the_size() {
    let (engine, a, b) = setup();
    let (x, y) = (a.alloc::<u8>(16 * MIB).unwrap(), b.alloc::<u8>(16 * MIB).unwrap());
    let [short, long, endless] =
        [KIB, 16 * MIB, usize::MAX].map(|bytes| engine.estimate(&a, &b, bytes).unwrap());
    assert!(short.time < long.time && long.time < endless.time);
    assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, long.route);
    assert_eq!(engine.estimate(&a, &a, MIB).unwrap().route, Route::Local);
}

#[test]
fn the_work_of_a_prefetch_does_not_grow_with_those_that_are_pending() {
    // This thread's own CPU time does not depend on what else the machine is doing.
    let cpu_seconds = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it is given a valid place for the result.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
    };
    let ((engine, a, b), data) = (setup(), noise(1, 6000));
    let mut replica = engine.replica::<u8>(data.len()).unwrap();
    replica.read(&b, ..).unwrap();
    let gate = Gate::before_writing(&engine, &replica.overwrite(&a, ..).unwrap(), &data);
    let mut cost_of = |tiles: std::ops::Range<usize>| {
        let began = cpu_seconds();
        tiles.for_each(|tile| replica.prefetch(&b, tile..=tile).unwrap());
        cpu_seconds() - began
    };
    let costs: Vec<_> = (0..60).map(|step| cost_of(100 * step..100 * (step + 1))).collect();
    gate.open();
    assert_holds(&replica.read(&b, ..).unwrap(), &data);
    let least = |costs: &[f64]| costs.iter().copied().fold(f64::MAX, f64::min);
    assert!(least(&costs[50..]) < 4.0 * least(&costs[..10]), "{costs:?}");
}

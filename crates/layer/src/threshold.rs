//! Decides from which size clferry is quicker than a driver's own reads and writes, by timing both.

use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use clferry::Device;
use clferry::untyped::Direction;
use clferry::untyped::layer;
use opencl_sys::{CL_SUCCESS, CL_TRUE};

use crate::objects::ContextReference;
use crate::pins::{self, HostRange};
use crate::{Raw, device, engine, lock};
use clferry::untyped::layer::summary::{self, Reason};

const MIB: usize = 1 << 20;

/// The sizes that are timed. No driver is known on which shorter calls would gain.
const SIZES: [usize; 4] = [2 * MIB, 4 * MIB, 8 * MIB, 32 * MIB];

/// Starting the engine and timing the driver take some tens of milliseconds. That is spent only on a
/// program whose long calls have added up to this much.
const WORTH_STARTING: usize = 64 * MIB;

/// A call that does not block needs a barrier, which costs about half a millisecond.
const WORTH_A_BARRIER: usize = 16 * MIB;

/// How much quicker clferry must be. This also covers the markers around a call.
const MARGIN: f64 = 1.3;

static ALWAYS: LazyLock<bool> = LazyLock::new(|| summary::is_set(summary::ALWAYS));

/// What is known for each device, and each direction.
static TIMINGS: Mutex<BTreeMap<(usize, Direction), Timing>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
enum Timing {
    InBackground,
    /// The driver's other calls are never taken, so it is not timed behind the program's back.
    LeftToABlockingCall,
    /// The least size that gains.
    Least(usize),
}

/// Whether the program's call may take its time.
#[derive(Clone, Copy, PartialEq)]
pub enum Blocking {
    Yes,
    No,
}

/// Whether `--always` is on.
pub fn takes_all() -> bool {
    *ALWAYS
}

pub fn is_too_short(bytes: usize) -> bool {
    bytes < SIZES[0] && !*ALWAYS
}

pub fn is_worth_a_barrier(bytes: usize) -> bool {
    bytes >= WORTH_A_BARRIER || *ALWAYS
}

/// The device as the engine has it, unless the driver would be as quick. Must be called within
/// `as_own_calls`.
pub fn device_if_quicker(
    context: Raw,
    device: Raw,
    bytes: usize,
    direction: Direction,
    blocking: Blocking,
) -> Result<Device, Reason> {
    static SEEN: AtomicUsize = AtomicUsize::new(0);

    if *ALWAYS {
        return adopt(context, device);
    }
    if device::is_cpu(device) {
        return Err(Reason::InHostMemory);
    }
    if SEEN.load(Relaxed) < WORTH_STARTING {
        let counted = bytes.min(WORTH_STARTING);
        if SEEN.fetch_add(counted, Relaxed) + counted < WORTH_STARTING {
            return Err(Reason::NotStarted);
        }
    }
    let key = (device as usize, direction);
    let known = lock(&TIMINGS).get(&key).copied();
    let least = match (known, blocking) {
        (Some(Timing::Least(least)), _) => least,
        // No lock is held meanwhile, so threads that come at once each measure.
        (_, Blocking::Yes) => measure_and_remember(context, key),
        (Some(Timing::InBackground), Blocking::No) => return Err(Reason::NotStarted),
        (Some(Timing::LeftToABlockingCall), Blocking::No) => return Err(Reason::NotBlocking),
        (None, Blocking::No) => {
            measure_in_background(context, key);
            return Err(Reason::NotStarted);
        }
    };
    if bytes < least { Err(Reason::DriverAsQuick) } else { adopt(context, device) }
}

fn adopt(context: Raw, device: Raw) -> Result<Device, Reason> {
    // SAFETY: the program holds the context, and has made a queue or a buffer for the device there.
    unsafe { engine::get()?.adopt_device(context, device) }.or(Err(Reason::Failed))
}

fn measure_in_background(context: Raw, key: (usize, Direction)) {
    lock(&TIMINGS).entry(key).or_insert(Timing::InBackground);
    let context = ContextReference::new(context);
    let measure = move || match adopt(context.raw(), key.0 as Raw) {
        Ok(device) if !layer::allows_barriers(&device) => {
            remember(key, Timing::LeftToABlockingCall)
        }
        _ => _ = measure_and_remember(context.raw(), key),
    };
    // The thread's name makes its calls count as the engine's.
    if !layer::spawn("clferry-layer", measure) {
        lock(&TIMINGS).remove(&key);
    }
}

/// A device that cannot be adopted gets 0, so that its calls go on to report the failure.
fn measure_and_remember(context: Raw, key @ (device, direction): (usize, Direction)) -> usize {
    let device = adopt(context, device as Raw);
    let least = device.map_or(0, |device| measure(&device, direction).unwrap_or(usize::MAX));
    remember(key, Timing::Least(least));
    least
}

/// The first size that has been measured stays.
fn remember(key: (usize, Direction), timing: Timing) {
    let mut all = lock(&TIMINGS);
    if !matches!(all.get(&key), Some(Timing::Least(_))) {
        all.insert(key, timing);
    }
}

/// The least of `SIZES` at which clferry wins, in a queue and a buffer of our own.
fn measure(device: &Device, direction: Direction) -> Option<usize> {
    let (context, id) = (device.raw_context(), device.raw_device());
    let queue = next!(clCreateCommandQueue(context, id, 0, null_mut()));
    (!queue.is_null()).then_some(())?;
    let wins = |&size: &usize| {
        let Ok(buffer) = device.alloc::<u8>(size) else { return false };
        let (mem, mut host) = (buffer.raw(), vec![0; size]);
        let theirs = best_time(&mut host, |host| {
            // New memory may lie where a pin has gone stale.
            let range = HostRange::linear(host.as_ptr().addr(), size);
            let Some(_admission) = pins::try_admit(&range, None, Blocking::Yes) else {
                return false;
            };
            let host = host.as_mut_ptr().cast();
            let code = match direction {
                Direction::Write => next!(clEnqueueWriteBuffer(
                    queue,
                    mem,
                    CL_TRUE,
                    0,
                    size,
                    host,
                    0,
                    null(),
                    null_mut()
                )),
                Direction::Read => next!(clEnqueueReadBuffer(
                    queue,
                    mem,
                    CL_TRUE,
                    0,
                    size,
                    host,
                    0,
                    null(),
                    null_mut()
                )),
            };
            code == CL_SUCCESS && next!(clFinish(queue)) == CL_SUCCESS
        });
        let ours = best_time(&mut host, |host| {
            if direction.is_write() { buffer.write(host) } else { buffer.read(host) }.is_ok()
        });
        theirs.zip(ours).is_some_and(|(theirs, ours)| ours.mul_f64(MARGIN) < theirs)
    };
    let least = SIZES.into_iter().find(wins);
    next!(clReleaseCommandQueue(queue));
    least
}

/// The first run pays for allocating and pinning. Each follows a pause, as a program's calls do, in
/// which the engine's threads fall asleep. The memory has just been written, since memory that a program
/// leaves as it is gets pinned instead. An exit ends the timing.
fn best_time(host: &mut [u8], mut run: impl FnMut(&mut [u8]) -> bool) -> Option<Duration> {
    (0..3).try_fold(Duration::MAX, |best, _| {
        thread::sleep(Duration::from_millis(1));
        host.fill(1);
        let began = Instant::now();
        (!layer::is_exiting() && run(host)).then(|| best.min(began.elapsed()))
    })
}

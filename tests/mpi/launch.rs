//! Starts jobs, and sets a rank up. `MPIEXEC` names another launcher.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::thread::ThreadId;

use clferry::mpi::{Communicator, Path};
use clferry::{Device, Engine, EngineBuilder};
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator as _;
use mpi::{Threading, ffi};

use crate::support::layer;

#[derive(Clone, Copy)]
pub struct Job {
    pub ranks: usize,
    /// MPI uses TCP on loopback, and the path between nodes is forced.
    pub tcp: bool,
    /// MPI runs at `MPI_THREAD_MULTIPLE`.
    pub any_thread: bool,
    /// Orders for the test layer.
    pub layer: Option<&'static str>,
    /// Settings for the CUDA stand-in.
    #[allow(dead_code, reason = "only with the feature `cuda`")]
    pub cuda: Option<&'static str>,
}

pub const TWO: Job = Job { ranks: 2, tcp: false, any_thread: false, layer: None, cuda: None };
pub const PAIRS: [Job; 2] = [TWO, Job { tcp: true, ..TWO }];
pub const ALL: [Job; 4] =
    [PAIRS[0], PAIRS[1], Job { ranks: 4, ..TWO }, Job { ranks: 4, ..PAIRS[1] }];

const ANY_THREAD: &str = "CLFERRY_TEST_ANY_THREAD";

impl Job {
    pub fn run(&self, test: &str) {
        // Ranks spin, so two jobs at once would starve each other on a small machine.
        static ALONE: Mutex<()> = Mutex::new(());
        let (_alone, ranks) = (ALONE.lock(), self.ranks.to_string());
        let mut command = Command::new("timeout");
        command.args(["120", &std::env::var("MPIEXEC").unwrap_or("mpiexec".into()), "-n", &ranks]);
        // The launcher loads OpenCL too, and the Khronos loader cuts this variable at its first colon.
        if let (Ok(drivers), None) = (std::env::var("OCL_ICD_FILENAMES"), self.layer) {
            command.args(["env", &format!("OCL_ICD_FILENAMES={drivers}")]);
        }
        command.arg(std::env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]);
        command.env("CLFERRY_TEST_RANKS", &ranks).envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_pml", "ob1"),
            // As in most containers. A long message then needs its sender to call MPI again.
            ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_btl", if self.tcp { "self,tcp" } else { "self,vader" }),
            ("CLFERRY_MPI_PATH", if self.tcp { "network" } else { "" }),
        ]);
        if self.any_thread {
            command.env(ANY_THREAD, "1");
        }
        if let Some(orders) = self.layer {
            layer::layered(&mut command, orders);
        }
        #[cfg(feature = "cuda")]
        if let Some(settings) = self.cuda {
            crate::support::cuda::with_stand_in(&mut command, settings);
        }
        let output = command.output().unwrap();
        let [out, err] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let passed = output.status.success() && out.matches("1 passed").count() == self.ranks;
        assert!(passed, "{ranks} ranks, TCP {}: {}\n{err}", self.tcp, output.status);
    }
}

pub fn is_rank() -> bool {
    std::env::var_os("CLFERRY_TEST_RANKS").is_some()
}

pub fn allows_any_thread() -> bool {
    std::env::var_os(ANY_THREAD).is_some()
}

static MAIN: OnceLock<ThreadId> = OnceLock::new();

/// Starts MPI the first time.
pub fn world() -> SimpleCommunicator {
    extern "C" fn finalise() {
        unsafe { ffi::MPI_Finalize() };
    }
    MAIN.get_or_init(|| {
        let level = if allows_any_thread() { Threading::Multiple } else { Threading::Funneled };
        std::mem::forget(mpi::initialize_with_threading(level).unwrap());
        unsafe { libc::atexit(finalise) };
        // The launcher then ends the other ranks, which would wait for this one.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            unsafe { libc::_exit(1) }
        }));
        std::thread::current().id()
    });
    let world = SimpleCommunicator::world();
    // The wrong launcher starts worlds of one rank.
    assert_eq!(world.size().to_string(), std::env::var("CLFERRY_TEST_RANKS").unwrap());
    world
}

/// Ranks work in pairs, and `peer` is the other of this one's.
pub struct Rank {
    pub comm: Communicator,
    pub engine: Engine,
    pub device: Device,
    pub rank: i32,
    pub peer: i32,
    /// Whether this is the first of its pair.
    pub first: bool,
}

pub fn join() -> Rank {
    join_with(Engine::builder())
}

pub fn join_with(builder: EngineBuilder) -> Rank {
    let (world, engine) = (world(), builder.build().unwrap());
    let comm = Communicator::new(&engine, &world).unwrap();
    let (device, rank) = (comm.open_device().unwrap(), comm.rank());
    Rank { comm, engine, device, rank, peer: rank ^ 1, first: rank % 2 == 0 }
}

/// The path of a message of a MiB.
pub fn host_path() -> Path {
    std::env::var("CLFERRY_MPI_PATH")
        .ok()
        .and_then(|name| name.parse().ok())
        .unwrap_or(Path::SharedRing)
}

/// The messages that this process has handed to MPI, and their bytes.
pub static SENT: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// If this is not 0, it counts the sends down, and the last loses all but its first byte.
pub static SENDS_UNTIL_DAMAGE: AtomicUsize = AtomicUsize::new(0);

/// Stands in front of MPI's own functions, as its profiling interface allows.
macro_rules! counted {
    ($($name:ident $real:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(start: *const c_void, count: i32, kind: ffi::MPI_Datatype, to: i32, tag: i32,
            comm: ffi::MPI_Comm, request: *mut ffi::MPI_Request) -> i32 {
            assert!(allows_any_thread() || MAIN.get() == Some(&std::thread::current().id()));
            SENT[0].fetch_add(1, Relaxed);
            SENT[1].fetch_add(count as usize, Relaxed);
            let before = SENDS_UNTIL_DAMAGE.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            let count = if before == Ok(1) { 1 } else { count };
            unsafe { ffi::$real(start, count, kind, to, tag, comm, request) }
        }
    )*};
}

counted!(MPI_Isend PMPI_Isend, MPI_Issend PMPI_Issend);

/// The communicators that this process has probed for messages.
pub static PROBED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

#[unsafe(no_mangle)]
extern "C" fn MPI_Iprobe(
    from: i32,
    tag: i32,
    comm: ffi::MPI_Comm,
    found: *mut i32,

    status: *mut ffi::MPI_Status,
) -> i32 {
    PROBED.lock().unwrap().insert(comm.0 as usize);
    unsafe { ffi::PMPI_Iprobe(from, tag, comm, found, status) }
}

/// How many rings this process has mapped, its own included.
pub fn mapped_rings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.ends_with("/memfd:clferry-ring (deleted)")).count()
}

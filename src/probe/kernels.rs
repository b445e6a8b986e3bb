//! Proves for one pair that CUDA may copy between buffers which OpenCL keeps acquired.
//!
//! The specification promises nothing there. What could go wrong is that a kernel's writes have not
//! reached memory when CUDA reads it, or that a kernel reads what it had cached before CUDA's writes.

use crate::base::error::Result;
use crate::base::exit::CompilerGuard;
use crate::base::units::{KIB, MIB};
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::core::sample::Sample;
use crate::driver::opencl::{Arg, Commands, QueueRole};
use crate::memory::region::Region;
use crate::planner::route::Route;
use crate::probe::support::{refusal, stop_if_exiting};
use crate::probe::trial::Trial;

const LONGEST: usize = 4 * MIB;

/// The length of each round. All use the same memory, and are short enough to stay in a cache.
const ROUNDS: [usize; 6] = [256, 256, 64 * KIB, 64 * KIB, LONGEST, 4 * KIB];

const STALE: &str = "in its probe, kernels and CUDA did not see each other's writes";

pub fn check(trial: &Trial<'_>) -> Result<()> {
    let (src, dst) = (End::new(trial.core, &trial.src)?, End::new(trial.core, &trial.dst)?);
    for len in ROUNDS {
        stop_if_exiting()?;
        let (sent, old) = (Sample::fresh(), Sample::fresh());
        dst.write(old, len)?;
        let has_read_old = dst.holds(old, len)?;
        src.write(sent, len)?;
        trial.best_of(1, Route::CudaPeer, len)?;
        if !has_read_old || !dst.holds(sent, len)? {
            return Err(refusal(Route::CudaPeer, STALE));
        }
    }
    Ok(())
}

/// Memory that only kernels write and read, if it is OpenCL's.
struct End<'a> {
    core: &'a Core,
    region: &'a Region,
    /// A plain buffer, by which the bytes go between the host and the kernels.
    plain: Option<Region>,
}

impl<'a> End<'a> {
    fn new(core: &'a Core, region: &'a Region) -> Result<Self> {
        let device = region.storage.opencl();
        let plain = device.map(|device| core.alloc(&device.context, LONGEST, MemoryKind::Plain));
        Ok(Self { core, region, plain: plain.transpose()? })
    }

    fn write(&self, sample: Sample, len: usize) -> Result<()> {
        sample.put_in(self.core, &self.plain.as_ref().unwrap_or(self.region).part(0, len))?;
        self.plain.as_ref().map_or(Ok(()), |plain| copy_by_kernel(plain, self.region, len))
    }

    fn holds(&self, sample: Sample, len: usize) -> Result<bool> {
        if let Some(plain) = &self.plain {
            // Otherwise a kernel that wrote nothing would leave the bytes of the last write there.
            Sample::fresh().put_in(self.core, &plain.part(0, len))?;
            copy_by_kernel(self.region, plain, len)?;
        }
        sample.is_in(self.core, &self.plain.as_ref().unwrap_or(self.region).part(0, len))
    }
}

/// Both are whole buffers of one context.
fn copy_by_kernel(src: &Region, dst: &Region, len: usize) -> Result<()> {
    let [src, dst] = [src, dst].map(|end| end.storage.opencl().expect("it is an OpenCL buffer"));
    // A driver may compile again at the first launch.
    let _building = CompilerGuard::for_build();
    stop_if_exiting()?;
    let kernel = src.context.kernel(include_str!("../../kernels/probe.cl"), "", c"copy_words")?;
    let (queue, words) = (src.context.queue(QueueRole::Compute)?, len / size_of::<u32>());
    let mut commands = Commands::new(&queue);
    commands.launch(&kernel, [Arg::Mem(&src.mem), Arg::Mem(&dst.mem), Arg::U32(words)], words)?;
    commands.wait()
}

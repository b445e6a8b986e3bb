//! Where the sources of a reduction become one: a device's scratch memory and its kernel, or else the host.

use std::ops::Deref;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::base::units::MIB;
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::driver::cache::{Cache, Cached};
use crate::driver::opencl::{Context, QueueRole};
use crate::driver::{cuda, opencl};
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::arithmetic::{Arithmetic, DataType, ReduceLaunch};
use crate::planner::route::Route;
use crate::route::task::Task;
use crate::route::{self, Chunk};

/// The memory in which one OpenCL device collects the sources of reductions.
pub struct Scratch {
    cache: Cache<Region>,
    pub context: Arc<Context>,
}

impl Scratch {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { cache: Cache::keeping(128 * MIB), context: context.clone() }
    }
}

#[derive(Clone)]
pub struct Reducer {
    pub arithmetic: Arithmetic,
    site: Site,
}

#[derive(Clone)]
enum Site {
    OpenCl { core: Arc<Core>, scratch: Arc<Scratch>, kernel: Arc<opencl::Kernel> },
    Cuda { context: Arc<cuda::Context>, kernel: cuda::Kernel },
    Host,
}

/// Scratch memory that is free again once this has been dropped.
pub enum ScratchLease<'a> {
    OpenCl(Cached<'a, Region>),
    Owned(Region),
}

impl Deref for ScratchLease<'_> {
    type Target = Region;

    fn deref(&self) -> &Region {
        match self {
            Self::OpenCl(region) => region,
            Self::Owned(region) => region,
        }
    }
}

impl Reducer {
    /// On the OpenCL device that has `scratch`.
    pub fn with_scratch(
        core: &Arc<Core>,
        scratch: &Arc<Scratch>,
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        let info = scratch.context.info();
        if arithmetic.data_type == DataType::F64 && !info.has_extension("cl_khr_fp64") {
            let problem = format!("{info} cannot reduce f64: it has no double precision");
            return Err(Error::Invalid(problem));
        }
        let defines = format!("-DTYPE={}", arithmetic.data_type as u32);
        let kernel =
            scratch.context.kernel(include_str!("../../kernels/reduce.cl"), &defines, c"reduce")?;
        let site = Site::OpenCl { core: core.clone(), scratch: scratch.clone(), kernel };
        Ok(Self { arithmetic, site })
    }

    /// On the device that holds `storage`. It is `None` for host memory.
    pub fn beside(
        core: &Arc<Core>,
        storage: &Storage,
        arithmetic: Arithmetic,
    ) -> Option<Result<Self>> {
        if let Some(buffer) = storage.opencl() {
            let scratch = core.recent_contexts.touch(&buffer.context);
            return Some(Self::with_scratch(core, &scratch, arithmetic));
        }
        let context = storage.cuda()?.context.clone();
        let kernel = route::cuda::load_reduce_kernel(&context, arithmetic);
        Some(kernel.map(|kernel| Self { arithmetic, site: Site::Cuda { context, kernel } }))
    }

    /// On the host's threads, for ends of which none is on a device.
    pub fn on_host(arithmetic: Arithmetic) -> Self {
        Self { arithmetic, site: Site::Host }
    }

    pub fn take_scratch(&self, len: usize) -> Result<ScratchLease<'_>> {
        match &self.site {
            Site::OpenCl { core, scratch, .. } => {
                let allocate = |len| core.alloc(&scratch.context, len, MemoryKind::Shareable);
                scratch.cache.take(len, allocate).map(ScratchLease::OpenCl)
            }
            Site::Cuda { context, .. } => cuda_scratch(context, len).map(ScratchLease::Owned),
            Site::Host => host_scratch(len).map(ScratchLease::Owned),
        }
    }

    /// Memory on its device for sources that come from other ranks.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        match &self.site {
            Site::OpenCl { core, scratch, .. } => {
                core.alloc(&scratch.context, len, MemoryKind::Plain)
            }
            Site::Cuda { context, .. } => cuda_scratch(context, len),
            Site::Host => host_scratch(len),
        }
    }

    /// Whether `run` makes a copy by this route, into or out of the scratch memory, together with the kernel.
    pub fn enqueues(&self, route: Route) -> bool {
        matches!(self.site, Site::Cuda { .. }) && route == Route::Local
    }

    /// Reduces the parts that lie in `scratch`. `copies` are those that it [`enqueues`](Self::enqueues)
    /// before the kernel, and after it.
    pub async fn run(
        &self,
        task: &Task,
        scratch: &Region,
        launch: ReduceLaunch,
        copies: [&[Chunk<'_>]; 2],
    ) -> Result<()> {
        match &self.site {
            Site::OpenCl { kernel, .. } => {
                let device = scratch.storage.expect_opencl();
                let (queue, items) = (
                    device.context.queue(QueueRole::Compute)?,
                    device.context.grid_for(launch.count),
                );
                let arguments = launch.arguments(&device.mem);
                task.run(&queue, |commands| commands.launch(kernel, arguments, items)).await
            }
            Site::Cuda { kernel, .. } => {
                route::cuda::reduce(task, *kernel, scratch, launch, copies).await
            }
            Site::Host => {
                let block = scratch.storage.host_block().expect("its scratch memory is the host's");
                route::host_reduce::reduce(task, self.arithmetic.data_type, block.span(), launch)
                    .await;
                Ok(())
            }
        }
    }
}

fn cuda_scratch(context: &Arc<cuda::Context>, len: usize) -> Result<Region> {
    Ok(Region::whole(Storage::new(cuda::Memory::scratch(context, len)?), len))
}

fn host_scratch(len: usize) -> Result<Region> {
    Ok(Region::whole(Storage::address_space().temporary(len)?, len))
}

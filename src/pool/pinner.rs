//! Makes host memory pinned for the contexts that will use it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Block;
#[cfg(feature = "cuda")]
use crate::backend::cuda;
use crate::backend::info::DeviceInfo;
use crate::backend::opencl::{Context, Reach};
use crate::error::{Error, Result};
use crate::sync::lock;

/// Someone who reads or writes host memory faster when it is pinned.
#[derive(Clone)]
pub struct User {
    api: Api,
    pub reach: Reach,
}

#[derive(Clone)]
enum Api {
    OpenCl(Arc<Context>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<cuda::Context>),
}

impl User {
    /// `None` if the context gains nothing from pinning.
    pub fn of(context: &Arc<Context>) -> Option<Self> {
        Some(Self { reach: context.reach()?, api: Api::OpenCl(context.clone()) })
    }

    /// Whether its context stays usable after its work has ended. An app may destroy a CUDA one.
    pub(super) fn outlasts_work(&self) -> bool {
        matches!(self.api, Api::OpenCl(_))
    }

    pub(super) fn info(&self) -> &'static DeviceInfo {
        match &self.api {
            Api::OpenCl(context) => context.info(),
            #[cfg(feature = "cuda")]
            Api::Cuda(context) => context.gpu,
        }
    }

    #[cfg(feature = "cuda")]
    pub fn of_cuda(context: &Arc<cuda::Context>) -> Self {
        Self { reach: Reach::Cuda, api: Api::Cuda(context.clone()) }
    }
}

#[derive(Default)]
pub struct Pinner {
    /// A context of the engine's own for each device, so that no pin depends on an app's.
    homes: Mutex<Vec<Arc<Context>>>,
    warned: AtomicBool,
}

impl Pinner {
    /// Saves making a context later, if this is the first that the engine opens on its device.
    pub fn offer_home(&self, context: &Arc<Context>) {
        let mut homes = lock(&self.homes);
        let known = homes.iter().any(|home| home.raw_device() == context.raw_device());
        if !known && context.reach().is_some() {
            homes.push(context.clone());
        }
    }

    fn home(&self, info: &'static DeviceInfo) -> Result<Arc<Context>> {
        let find = |homes: &[Arc<Context>]| {
            homes.iter().find(|home| home.info().handle == info.handle).cloned()
        };
        if let Some(home) = find(&lock(&self.homes)) {
            return Ok(home);
        }
        // Outside the lock, so that a silent device holds up no other.
        let made = Arc::new(Context::create(info)?);
        let mut homes = lock(&self.homes);
        Ok(find(&homes).unwrap_or_else(|| {
            homes.push(made.clone());
            made
        }))
    }

    /// Memory that is pinned for every user whose driver agrees. It is not initialised.
    pub fn allocate(&self, len: usize, users: &[User]) -> Result<Block> {
        let pinned = users.first().and_then(|first| match &first.api {
            Api::OpenCl(context) => {
                let make = |home: Arc<Context>| {
                    Block::in_driver(&home, home.reach().unwrap_or(first.reach), len)
                };
                self.home(context.info()).and_then(make).inspect_err(|error| self.warn(error)).ok()
            }
            #[cfg(feature = "cuda")]
            Api::Cuda(_) => None,
        });
        let block = pinned.map_or_else(|| Block::on_heap(len), Ok)?;
        self.register(&block, users);
        Ok(block)
    }

    /// Pins a block that nothing is using. A refusal costs speed only, so it is no error.
    pub fn register(&self, block: &Block, users: &[User]) {
        for user in users.iter().filter(|user| block.pinned_for(user.reach).is_none()) {
            let registered = match (&user.api, user.reach) {
                (Api::OpenCl(context), Reach::Context(_)) => block.register(context, user.reach),
                (Api::OpenCl(context), _) => block.register(
                    &self.home(context.info()).unwrap_or_else(|_| context.clone()),
                    user.reach,
                ),
                #[cfg(feature = "cuda")]
                (Api::Cuda(context), _) => {
                    // An app may destroy its own context, and the registration with it.
                    let through = if context.is_an_apps() {
                        cuda::Context::primary(context.gpu)
                    } else {
                        Ok(context.clone())
                    };
                    // SAFETY: the block drops the registration before its bytes.
                    #[allow(unsafe_code)]
                    let made = through.and_then(|through| unsafe {
                        cuda::Registration::new(through, block.span())
                    });
                    let made = made.inspect_err(|_| block.note(user.reach, false, None));
                    made.map(|made| block.note(user.reach, true, Some(Box::new(made))))
                }
            };
            if let Err(error) = registered {
                self.warn(&error);
            }
        }
    }

    fn warn(&self, error: &Error) {
        if !self.warned.swap(true, Ordering::Relaxed) {
            let error = error.clone().during("pinning");
            log::warn!("host memory could not be pinned, so transfers may be slower: {error}");
        }
    }
}

//! An app's memory of any kind, as the C API names it.

use super::app::{AppContext, Owned, app_contexts};
#[cfg(feature = "cuda")]
use super::cuda::{CudaApp, Style};
use super::places::{Place, host, on};

/// The number is that of one of the two devices under test.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Host,
    OpenCl(usize),
    #[cfg(feature = "cuda")]
    Cuda(usize, Style),
}

pub enum End<'a> {
    Host(Vec<u8>),
    OpenCl(&'a AppContext, Owned, usize),
    #[cfg(feature = "cuda")]
    Cuda(CudaApp, Vec<u8>),
}

/// The app's OpenCL contexts, in which it makes ends.
pub struct Ends([AppContext; 2]);

impl Ends {
    pub fn new() -> Self {
        Self(app_contexts(0))
    }

    /// CUDA memory gets its bytes from an upload that is still in its stream.
    pub fn holding(&self, kind: Kind, data: &[u8]) -> End<'_> {
        match kind {
            Kind::Host => End::Host(data.to_vec()),
            Kind::OpenCl(side) => {
                End::OpenCl(&self.0[side], self.0[side].buffer(0, data), data.len())
            }
            #[cfg(feature = "cuda")]
            Kind::Cuda(side, style) => {
                let gpu = clferry::find(&super::selectors()[side]).unwrap();
                let (app, data) = (CudaApp::new(gpu, style, data.len()), data.to_vec());
                app.begin_upload(&data);
                End::Cuda(app, data)
            }
        }
    }
}

impl End<'_> {
    pub fn at(&self, offset: usize) -> Place {
        match self {
            Self::Host(bytes) => host(bytes.as_ptr(), offset),
            Self::OpenCl(context, mem, _) => on(context, mem, offset),
            #[cfg(feature = "cuda")]
            Self::Cuda(app, _) => app.at(offset),
        }
    }

    /// Reads in the end's own queue or stream.
    pub fn read(&self) -> Vec<u8> {
        match self {
            Self::Host(bytes) => bytes.clone(),
            Self::OpenCl(context, mem, len) => context.read(mem, *len),
            #[cfg(feature = "cuda")]
            Self::Cuda(app, _) => app.download(),
        }
    }
}

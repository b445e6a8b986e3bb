//! Pins memory that the caller already has.
#![allow(unsafe_code)]

use bytemuck::Pod;

use super::HostBuffer;
use crate::api::device::Device;
use crate::base::direction::Direction;
use crate::driver::span::Span;
use crate::memory::kind::host::HostMemory;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::Purpose;
use crate::memory::region::Region;

impl Device {
    /// Takes a vector over, and pins it where it lies, for this device and all others open now.
    ///
    /// Pinning takes about 0.6 ms per MiB, so it pays for memory that is used many times. If a
    /// driver refuses, the buffer still works, through the staging pool.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let (weights, x) = (device.pin(vec![0.5f32; 1000]), device.alloc::<f32>(1000)?);
    /// engine.copy(&weights, &x)?.wait()?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn pin<T: Pod + Send + Sync>(&self, mut data: Vec<T>) -> HostBuffer<T> {
        let (len, bytes) = (data.len(), size_of_val(&data[..]));
        // SAFETY: the block owns the vector, whose elements do not move with it.
        let block = unsafe { Block::over(Span::new(data.as_mut_ptr().cast(), bytes), data) };
        self.pinned(HostMemory::owned(block), len)
    }

    /// Pins a slice while `body` runs, and then waits for all transfers on it.
    ///
    /// A clone of the buffer that is kept longer gives [`Error::Invalid`](crate::Error::Invalid)
    /// when it is used. If a transfer into it fails, that range of `data` is unspecified.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let (x, mut results) = (device.upload(&[7u8; 64])?, [0u8; 64]);
    /// device.pin_during(&mut results, |host| engine.copy(&x, host)?.wait())?;
    /// assert_eq!(results, [7; 64]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn pin_during<T: Pod, R>(
        &self,
        data: &mut [T],
        body: impl FnOnce(&HostBuffer<T>) -> R,
    ) -> R {
        struct Loan<'a>(&'a Device, &'a Region);
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                let Self(device, region) = self;
                let (scheduler, access) = (&device.core.scheduler, region.access(Direction::Write));
                scheduler.cancel_remote_work_on(&access);
                scheduler.drain(access, || region.storage.allocation.revoke());
                if let Some(host) = region.storage.host() {
                    host.block.unpin();
                }
            }
        }

        let (len, bytes) = (data.len(), size_of_val(data));
        // SAFETY: on every way out, `Loan` waits for all work on the bytes and refuses all later.
        let block = unsafe { Block::over(Span::new(data.as_mut_ptr().cast(), bytes), ()) };
        let buffer = self.pinned(HostMemory::borrowed(block), len);
        let _loan = Loan(self, &buffer.extent.region);
        body(&buffer)
    }

    fn pinned<T: Pod>(&self, memory: HostMemory, len: usize) -> HostBuffer<T> {
        if memory.block.span().len() > 0 {
            self.core.pool().pinner.register(
                &memory.block,
                &self.core.pin_targets(&self.context),
                Purpose::Buffer,
            );
        }
        HostBuffer::over(&self.core, memory, len)
    }
}

//! The host itself. Everything happens at once, on the calling thread and the pool.

use std::sync::Arc;
use std::time::Instant;

use super::{Device, Event, SharedPool, Stream, Timings};
use crate::Result;
use crate::base::lock;
use crate::base::sys::HostMemory;
use crate::kernels::{Addr, Context, Kernel, slice, slice_mut};

pub struct Cpu {
    memory: HostMemory,
    threads: SharedPool,
    recordings: Vec<(Vec<Arc<dyn Kernel>>, Context)>,
    timings: Option<Timings>,
}

impl Cpu {
    pub fn new(pool_bytes: usize, threads: SharedPool) -> Result<Self> {
        let memory = HostMemory::new(pool_bytes)?;
        Ok(Self { memory, threads, recordings: Vec::new(), timings: None })
    }

    /// Adds the time since `start`, if timing is on.
    pub(super) fn note(&mut self, name: &str, start: Instant) {
        if let Some(timings) = &mut self.timings {
            *timings.entry(name.into()).or_default() += start.elapsed().as_secs_f64();
        }
    }
}

impl Device for Cpu {
    fn pool(&self) -> Addr {
        self.memory.addr()
    }

    fn pin(&mut self, host: Addr, _: usize) -> Option<Addr> {
        Some(host)
    }

    fn upload(&mut self, _: Stream, to: Addr, host: Addr, bytes: usize) -> Result<()> {
        // SAFETY: both ends are host memory, by the trait's contract.
        unsafe { slice_mut::<u8>(to, bytes).copy_from_slice(slice(host, bytes)) };
        Ok(())
    }

    fn run(&mut self, kernel: &Arc<dyn Kernel>, context: Context) -> Result<()> {
        let start = Instant::now();
        // SAFETY: this device's addresses are host addresses, by the trait's contract.
        unsafe { kernel.cpu(context, &mut lock(&self.threads)) };
        self.note(kernel.name(), start);
        Ok(())
    }

    fn record(&mut self, kernels: Vec<Arc<dyn Kernel>>, context: Context) -> Result<()> {
        self.recordings.push((kernels, context));
        Ok(())
    }

    fn replay(&mut self, recording: usize) -> Result<()> {
        let ((kernels, context), mut threads) = (&self.recordings[recording], lock(&self.threads));
        // SAFETY: as in `run`.
        kernels.iter().for_each(|kernel| unsafe { kernel.cpu(*context, &mut threads) });
        Ok(())
    }

    fn signal(&mut self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self, _: Stream) -> Result<bool> {
        Ok(true)
    }

    fn finish(&mut self, _: Stream) -> Result<()> {
        Ok(())
    }

    fn start_timing(&mut self) {
        self.timings = Some(Timings::new());
    }

    fn stop_timing(&mut self) -> Result<Timings> {
        Ok(self.timings.take().unwrap_or_default())
    }
}

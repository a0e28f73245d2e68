//! What the executor needs of a processor and its memory. It is written once, over this trait.
//!
//! # Addresses
//! [`Device`]'s methods take raw addresses and are not `unsafe`. Work is queued, so what makes a
//! call sound lasts until its stream has finished, and no block around the call could vouch for it.
//! The boundary is the stage instead: it owns the device and all memory that
//! the device is told of, takes every address from its layout, and drops the device first. This
//! crate is not published, and the bindings pass it no address. Other callers must do as a stage does.

mod cpu;
mod cuda;
pub mod driver;
mod emulated;
mod modules;
pub mod probe;
mod slices;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::kernels::{Addr, Context, Kernel};

pub use cpu::Cpu;
pub use cuda::{Cuda, PINNED_PER_TABLE_BYTE};
pub use emulated::Virtual;
pub use modules::Module;

/// The host's threads, which CPU stages and offload workers take turns with.
pub type SharedPool = Arc<Mutex<orlop_cpu::Pool>>;

/// Seconds by kernel name.
pub type Timings = BTreeMap<String, f64>;

/// Among [`Timings`], the time that the compute stream spent on copies, or waiting for them.
const AWAIT_LINK: &str = "await_link";

/// Work in one stream happens in order. Streams overlap, unless events tie them.
#[derive(Clone, Copy, Debug)]
pub enum Stream {
    Compute,
    Copy,
}

/// One of [`EVENTS`] reusable marks.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub usize);

pub const EVENTS: usize = 32;

/// Calls only queue work. The caller keeps all memory they name alive and untouched until the stream
/// has finished, and drops the device before any host memory that it has seen.
pub trait Device: Send {
    /// The start of its one allocation.
    fn pool(&self) -> Addr;

    /// Pins host memory, and returns its address for kernels. None if the system refuses.
    fn pin(&mut self, host: Addr, bytes: usize) -> Option<Addr>;

    fn unpin(&mut self, _host: Addr) {}

    /// Whether its own memory can spare the page tables for so much more pinned memory.
    fn can_map(&self, _bytes: usize) -> bool {
        true
    }

    /// The host's end of a copy lies in one pinned range, or in none. Then the call may block.
    fn upload(&mut self, stream: Stream, to: Addr, host: Addr, bytes: usize) -> Result<()>;

    fn download(&mut self, stream: Stream, host: Addr, from: Addr, bytes: usize) -> Result<()> {
        // Right for every device whose pool is host memory.
        self.upload(stream, host, from, bytes)
    }

    fn run(&mut self, kernel: &Arc<dyn Kernel>, context: Context) -> Result<()>;

    /// Keeps a list of kernels for [`Self::replay`]. Recordings are numbered from zero.
    fn record(&mut self, kernels: Vec<Arc<dyn Kernel>>, context: Context) -> Result<()>;

    fn replay(&mut self, recording: usize) -> Result<()>;

    fn signal(&mut self, stream: Stream, event: Event) -> Result<()>;

    /// Holds `stream` until the event's latest signal has been reached.
    fn wait(&mut self, stream: Stream, event: Event) -> Result<()>;

    /// Blocks until the event's latest signal has been reached.
    fn await_event(&mut self, _event: Event) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self, stream: Stream) -> Result<bool>;

    /// Makes sure that queued work starts. The host must call it before it waits for that work in
    /// any way but [`Self::finish`].
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Blocks until the stream is idle.
    fn finish(&mut self, stream: Stream) -> Result<()>;

    /// Zeroes a few bytes at `offset` in the pool, and waits for that.
    fn clear(&mut self, offset: u64, bytes: usize) -> Result<()> {
        let zeros = vec![0u8; bytes];
        let queued =
            self.upload(Stream::Compute, self.pool() + offset, zeros.as_ptr() as Addr, bytes);
        queued.and(self.finish(Stream::Compute))
    }

    /// Says that the contents of some idle memory must not matter any more.
    fn discard(&mut self, _memory: std::ops::Range<Addr>) {}

    /// Times each kernel that is run from now until [`Self::stop_timing`].
    fn start_timing(&mut self);

    fn stop_timing(&mut self) -> Result<Timings>;
}

//! What the executor needs of a processor and its memory. It is written once, over this trait.
//!
//! # Addresses
//! [`Device`]'s methods take raw addresses and are not `unsafe`. Work is queued, so what makes a
//! call sound lasts until its lane has finished, and no block around the call could vouch for it.
//! The boundary is the [`Stage`](crate::stage::Stage) instead: it owns the device and all memory that
//! the device is told of, takes every address from its layout, and drops the device first. This
//! crate is not published, and the bindings pass it no address. Other callers must do as a stage does.

mod cpu;
mod cuda;
pub mod driver;
mod emulated;
pub mod probe;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::kernels::{Addr, Context, Kernel};

pub use cpu::Cpu;
pub use cuda::{Cuda, Module};
pub use emulated::Virtual;

/// The host's threads, which CPU stages and the expert clerks take turns with.
pub type SharedPool = Arc<Mutex<orlop_cpu::Pool>>;

/// Seconds by kernel name.
pub type Timings = BTreeMap<String, f64>;

/// Among [`Timings`], the time that the compute lane spent on copies, or waiting for them.
const AWAIT_LINK: &str = "await_link";

/// Work in one lane happens in order. Lanes overlap, unless events tie them.
#[derive(Clone, Copy, Debug)]
pub enum Lane {
    Compute,
    Copy,
}

/// One of [`EVENTS`] reusable marks.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub usize);

pub const EVENTS: usize = 32;

/// Calls only queue work. The caller keeps all memory they name alive and untouched until the lane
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
    fn upload(&mut self, lane: Lane, to: Addr, host: Addr, bytes: usize) -> Result<()>;

    fn download(&mut self, lane: Lane, host: Addr, from: Addr, bytes: usize) -> Result<()> {
        // Right for every device whose pool is host memory.
        self.upload(lane, host, from, bytes)
    }

    fn run(&mut self, kernel: &Arc<dyn Kernel>, context: Context) -> Result<()>;

    /// Keeps a list of kernels for [`Self::replay`]. Recordings are numbered from zero.
    fn record(&mut self, kernels: Vec<Arc<dyn Kernel>>, context: Context) -> Result<()>;

    fn replay(&mut self, recording: usize) -> Result<()>;

    fn signal(&mut self, lane: Lane, event: Event) -> Result<()>;

    /// Holds `lane` until the event's latest signal has been reached.
    fn wait(&mut self, lane: Lane, event: Event) -> Result<()>;

    fn is_idle(&mut self, lane: Lane) -> Result<bool>;

    /// Blocks until the lane is idle.
    fn finish(&mut self, lane: Lane) -> Result<()>;

    /// Zeroes a few bytes at `offset` in the pool, and waits for that.
    fn clear(&mut self, offset: u64, bytes: usize) -> Result<()> {
        let zeros = vec![0u8; bytes];
        let queued =
            self.upload(Lane::Compute, self.pool() + offset, zeros.as_ptr() as Addr, bytes);
        queued.and(self.finish(Lane::Compute))
    }

    /// Says that the contents of some idle memory must not matter any more.
    fn discard(&mut self, _memory: std::ops::Range<Addr>) {}

    /// Times each kernel that is run from now until [`Self::stop_timing`].
    fn start_timing(&mut self);

    fn stop_timing(&mut self) -> Result<Timings>;
}

//! Work that the CPU does for a device in the middle of a step, on what lies in host memory.
//!
//! The device posts an errand's inputs to a *tray* of pinned memory, and later collects the results
//! there. One errand is open at a time. Tickets count a step's errands from one, and each flag has
//! one writer. `cuda/errand.cu` mirrors the flags.

use std::sync::atomic::{AtomicBool, Ordering};

use orlop_cpu::Pool;

use crate::device::SharedPool;
use crate::experts::lock;
use crate::experts::mailbox::{Flag, VIRTUAL_PATIENCE};
use crate::kernels::{Addr, Rows};
use crate::{Error, Result};

#[repr(C)]
pub struct Flags {
    pub posted: Flag,
    /// Not zero once the device has given up waiting.
    pub failed: Flag,
    pub done: Flag,
}

impl Flags {
    /// # Safety
    /// `tray` must be a tray's host address, and outlive the reference.
    pub unsafe fn at<'a>(tray: Addr) -> &'a Self {
        // SAFETY: the caller's promise; flags are atomic.
        unsafe { &*(tray as *const Self) }
    }

    /// A virtual device's wait. The first timeout fails the step and cancels all later waits.
    pub fn await_on_device(&self, ticket: u32) -> bool {
        let give_up = |waited| waited > VIRTUAL_PATIENCE || self.failed.read() != 0;
        let done = self.done.wait(ticket, give_up);
        if !done {
            self.failed.post(1);
        }
        done
    }
}

/// Hands out the tray's memory for one errand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tray {
    pub host: Addr,
    pub mapped: Addr,
    taken_bytes: usize,
}

/// The same rows of a tray, as each side sees them.
#[derive(Clone, Copy)]
pub struct TrayRows {
    pub host: Rows,
    pub mapped: Rows,
}

impl Tray {
    pub fn new(host: Addr, mapped: Addr) -> Self {
        Self { host, mapped, taken_bytes: size_of::<Flags>() }
    }

    /// The size of a tray for errands of up to `floats` for each row.
    pub fn bytes(rows: usize, floats: usize) -> usize {
        size_of::<Flags>() + rows * floats * 4
    }

    /// The floats that a row of this width takes.
    pub fn floats(width: usize) -> usize {
        width.next_multiple_of(32)
    }

    pub fn take(&mut self, rows: usize, width: usize) -> TrayRows {
        let at = |base| Rows::packed(base + self.taken_bytes as u64, width);
        let taken = TrayRows { host: at(self.host), mapped: at(self.mapped) };
        self.taken_bytes += rows * Self::floats(width) * 4;
        taken
    }
}

pub trait Errand: Send + Sync {
    /// # Safety
    /// The device must have posted the inputs, and must leave the tray alone until told.
    unsafe fn run(&self, pool: &mut Pool);
}

/// Calls `step`, which launches a step and waits for it, while a thread that makes no driver calls
/// runs its errands. So the device gets its results even while a launch blocks.
///
/// # Safety
/// `tray` must be the host address of the tray that the step was lowered for, with the device idle.
pub unsafe fn serve<T>(
    errands: &[Box<dyn Errand>],
    tray: Addr,
    threads: &SharedPool,
    step: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if errands.is_empty() {
        return step();
    }
    // SAFETY: the caller's promise.
    let (flags, over) = (unsafe { Flags::at(tray) }, AtomicBool::new(false));
    [&flags.posted, &flags.failed, &flags.done].into_iter().for_each(|flag| flag.post(0));
    let run_all = || {
        for (errand, ticket) in errands.iter().zip(1..) {
            lock(threads).wake();
            let give_up = |_| over.load(Ordering::Relaxed) || flags.failed.read() != 0;
            if !flags.posted.wait(ticket, give_up) {
                return false;
            }
            // SAFETY: the flags pass the tray back and forth.
            unsafe { errand.run(&mut lock(threads)) };
            flags.done.post(ticket);
        }
        true
    };
    std::thread::scope(|scope| {
        let runner = scope.spawn(run_all);
        let ending = Ending(&over);
        let outcome = step();
        drop(ending);
        let served = runner.join().unwrap_or(false) && flags.failed.read() == 0;
        outcome.and_then(|value| served.then_some(value).ok_or(Error::Stalled))
    })
}

/// Stops the thread even if the launch panics.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

//! The device's side of a CPU task: posting its inputs, and taking in its results.
//!
//! One task is open at a time, so all tasks use the same part of the channel.

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Pool;

use super::{Channel, Endpoint};
use crate::base::{Addr, HostAddr};
use crate::kernels::{Context, Gpu, Kernel, Launch, Rows, Target, Unit};

pub const FILE: &str = "channel_tasks.cu";
pub const KERNEL_NAMES: [&str; 3] = ["post_task", "collect_task", "join_attention"];

/// One block, since only one ever spins.
fn launch(name: &'static str, params: &impl Pod) -> Vec<Launch> {
    vec![Unit::new(FILE).launch(name, [1, 1, 1], 1024, params)]
}

/// The floats of the channel that a task's row of this width takes.
pub fn row_floats(width: usize) -> usize {
    width.next_multiple_of(32)
}

/// The same rows of the channel, as each side sees them.
#[derive(Clone, Copy)]
pub struct TaskRows {
    pub host: Rows,
    pub mapped: Rows,
}

impl TaskRows {
    /// Takes them from the start of `free`.
    pub fn take(free: &mut HostAddr, rows: usize, width: usize) -> Self {
        let taken = std::mem::replace(free, free.skip(rows * row_floats(width) * 4));
        let mapped = taken.mapped.expect("the channel is pinned");
        Self { host: Rows::packed(taken.host, width), mapped: Rows::packed(mapped, width) }
    }
}

/// The first `count` rows of `from`, for packed rows at `to`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct TaskInput {
    pub from: Rows,
    pub to: Addr,
    pub count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PostTask {
    pub channel: Channel,
    pub inputs: [TaskInput; 3],
}

impl Kernel for PostTask {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        // SAFETY: the caller's promise; the last task's results have been collected.
        unsafe {
            for TaskInput { from, to, count } in self.inputs {
                let to = Rows::packed(to, from.width as usize);
                (0..count as usize).for_each(|row| to.row_mut(row).copy_from_slice(from.row(row)));
            }
            Endpoint::new(self.channel).post();
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        launch(KERNEL_NAMES[0], self)
    }
}

/// Waits for a task, and stores some of its results.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CollectTask {
    pub channel: Channel,
    pub rows: u64,
    /// Packed.
    pub results: Rows,
    pub out: Target,
}

impl Kernel for CollectTask {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        // SAFETY: the caller's promise; the host has finished with the rows once it says so.
        unsafe {
            let end = Endpoint::new(self.channel);
            if end.wait(&end.header().done) {
                (0..self.rows as usize).for_each(|row| self.out.store(row, self.results.row(row)));
            }
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        launch(KERNEL_NAMES[1], self)
    }
}

/// Waits for the CPU's attention over the oldest tokens, and joins it to the device's in `out`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct JoinAttention {
    pub channel: Channel,
    pub rows: u64,
    /// Packed.
    pub theirs: Rows,
    /// Packed, with the log2 of each head's sum of weights.
    pub their_log_sums: Rows,
    pub our_log_sums: Rows,
    pub out: Rows,
}

impl Kernel for JoinAttention {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        let dim = (self.out.width / self.our_log_sums.width) as usize;
        // SAFETY: the caller's promise; the host has finished with the rows once it says so.
        unsafe {
            let end = Endpoint::new(self.channel);
            if !end.wait(&end.header().done) {
                return;
            }
            for row in 0..self.rows as usize {
                let log_sums = self.our_log_sums.row(row).iter().zip(self.their_log_sums.row(row));
                let heads =
                    self.out.row_mut(row).chunks_mut(dim).zip(self.theirs.row(row).chunks(dim));
                for ((ours, theirs), (our_log, their_log)) in heads.zip(log_sums) {
                    let share = (1.0 + (our_log - their_log).exp2()).recip();
                    ours.iter_mut().zip(theirs).for_each(|(x, y)| *x += share * (y - *x));
                }
            }
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        launch(KERNEL_NAMES[2], self)
    }
}

//! The device's side of an errand: posting its inputs, and taking in its results.

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Pool;

use super::{Addr, Context, Gpu, Kernel, Launch, Rows, Target, Unit};
use crate::host::errands::Flags;

pub const UNIT_FILE: &str = "errand.cu";
pub const KERNEL_NAMES: [&str; 3] = ["errand_post", "errand_collect", "errand_join"];

/// One block, since only one ever spins.
fn launch(name: &'static str, params: &impl Pod) -> Vec<Launch> {
    vec![Unit::new(UNIT_FILE).launch(name, [1, 1, 1], 1024, params)]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ticket {
    /// As the device sees it.
    pub tray: Addr,
    pub number: u32,
    pub rows: u32,
}

/// The first `count` rows of `from`, for packed rows at `to`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Parcel {
    pub from: Rows,
    pub to: Addr,
    pub count: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Post {
    pub ticket: Ticket,
    pub parcels: [Parcel; 3],
}

impl Kernel for Post {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        // SAFETY: the caller's promise; the last errand's results have been collected.
        unsafe {
            for Parcel { from, to, count } in self.parcels {
                let to = Rows::packed(to, from.width as usize);
                (0..count as usize).for_each(|row| to.row_mut(row).copy_from_slice(from.row(row)));
            }
            Flags::at(self.ticket.tray).posted.post(self.ticket.number);
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        launch(KERNEL_NAMES[0], self)
    }
}

/// Waits for an errand, and stores some of its results.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Collect {
    pub ticket: Ticket,
    /// Packed.
    pub results: Rows,
    pub out: Target,
}

impl Kernel for Collect {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        // SAFETY: the caller's promise; the host has finished with the tray once it says so.
        unsafe {
            if Flags::at(self.ticket.tray).await_on_device(self.ticket.number) {
                let rows = 0..self.ticket.rows as usize;
                rows.for_each(|row| self.out.store(row, self.results.row(row)));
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
pub struct Join {
    pub ticket: Ticket,
    /// Packed.
    pub theirs: Rows,
    /// Packed, with the log2 of each head's sum of weights.
    pub their_log_sums: Rows,
    pub our_log_sums: Rows,
    pub out: Rows,
}

impl Kernel for Join {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        let dim = (self.out.width / self.our_log_sums.width) as usize;
        // SAFETY: the caller's promise; the host has finished with the tray once it says so.
        unsafe {
            if !Flags::at(self.ticket.tray).await_on_device(self.ticket.number) {
                return;
            }
            for row in 0..self.ticket.rows as usize {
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

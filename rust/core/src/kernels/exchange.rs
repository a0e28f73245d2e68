//! The device's side of the mailbox: asking where the chosen experts are, and fetching some.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Pool;

use super::{Addr, Context, Gpu, Input, Kernel, Launch, Unit, slice, slice_mut};
use crate::experts::mailbox::{Line, Mailbox};

/// Posts the choices (and the input, if the CPU may take a share), waits for the host's orders,
/// and copies them to the desk.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Exchange {
    pub line: Line,
    pub input: Input,
    pub choices: Addr,
    pub weights: Addr,
    pub rows: u32,
    pub used: u32,
}

impl Kernel for Exchange {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        let (line, pairs) = (self.line, (self.rows * self.used) as usize);
        // SAFETY: the caller's promise; the flags pass the mailbox back and forth.
        unsafe {
            let (mailbox, desk) = (Mailbox::new(line), line.desk());
            mailbox.choices(pairs).copy_from_slice(slice(self.choices, pairs));
            mailbox.weights(pairs).copy_from_slice(slice(self.weights, pairs));
            for row in 0..(self.rows * line.cpu_share) as usize {
                let posted = mailbox.inputs(self.input.rows.width as usize).row_mut(row);
                posted.copy_from_slice(self.input.rows.row(row));
                self.input.norm.apply(posted);
            }
            desk.ticket = desk.ticket.wrapping_add(1);
            mailbox.flags().asked.post(desk.ticket);
            let orders = slice_mut::<u8>(line.orders(), line.orders_bytes());
            if mailbox.await_on_device(&mailbox.flags().answered, desk) {
                orders.copy_from_slice(slice(mailbox.orders_addr(), orders.len()));
            } else {
                orders.fill(0);
            }
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let threads = if self.rows == 1 { 512 } else { 1024 };
        vec![Unit::new("exchange.cu").launch("exchange", [1, 1, 1], threads, self)]
    }
}

/// Copies the experts that the orders name from the arena to their slots.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fetch {
    pub line: Line,
    /// Of one expert; a multiple of 16.
    pub bytes: u32,
    pub pace_ns_per_byte: f32,
}

impl Kernel for Fetch {
    unsafe fn cpu(&self, _: Context, _: &mut Pool) {
        let (start, bytes) = (Instant::now(), self.bytes as usize);
        // SAFETY: the caller's promise; the cache gave each fetch a slot of its own.
        let fetches = unsafe {
            let orders = self.line.orders_at(self.line.orders());
            for fetch in &orders.fetches[..orders.header.fetches as usize] {
                slice_mut::<u8>(fetch.to, bytes).copy_from_slice(slice(fetch.from, bytes));
            }
            orders.header.fetches
        };
        let nanoseconds = fetches as f32 * bytes as f32 * self.pace_ns_per_byte;
        std::thread::sleep(
            Duration::from_nanos(nanoseconds as u64).saturating_sub(start.elapsed()),
        );
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        vec![Unit::new("exchange.cu").launch("fetch", [16, 1, 1], 1024, self)]
    }
}

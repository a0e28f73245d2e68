//! The weighted sum of each token's experts.

use bytemuck::{Pod, Zeroable};
use orlop_cpu::Pool;

use super::{Addr, Context, Gpu, Kernel, Launch, Rows, Target, Unit, slice};
use crate::experts::mailbox::{Line, Mailbox};

/// Sums in the router's order, then adds what the CPU computed, if the orders say it had a share.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Combine {
    /// All zero when the host was not asked.
    pub line: Line,
    /// A row per pair.
    pub results: Rows,
    pub out: Target,
    pub choices: Addr,
    pub weights: Addr,
    pub rows: u32,
    pub used: u32,
}

impl Kernel for Combine {
    unsafe fn cpu(&self, _: Context, pool: &mut Pool) {
        let (rows, used) = (self.rows as usize, self.used as usize);
        let (line, width) = (self.line, self.results.width as usize);
        // SAFETY: the caller's promise; the host has finished with its sums once it says so.
        unsafe {
            let choices = slice::<u32>(self.choices, rows * used);
            let weights = slice::<f32>(self.weights, rows * used);
            let mailbox = Mailbox::new(line);
            let orders = (line.mailbox != 0).then(|| line.orders_at(line.orders()));
            let from_cpu = orders.as_ref().is_some_and(|orders| orders.header.cpu_share != 0)
                && mailbox.await_on_device(&mailbox.flags().computed, line.desk());
            pool.for_each(rows, |row| {
                let mut sum = vec![0.0; width];
                for pair in row * used..(row + 1) * used {
                    if orders.as_ref().is_none_or(|o| o.table[choices[pair] as usize] != 0) {
                        let result = self.results.row(pair);
                        sum.iter_mut().zip(result).for_each(|(sum, x)| *sum += weights[pair] * x);
                    }
                }
                if from_cpu {
                    sum.iter_mut().zip(mailbox.sums(width).row(row)).for_each(|(sum, x)| *sum += x);
                }
                self.out.store(row, &sum);
            });
        }
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let unit = Unit::new("exchange.cu");
        let (rows, quads) = (self.rows as usize, self.results.width as usize / 4);
        let mut launches = Vec::new();
        // Only one block ever spins: a lone block waits by itself, and several follow one that did.
        if self.line.cpu_share != 0 && rows > 1 {
            launches.push(unit.launch("await_cpu", [1, 1, 1], 32, self));
        }
        let threads = quads.next_multiple_of(32).min(1024);
        launches.push(unit.launch("combine", [rows, 1, 1], threads, self));
        launches
    }
}

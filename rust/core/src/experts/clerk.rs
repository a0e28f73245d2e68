//! The host's side of the mailbox: it answers each layer's request, and computes the CPU's share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use orlop_cpu::{Expert, Pool};

use super::lock;
use super::mailbox::{FetchOrder, Line, Mailbox};
use crate::device::SharedPool;
use crate::host::balance::cpu_passes;
use crate::kernels::{Addr, Rows, Target};
use crate::layout::CachedLayer;
use crate::memory::cache::{ExpertCache, Victims};

/// Once its fetches land the device still has to compute, which gives the CPU this much longer.
const DEVICE_COMPUTE_S: f64 = 12e-6;

/// How far one layer's timing moves the estimate of the CPU's rate.
const LEARNING_RATE: f64 = 0.02;

/// A cached layer's experts in the arena.
#[derive(Clone)]
pub struct HostLayer {
    pub spec: CachedLayer,
    pub host: Addr,
    /// The same memory as the device sees it, if it could be pinned.
    pub mapped: Option<Addr>,
}

impl HostLayer {
    pub fn offset(&self, expert: usize) -> u64 {
        (expert * self.spec.blob_bytes) as u64
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub uses: usize,
    pub hits: usize,
    pub link_bytes: usize,
    pub cpu_bytes: usize,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.uses += other.uses;
        self.hits += other.hits;
        self.link_bytes += other.link_bytes;
        self.cpu_bytes += other.cpu_bytes;
    }
}

struct Miss {
    expert: usize,
    rows: usize,
}

impl Miss {
    /// In passes over one expert for one token.
    fn cpu_cost(&self) -> f64 {
        cpu_passes(self.rows)
    }
}

pub struct Clerk {
    pub cache: ExpertCache,
    pub layers: Vec<HostLayer>,
    /// With the mailbox's host address.
    line: Line,
    ticket: u32,
    link_gbs: f64,
    /// For steps of one token, and of several.
    cpu_gbs: [f64; 2],
    /// A row for each pair that the CPU computes.
    results: Vec<f32>,
}

impl Clerk {
    pub fn new(layers: Vec<HostLayer>, line: Line, link_gbs: f64, cpu_gbs: f64) -> Self {
        let cache =
            ExpertCache::new(layers.iter().map(|l| (l.spec.usage.experts, l.spec.blob_bytes)));
        Self {
            cache,
            layers,
            line,
            ticket: 0,
            link_gbs,
            cpu_gbs: [cpu_gbs; 2],
            results: Vec::new(),
        }
    }

    /// Starts counting tickets anew. The device must be idle, with its desk cleared.
    pub fn reset(&mut self) {
        let flags = self.mailbox(0).flags();
        for flag in [&flags.asked, &flags.failed, &flags.answered, &flags.computed] {
            flag.post(0);
        }
        self.ticket = 0;
        self.cache.empty();
    }

    fn mailbox(&self, pairs: usize) -> Mailbox {
        // SAFETY: the stage keeps the mailbox alive longer than its clerk, which follows the flags.
        unsafe { Mailbox::new(self.line.for_pairs(pairs)) }
    }

    pub fn device_gave_up(&self) -> bool {
        self.mailbox(0).flags().failed.read() != 0
    }

    /// Answers every cached layer of a step of `rows` tokens. None if it was cancelled.
    pub fn serve(
        &mut self,
        rows: usize,
        pool: &SharedPool,
        cancel: &AtomicBool,
    ) -> Option<Traffic> {
        let mut traffic = Traffic::default();
        self.cache.age(rows);
        for layer in 0..self.layers.len() {
            let pairs = rows * self.layers[layer].spec.usage.used;
            let mailbox = self.mailbox(pairs);
            if self.line.cpu_share != 0 {
                lock(pool).wake();
            }
            let victims = self.cache.victims(layer, pairs);
            self.ticket = self.ticket.wrapping_add(1);
            let flags = mailbox.flags();
            let give_up = |_| cancel.load(Ordering::Relaxed) || flags.failed.read() != 0;
            if !flags.asked.wait(self.ticket, give_up) {
                return None;
            }
            let for_cpu = self.answer(layer, mailbox, pairs, victims, &mut traffic);
            flags.answered.post(self.ticket);
            if !for_cpu.is_empty() {
                self.compute(layer, mailbox, rows, &for_cpu, &mut lock(pool));
                flags.computed.post(self.ticket);
            }
        }
        Some(traffic)
    }

    /// Writes the orders, and returns the misses that are left to the CPU.
    fn answer(
        &mut self,
        layer: usize,
        mailbox: Mailbox,
        pairs: usize,
        mut victims: Victims,
        traffic: &mut Traffic,
    ) -> Vec<Miss> {
        let (host, cache, orders) = (&self.layers[layer], &mut self.cache, mailbox.orders());
        let (used, blob_bytes) = (host.spec.usage.used, host.spec.blob_bytes);
        let mut choices = mailbox.choices(pairs).to_vec();
        cache.request(layer, &choices, used);
        choices.sort_unstable();

        let (mut misses, mut for_cpu) = (Vec::new(), Vec::new());
        for run in choices.chunk_by(|a, b| a == b) {
            let (expert, rows) = (run[0] as usize, run.len());
            let home = cache.home(layer, expert);
            orders.table[expert] = home.unwrap_or(0);
            traffic.uses += rows;
            match home {
                Some(_) => traffic.hits += rows,
                None if host.mapped.is_none() || cache.is_arriving(layer, expert) => {
                    for_cpu.push(Miss { expert, rows });
                }
                None => misses.push(Miss { expert, rows }),
            }
        }

        // The link takes those that would cost the CPU most, then those most worth keeping.
        let worth = |miss: &Miss| cache.worth(layer, miss.expert);
        misses.sort_unstable_by(|a, b| b.rows.cmp(&a.rows).then(worth(b).total_cmp(&worth(a))));
        if self.line.cpu_share != 0 {
            let seconds = |gbs: f64| blob_bytes as f64 / (gbs * 1e9);
            let cpu_s = seconds(self.cpu_gbs[(pairs > used) as usize]);
            let backlog_s = for_cpu.iter().map(Miss::cpu_cost).sum::<f64>() * cpu_s;
            let costs_s: Vec<f64> = misses.iter().map(|miss| miss.cpu_cost() * cpu_s).collect();
            let count = link_share(&costs_s, backlog_s, seconds(self.link_gbs));
            for_cpu.extend(misses.drain(count.min(cache.spare_chosen(&mut victims))..));
        } else {
            cache.spare_chosen(&mut victims);
        }

        let mut fetches = 0;
        for miss in &misses {
            let from = host.mapped.unwrap_or_default() + host.offset(miss.expert);
            // With no slot to spare, the device reads the expert where it is.
            let slot = cache.fetch(&mut victims, layer, miss.expert);
            orders.table[miss.expert] = slot.unwrap_or(from);
            if let Some(to) = slot {
                orders.fetches[fetches] = FetchOrder { to, from };
                fetches += 1;
            }
        }
        orders.header.fetches = fetches as u32;
        orders.header.cpu_share = for_cpu.len() as u32;
        traffic.link_bytes += misses.len() * blob_bytes;
        traffic.cpu_bytes += for_cpu.len() * blob_bytes;
        for_cpu
    }

    fn compute(
        &mut self,
        layer: usize,
        mailbox: Mailbox,
        rows: usize,
        misses: &[Miss],
        pool: &mut Pool,
    ) {
        let start = Instant::now();
        let host = &self.layers[layer];
        let (kernel, used) = (&host.spec.usage.kernel, host.spec.usage.used);
        let (choices, weights) = (mailbox.choices(rows * used), mailbox.weights(rows * used));
        let mut pairs = Vec::new();
        let experts: Vec<Expert> = misses
            .iter()
            .map(|miss| {
                let first = pairs.len();
                pairs.extend(
                    (0..choices.len()).filter(|&pair| choices[pair] as usize == miss.expert),
                );
                let base = host.host + host.offset(miss.expert);
                Expert {
                    gate: kernel.gate.map(|gate| gate.on_cpu(0, base)),
                    up: kernel.up.on_cpu(0, base),
                    down: kernel.down.on_cpu(0, base),
                    pairs: (first..pairs.len())
                        .map(|i| ((pairs[i] / used) as u32, i as u32))
                        .collect(),
                }
            })
            .collect();

        let width = kernel.down.rows;
        self.results.resize(self.results.len().max(pairs.len() * width), 0.0);
        let results = Rows::packed(self.results.as_mut_ptr() as Addr, width);
        let (inputs, sums) = (mailbox.inputs(kernel.up.columns), mailbox.sums(width));
        // SAFETY: the arena and the mailbox outlive the clerk, the device has posted the inputs and
        // reads the sums only after the flag, and each task writes the sum of its own token.
        unsafe {
            let out = Target::plain(results).on_cpu();
            orlop_cpu::feed_forward(pool, inputs.on_cpu(), kernel.activation, &experts, out);
            pool.for_each(rows, |row| {
                let sum = sums.row_mut(row);
                sum.fill(0.0);
                for (index, &pair) in
                    pairs.iter().enumerate().filter(|&(_, pair)| pair / used == row)
                {
                    sum.iter_mut()
                        .zip(results.row(index))
                        .for_each(|(sum, x)| *sum += weights[pair] * x);
                }
            });
        }

        let bytes = misses.iter().map(Miss::cpu_cost).sum::<f64>() * host.spec.blob_bytes as f64;
        let rate = &mut self.cpu_gbs[(rows > 1) as usize];
        // One stall, such as a thread that lost its core, must not shut the CPU out for good.
        let seen = (bytes / start.elapsed().as_secs_f64() / 1e9).clamp(*rate / 2.0, *rate * 2.0);
        *rate += LEARNING_RATE * (seen - *rate);
    }
}

/// How many of the first misses the link should take for it and the CPU to finish soonest.
fn link_share(cpu_costs_s: &[f64], cpu_backlog_s: f64, fetch_s: f64) -> usize {
    let mut cpu_s = cpu_backlog_s + cpu_costs_s.iter().sum::<f64>();
    let mut best = (cpu_s.max(DEVICE_COMPUTE_S), 0);
    for (index, cost_s) in cpu_costs_s.iter().enumerate() {
        cpu_s -= cost_s;
        let finish_s = cpu_s.max((index + 1) as f64 * fetch_s + DEVICE_COMPUTE_S);
        if finish_s <= best.0 {
            best = (finish_s, index + 1);
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use super::link_share;

    #[test]
    fn misses_are_split_so_that_both_finish_together() {
        assert_eq!(link_share(&[60e-6; 4], 0.0, 55e-6), 2);
        assert_eq!(link_share(&[60e-6; 3], 0.0, 220e-6), 0);
        assert_eq!(link_share(&[60e-6; 5], 0.0, 220e-6), 1);
        assert_eq!(link_share(&[60e-6; 2], 500e-6, 55e-6), 2);
        assert_eq!(link_share(&[], 0.0, 55e-6), 0);
    }
}

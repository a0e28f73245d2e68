//! Kernels that may read from host memory: what they need, and the road it takes in one step.

use std::collections::HashMap;

use orlop_cpu::{PAGE_TOKENS, Pool};

use super::{Action, Lowering};
use crate::host::errands::{Errand, Tray};
use crate::kernels::attention::{Attention, Newest, Oldest, OldestPages};
use crate::kernels::errand::{Collect, Join, Parcel, Post, Ticket};
use crate::kernels::feed_forward::FeedForward;
use crate::kernels::linear::Linear;
use crate::kernels::{Addr, Context, Kernel, Rows, Target};
use crate::program::WeightId;

/// The bulk of what an operation reads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reads {
    #[default]
    Little,
    Matrices,
    Experts,
    Pages {
        cache: usize,
        /// It reads only a few blocks, which it picks during the step.
        sparse: bool,
    },
}

/// What one operation turned out to need.
#[derive(Default)]
pub struct OpUsage {
    pub weights: Vec<WeightId>,
    pub reads: Reads,
    /// The floats of the tray that a row takes, or zero if the CPU cannot help.
    pub errand_floats: usize,
}

/// How one operation gets at host memory in one step.
#[derive(Default)]
pub struct Route {
    /// The item of the feed that it has to wait for.
    pub item: Option<usize>,
    /// Where its weights are, each with the stride of its experts.
    pub weights: Vec<(WeightId, (Addr, u64))>,
    /// The weights are on the host, where the CPU computes the product.
    pub on_cpu: bool,
    /// For each row, the pages that the CPU attends to. Empty if it takes none.
    pub oldest: Vec<OldestPages>,
}

/// By the number of each operation in its stage.
pub type Routes = HashMap<usize, Route>;

/// A kernel from rows to rows that the CPU can run in a device's place.
pub trait Product: Kernel + 'static {
    fn operands(&mut self) -> (&mut Rows, Vec<&mut Target>);
}

impl Product for Linear {
    fn operands(&mut self) -> (&mut Rows, Vec<&mut Target>) {
        (&mut self.input.rows, self.parts.iter_mut().map(|(_, target)| target).collect())
    }
}

impl Product for FeedForward {
    fn operands(&mut self) -> (&mut Rows, Vec<&mut Target>) {
        (&mut self.input.rows, vec![&mut self.out])
    }
}

/// A product on the host, with scratch for its normalised input.
struct ProductErrand<P>(P, Addr);

impl<P: Product> Errand for ProductErrand<P> {
    unsafe fn run(&self, pool: &mut Pool) {
        // SAFETY: its weights are in the arena, and all else is in the tray.
        unsafe { self.0.cpu(Context { scratch: self.1, exact: false }, pool) }
    }
}

impl<'a> Lowering<'a> {
    /// To be called before each operation is lowered.
    pub fn next_op(&mut self) {
        self.route = self.routes.and_then(|routes| routes.get(&self.ops));
        self.ops += 1;
        self.usage.ops.push(OpUsage::default());
    }

    pub(super) fn op_usage(&mut self) -> &mut OpUsage {
        self.usage.ops.last_mut().expect("an operation is being lowered")
    }

    /// Pushes the one kernel of an operation that `reads` something.
    pub fn push_reader(&mut self, kernel: impl Kernel + 'static, reads: Reads) {
        self.op_usage().reads = reads;
        let item = self.route.and_then(|route| route.item);
        self.actions.extend(item.map(|item| Action::Await { item }));
        self.push(kernel);
        self.actions.extend(item.map(|item| Action::Release { item }));
    }

    fn next_ticket(&self) -> Ticket {
        let (number, rows) = (self.errands.len() as u32 + 1, self.batch.rows as u32);
        Ticket { tray: self.tray.mapped, number, rows }
    }

    pub fn push_product(&mut self, mut kernel: impl Product) {
        let (input, targets) = kernel.operands();
        let widths = targets.iter().map(|target| target.rows.width).chain([input.width; 2]);
        self.op_usage().errand_floats = widths.map(|width| Tray::floats(width as usize)).sum();
        if !self.route.is_some_and(|route| route.on_cpu) {
            return self.push_reader(kernel, Reads::Matrices);
        }
        let (ticket, rows, mut tray) = (self.next_ticket(), self.batch.rows, self.tray);
        let [posted, scratch] = [(); 2].map(|()| tray.take(rows, input.width as usize));
        let from = std::mem::replace(input, posted.host);
        let parcel = Parcel { from, to: posted.mapped.addr, count: rows as u64 };
        self.push(Post { ticket, parcels: [parcel, Parcel::default(), Parcel::default()] });
        for target in targets {
            let results = tray.take(rows, target.rows.width as usize);
            let out = std::mem::replace(target, Target::plain(results.host));
            self.push(Collect { ticket, results: results.mapped, out });
        }
        self.errands.push(Box::new(ProductErrand(kernel, scratch.host.addr)));
    }

    pub fn push_attention(&mut self, mut kernel: Attention, cache: usize) {
        let Attention { mut q, mut rope, heads, scale, out, .. } = kernel;
        let reads = Reads::Pages { cache, sparse: kernel.picks.is_some() };
        let (q_width, out_width) = (q.rows.width as usize, out.width as usize);
        let widths = [q_width, kernel.cache.k_dim, rope.pairs, out_width, heads, heads];
        if kernel.picks.is_none() && kernel.window == 0 {
            self.op_usage().errand_floats = widths.map(Tray::floats).iter().sum();
        }
        let Some(route) = self.route.filter(|route| !route.oldest.is_empty()) else {
            return self.push_reader(kernel, reads);
        };
        let (ticket, rows, mut tray) = (self.next_ticket(), self.batch.rows, self.tray);
        let [queries, norm, frequencies, theirs, their_log_sums, our_log_sums] =
            widths.map(|width| tray.take(rows, width));

        let mut parcels = [Parcel::default(); 3];
        parcels[0] = Parcel { from: q.rows, to: queries.mapped.addr, count: rows as u64 };
        q.rows = queries.host;
        // These are small, and the host has no other copy of them.
        let constants = [(&mut q.norm.weight, norm), (&mut rope.frequencies, frequencies)];
        for (parcel, (addr, posted)) in parcels[1..].iter_mut().zip(constants) {
            if *addr != 0 {
                let from = Rows { addr: std::mem::replace(addr, posted.host.addr), ..posted.host };
                *parcel = Parcel { from, to: posted.mapped.addr, count: 1 };
            }
        }
        self.errands.push(Box::new(Oldest {
            rows: route.oldest.clone(),
            q,
            rope,
            cache: kernel.cache,
            scale,
            out: theirs.host,
            log_sums: their_log_sums.host,
        }));

        let mut newest = Newest { log_sums: our_log_sums.mapped, ..Newest::default() };
        for (first, oldest) in newest.first_positions.iter_mut().zip(&route.oldest) {
            *first = (oldest.pages.len() * PAGE_TOKENS) as u32;
        }
        kernel.newest = Some(newest);
        self.push(Post { ticket, parcels });
        self.push_reader(kernel, reads);
        let [theirs, their_log_sums, our_log_sums] =
            [theirs, their_log_sums, our_log_sums].map(|rows| rows.mapped);
        self.push(Join { ticket, theirs, their_log_sums, our_log_sums, out });
    }
}

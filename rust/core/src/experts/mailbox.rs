//! Pinned memory through which a device and the host talk in the middle of a step.
//!
//! Each exchange has a ticket, counted by both sides. The device fills in the request and posts
//! the ticket in `asked`; the host fills in orders and posts it in `answered`, and later its sums
//! and `computed`. Each flag has one writer. `cuda/exchange.cu` mirrors these structs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use crate::kernels::{Addr, Rows, slice_mut};

/// A virtual device shares its cores with the host, so it has to be far more patient than a GPU.
pub const VIRTUAL_PATIENCE: Duration = Duration::from_secs(30);

#[repr(C, align(128))]
pub struct Flag(AtomicU32);

impl Flag {
    pub fn post(&self, ticket: u32) {
        self.0.store(ticket, Ordering::Release);
    }

    pub fn read(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    /// Waits for `ticket`, unless `give_up` says so first. Short waits never leave the core.
    pub fn wait(&self, ticket: u32, give_up: impl Fn(Duration) -> bool) -> bool {
        let start = Instant::now();
        loop {
            for _ in 0..64 {
                if self.read() == ticket {
                    return true;
                }
                std::hint::spin_loop();
            }
            match start.elapsed() {
                waited if give_up(waited) => return self.read() == ticket,
                waited if waited.as_millis() >= 5 => std::thread::sleep(Duration::from_micros(50)),
                waited if waited.as_micros() >= 200 => std::thread::yield_now(),
                _ => {}
            }
        }
    }
}

#[repr(C)]
pub struct Flags {
    pub asked: Flag,
    /// Not zero once the device has given up waiting.
    pub failed: Flag,
    pub answered: Flag,
    pub computed: Flag,
}

/// The device's own notes, in its memory. Its copy of the orders follows.
#[repr(C, align(16))]
pub struct Desk {
    pub ticket: u32,
    pub failed: u32,
}

#[repr(C, align(16))]
pub struct OrdersHeader {
    pub fetches: u32,
    /// Whether the CPU computes any expert.
    pub cpu_share: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FetchOrder {
    pub to: Addr,
    pub from: Addr,
}

pub struct Orders<'a> {
    pub header: &'a mut OrdersHeader,
    /// Where each chosen expert will be, or zero if the CPU computes it.
    pub table: &'a mut [Addr],
    pub fetches: &'a mut [FetchOrder],
}

/// The two ends of a mailbox. Offsets are in bytes from `mailbox`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Line {
    pub mailbox: Addr,
    pub desk: Addr,
    /// Entries in the table: the most experts that a layer has, made even.
    experts: u32,
    /// The most fetches that this step can order.
    fetches: u32,
    choices: u32,
    weights: u32,
    inputs: u32,
    sums: u32,
    end: u32,
    pub cpu_share: u32,
}

impl Line {
    /// Lays out a mailbox for steps of up to `rows` tokens. The addresses are left to fill in.
    pub fn new(experts: usize, used: usize, rows: usize, width: usize) -> Self {
        let experts = experts.next_multiple_of(2) as u32;
        let mut line = Self { experts, fetches: experts, ..Self::default() };
        let mut end = size_of::<Flags>() + line.orders_bytes();
        let mut take = |bytes: usize| {
            let start = end.next_multiple_of(128);
            end = start + bytes;
            start as u32
        };
        [line.choices, line.weights] = [(); 2].map(|()| take(rows * used * 4));
        [line.inputs, line.sums] = [(); 2].map(|()| take(rows * width * 4));
        line.end = take(0);
        line
    }

    /// Narrows the orders to what a step of `pairs` choices can need.
    pub fn for_pairs(self, pairs: usize) -> Self {
        Self { fetches: self.experts.min(pairs as u32), ..self }
    }

    pub fn mailbox_bytes(&self) -> usize {
        self.end as usize
    }

    pub fn desk_bytes(&self) -> usize {
        size_of::<Desk>() + self.orders_bytes()
    }

    pub fn orders_bytes(&self) -> usize {
        size_of::<OrdersHeader>() + self.experts as usize * 8 + self.fetches as usize * 16
    }

    /// The device's copy of the orders.
    pub fn orders(&self) -> Addr {
        self.desk + size_of::<Desk>() as u64
    }

    pub fn table(&self) -> Addr {
        self.orders() + size_of::<OrdersHeader>() as u64
    }

    /// # Safety
    /// The desk must be in host memory, and the caller must be its device.
    pub unsafe fn desk<'a>(&self) -> &'a mut Desk {
        // SAFETY: the caller's promise.
        unsafe { &mut *(self.desk as *mut Desk) }
    }

    /// # Safety
    /// `addr` must hold orders in host memory that nothing else touches meanwhile.
    pub unsafe fn orders_at<'a>(&self, addr: Addr) -> Orders<'a> {
        let table = addr + size_of::<OrdersHeader>() as u64;
        // SAFETY: the caller's promise; the three parts do not overlap.
        unsafe {
            Orders {
                header: &mut *(addr as *mut OrdersHeader),
                table: slice_mut(table, self.experts as usize),
                fetches: slice_mut(table + self.experts as u64 * 8, self.fetches as usize),
            }
        }
    }
}

/// A mailbox as a CPU sees it, be it the host or a virtual device.
#[derive(Clone, Copy)]
pub struct Mailbox(Line);

impl Mailbox {
    /// # Safety
    /// `line.mailbox` must be the mailbox's host address for as long as this is used, and each part
    /// may be touched only while the flags say that it is the caller's turn.
    pub unsafe fn new(line: Line) -> Self {
        Self(line)
    }

    pub fn flags<'a>(self) -> &'a Flags {
        // SAFETY: the promise of `new`; flags are atomic.
        unsafe { &*(self.0.mailbox as *const Flags) }
    }

    pub fn orders_addr(self) -> Addr {
        self.0.mailbox + size_of::<Flags>() as u64
    }

    pub fn orders<'a>(self) -> Orders<'a> {
        // SAFETY: the promise of `new`.
        unsafe { self.0.orders_at(self.orders_addr()) }
    }

    pub fn choices<'a>(self, pairs: usize) -> &'a mut [u32] {
        // SAFETY: the promise of `new`.
        unsafe { slice_mut(self.0.mailbox + self.0.choices as u64, pairs) }
    }

    pub fn weights<'a>(self, pairs: usize) -> &'a mut [f32] {
        // SAFETY: the promise of `new`.
        unsafe { slice_mut(self.0.mailbox + self.0.weights as u64, pairs) }
    }

    /// The experts' input, already normalised.
    pub fn inputs(self, width: usize) -> Rows {
        Rows::packed(self.0.mailbox + self.0.inputs as u64, width)
    }

    /// For each token, the weighted sum of the experts that the CPU computed.
    pub fn sums(self, width: usize) -> Rows {
        Rows::packed(self.0.mailbox + self.0.sums as u64, width)
    }

    /// A virtual device's wait. The first timeout fails the step and cancels all later waits.
    pub fn await_on_device(self, flag: &Flag, desk: &mut Desk) -> bool {
        if desk.failed == 0 && !flag.wait(desk.ticket, |waited| waited > VIRTUAL_PATIENCE) {
            desk.failed = 1;
            self.flags().failed.post(1);
        }
        desk.failed == 0
    }
}

//! Copies made by a kernel, which can stand in a graph between dependent launches.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::pieces::{Divisible, Work};
use super::{Addr, Context, Gpu, Kernel, Launch, Unit, slice, slice_mut};

/// A long transfer is cut at multiples of this, which keeps its alignment.
const PART_BYTES: usize = 4 << 10;

/// Either end may be mapped host memory. Addresses and size are multiples of 4.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Transfer {
    pub to: Addr,
    pub from: Addr,
    pub bytes: u64,
}

impl Transfer {
    pub fn new(to: Addr, from: Addr, bytes: usize) -> Self {
        Self { to, from, bytes: bytes as u64 }
    }
}

impl Kernel for Transfer {
    unsafe fn cpu(&self, _: Context, _: &mut orlop_cpu::Pool) {
        let bytes = self.bytes as usize;
        // SAFETY: the caller's promise; the two ends never overlap.
        unsafe { slice_mut::<u8>(self.to, bytes).copy_from_slice(slice(self.from, bytes)) };
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let blocks = (self.bytes as usize).div_ceil(512 * 16).min(32);
        vec![Unit::new("transfer.cu").launch("transfer", [blocks, 1, 1], 512, self)]
    }

    fn divisible(&self) -> Option<&dyn Divisible> {
        Some(self)
    }
}

impl Divisible for Transfer {
    fn parts(&self) -> usize {
        (self.bytes as usize).div_ceil(PART_BYTES)
    }

    fn only(&self, parts: Range<usize>) -> Box<dyn Divisible> {
        let [start, end] = [parts.start, parts.end].map(|part| (part * PART_BYTES) as u64);
        let bytes = end.min(self.bytes) - start;
        Box::new(Self { to: self.to + start, from: self.from + start, bytes })
    }

    fn work(&self, _exact: bool) -> Work {
        Work { link_bytes: self.bytes as f64, ..Work::default() }
    }
}

/// Many transfers, in no order.
#[derive(Clone, Copy)]
pub struct Transfers {
    list: Addr,
    count: usize,
    longest_bytes: u64,
}

impl Transfers {
    pub const NAME: &str = "transfers";

    /// `list` is where the device finds `transfers`.
    pub fn new(transfers: &[Transfer], list: Addr) -> Self {
        let longest_bytes = transfers.iter().map(|transfer| transfer.bytes).max().unwrap_or(0);
        Self { list, count: transfers.len(), longest_bytes }
    }
}

impl Kernel for Transfers {
    unsafe fn cpu(&self, _: Context, pool: &mut orlop_cpu::Pool) {
        // SAFETY: the caller's promise.
        let list = unsafe { slice::<Transfer>(self.list, self.count) };
        pool.for_each(list.len(), |index| {
            let (Transfer { to, from, .. }, bytes) = (list[index], list[index].bytes as usize);
            // SAFETY: the caller's promise; no transfer writes where another reads or writes.
            unsafe { slice_mut::<u8>(to, bytes).copy_from_slice(slice(from, bytes)) };
        });
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let (blocks, params) = (self.count.min(64), [self.list, self.count as u64]);
        vec![Unit::new("transfer.cu").launch(Self::NAME, [blocks, 1, 1], 512, &params)]
    }

    fn divisible(&self) -> Option<&dyn Divisible> {
        Some(self)
    }
}

impl Divisible for Transfers {
    fn parts(&self) -> usize {
        self.count
    }

    fn only(&self, parts: Range<usize>) -> Box<dyn Divisible> {
        let list = self.list + (parts.start * size_of::<Transfer>()) as u64;
        Box::new(Self { list, count: parts.len(), ..*self })
    }

    fn work(&self, _exact: bool) -> Work {
        Work { link_bytes: self.count as f64 * self.longest_bytes as f64, ..Work::default() }
    }
}

/// Waits until an emulated link is free, and books it for `nanoseconds`.
pub fn pace(clock: Addr, nanoseconds: u64) -> Launch {
    Unit::new("transfer.cu").launch("pace", [1, 1, 1], 32, &[clock, nanoseconds])
}

//! Copies made by a kernel, which can stand in a graph between dependent launches.

use bytemuck::{Pod, Zeroable};

use super::{Addr, Context, Gpu, Kernel, Launch, Unit, slice, slice_mut};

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
}

/// Many transfers, in no order and in one launch.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Transfers {
    pub list: Addr,
    pub count: u64,
}

impl Transfers {
    pub const NAME: &str = "transfers";
}

impl Kernel for Transfers {
    unsafe fn cpu(&self, _: Context, pool: &mut orlop_cpu::Pool) {
        // SAFETY: the caller's promise.
        let list = unsafe { slice::<Transfer>(self.list, self.count as usize) };
        pool.for_each(list.len(), |index| {
            let (Transfer { to, from, .. }, bytes) = (list[index], list[index].bytes as usize);
            // SAFETY: the caller's promise; no transfer writes where another reads or writes.
            unsafe { slice_mut::<u8>(to, bytes).copy_from_slice(slice(from, bytes)) };
        });
    }

    fn cuda(&self, _: Context, _: &Gpu) -> Vec<Launch> {
        let blocks = (self.count as usize).min(64);
        vec![Unit::new("transfer.cu").launch(Self::NAME, [blocks, 1, 1], 512, self)]
    }
}

/// Waits until an emulated link is free, and books it for `nanoseconds`.
pub fn pace(clock: Addr, nanoseconds: u64) -> Launch {
    Unit::new("transfer.cu").launch("pace", [1, 1, 1], 32, &[clock, nanoseconds])
}

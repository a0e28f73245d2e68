//! What every other module needs: addresses, locks, errors and system calls.

mod error;
pub mod sys;

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

pub use error::{Error, ErrorKind, Memory, Result};
pub(crate) use error::{ensure, failure};

/// An address, as the processor that uses it sees it. Zero means "none".
pub type Addr = u64;

/// Of every allocation on a device.
pub const ALIGNMENT: usize = 256;

/// # Safety
/// `addr` must name `len` aligned values in host memory that nothing writes while the slice lives.
pub unsafe fn slice<'a, T: Pod>(addr: Addr, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(addr as *const T, len) }
}

/// # Safety
/// `addr` must name `len` aligned values in host memory that nothing else touches meanwhile.
pub unsafe fn slice_mut<'a, T: Pod>(addr: Addr, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(addr as *mut T, len) }
}

/// Ignores poisoning: a panic fails its step, after which the stage resets what the lock guards.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A place in host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostAddr {
    pub host: Addr,
    /// The same place as the device sees it, if the memory is pinned.
    pub mapped: Option<Addr>,
    /// The start of the range that was pinned together. No copy may span two of those.
    pub range: Addr,
}

impl HostAddr {
    pub fn new(host: Addr, mapped: Option<Addr>) -> Self {
        Self { host, mapped, range: host }
    }

    pub fn skip(self, bytes: usize) -> Self {
        let skip = |addr| addr + bytes as u64;
        Self { host: skip(self.host), mapped: self.mapped.map(skip), ..self }
    }
}

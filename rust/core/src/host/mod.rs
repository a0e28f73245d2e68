//! What a step reads from host memory that is known before it starts: KV pages, dense weights and
//! a long prompt's experts. `docs/host-memory.md` is the tour.

pub mod balance;
pub mod errands;
pub mod feed;
pub mod kv;
pub mod routing;

use std::sync::{Arc, Mutex};

use crate::experts::lock;
use crate::kernels::Addr;

/// The start of some host memory.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub host: Addr,
    /// The same memory as the device sees it, if it could be pinned.
    pub mapped: Option<Addr>,
}

impl Stored {
    pub fn skip(self, bytes: usize) -> Self {
        let skip = |addr| addr + bytes as u64;
        Self { host: skip(self.host), mapped: self.mapped.map(skip) }
    }
}

/// What the pin limit still allows, for all stages together.
#[derive(Clone)]
pub struct PinBudget(Arc<Mutex<usize>>);

impl PinBudget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(bytes)))
    }

    pub fn left_bytes(&self) -> usize {
        *lock(&self.0)
    }

    pub fn pin(&self, device: &mut dyn crate::device::Device, host: Addr, bytes: usize) -> Stored {
        let (mut mapped, mut left) = (None, lock(&self.0));
        if bytes <= *left {
            mapped = device.pin(host, bytes);
            // After a refusal the system is short of pinnable memory, so ask for no more.
            *left = mapped.map_or(0, |_| *left - bytes);
        }
        Stored { host, mapped }
    }
}

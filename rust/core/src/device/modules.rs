//! The kernels that a device has loaded, and what they take from the card's context.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::driver::{Card, call};
use crate::Result;
use crate::base::{failure, lock};
use crate::kernels::{Launch, Unit};

/// The files whose kernels call `store_release`. For each such fence that it loads, driver 580 on an
/// H100 takes memory that unloading does not free. So these modules are loaded once and stay with
/// the context. Devices share them, so their kernels may not ask for dynamic shared memory.
const FENCING_FILES: [&str; 3] = ["channel_experts.cu", "channel_tasks.cu", "expert_card.cu"];

/// What the devices of one card have in common.
#[derive(Default)]
struct Shared {
    devices: usize,
    /// The handles of the modules that stay, by cubin.
    kept: HashMap<Vec<u8>, usize>,
}

static SHARED: Mutex<BTreeMap<sys::CUdevice, Shared>> = Mutex::new(BTreeMap::new());

/// A compiled unit, and the kernels of it that will be launched.
pub struct Module {
    pub unit: Unit,
    pub kernels: Vec<&'static str>,
    pub cubin: Vec<u8>,
}

struct Function {
    handle: sys::CUfunction,
    /// The dynamic shared memory that it has been allowed.
    shared_bytes: u32,
}

/// The card must be bound for every method, and for the drop.
pub(super) struct Modules {
    card: Card,
    owned: Vec<sys::CUmodule>,
    functions: HashMap<Unit, HashMap<&'static str, Function>>,
}

impl Modules {
    pub fn new(card: Card) -> Self {
        lock(&SHARED).entry(card.device).or_default().devices += 1;
        Self { card, owned: Vec::new(), functions: HashMap::new() }
    }

    pub fn load(&mut self, Module { unit, kernels, cubin }: Module) -> Result<()> {
        let mut cards = lock(&SHARED);
        let kept = &mut cards.entry(self.card.device).or_default().kept;
        let mut handle = kept.get(&cubin).map_or(ptr::null_mut(), |&it| it as sys::CUmodule);
        if handle.is_null() {
            call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast()))?;
            if FENCING_FILES.contains(&unit.file) {
                kept.insert(cubin, handle as usize);
            } else {
                self.owned.push(handle);
            }
        }
        let functions = self.functions.entry(unit).or_default();
        for name in kernels {
            let (mut function, text) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
            call!(cuModuleGetFunction(&mut function, handle, text.as_ptr()))?;
            self.card.reserve_stack(function)?;
            functions.insert(name, Function { handle: function, shared_bytes: 0 });
        }
        Ok(())
    }

    /// The kernel of a launch, allowed as much shared memory as the launch asks for.
    pub fn function(&mut self, launch: &Launch) -> Result<sys::CUfunction> {
        let Launch { unit, name, shared_bytes, .. } = launch;
        let function = self.functions.get_mut(unit).and_then(|functions| functions.get_mut(name));
        let function = function.ok_or_else(
            || failure!(Device, "kernel {name} of {unit:?} was not loaded"; "please report this"),
        )?;
        if *shared_bytes > function.shared_bytes {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function.handle, limit, *shared_bytes as i32))?;
            function.shared_bytes = *shared_bytes;
        }
        Ok(function.handle)
    }
}

impl Drop for Modules {
    /// The card's last device gives back the stacks, which the next plan would count as taken.
    fn drop(&mut self) {
        for &module in &self.owned {
            let _ = call!(cuModuleUnload(module));
        }
        let mut cards = lock(&SHARED);
        let shared = cards.entry(self.card.device).or_default();
        shared.devices -= 1;
        if shared.devices == 0 {
            self.card.release_stacks();
        }
    }
}

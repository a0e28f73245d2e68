//! The CUDA driver, which is loaded at run time and may be absent.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::Stream;
use super::slices::GreenContext;
use crate::base::{ErrorKind, Memory, ensure, failure, lock};
use crate::kernels::Gpu;
use crate::model::placement::Slice;
use crate::{Error, Result};

/// Calls the driver, and turns its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: each use passes live handles, and pointers that are valid for the call. Queued
        // work outlives no memory, by the contract of `Device`.
        $crate::device::driver::check(stringify!($function), unsafe {
            cudarc::driver::sys::$function($($argument),*)
        })
    };
}
pub(crate) use call;

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::out_of(
            Memory::Vram,
            "the GPU is out of memory",
            "close programs that use it",
        )),
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT => Err(
            failure!(Device, "the display driver's watchdog reset the GPU"; "close programs that use it"),
        ),
        _ => Err(
            failure!(Device, "the GPU failed with {status:?} in {function}"; "check nvidia-smi, or run on the CPU"),
        ),
    }
}

/// Such as 13000, or None with no driver.
pub fn version() -> Option<i32> {
    // SAFETY: this only tries to open the library. Any other call panics without it.
    if !unsafe { sys::is_culib_present() } {
        return None;
    }
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version)).ok().map(|()| version)
}

pub fn gpu_count() -> Result<usize> {
    // SAFETY: the library is present, and the call takes no pointer.
    match version().map(|_| unsafe { sys::cuInit(0) }) {
        None | Some(CUresult::CUDA_ERROR_NO_DEVICE) => return Ok(0),
        Some(status) => check("cuInit", status)?,
    }
    let mut count = 0;
    call!(cuDeviceGetCount(&mut count))?;
    Ok(count as usize)
}

fn text(bytes: &[c_char]) -> String {
    let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(bytes)).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

/// The cards with a TU116 or TU117 chip. No attribute tells them from an RTX 20 card.
fn lacks_tensor_cores(name: &str) -> bool {
    const OTHERS: [&str; 9] =
        ["MX450", "MX550", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000"];
    name.contains("GTX 16") || name.split(' ').any(|word| OTHERS.contains(&word))
}

/// One GPU, with its primary context.
#[derive(Clone, Copy)]
pub struct Card {
    pub(super) device: sys::CUdevice,
    context: usize,
    /// The multiprocessors that it is confined to.
    slice: Option<GreenContext>,
}

#[derive(serde::Serialize)]
pub struct Facts {
    pub name: String,
    pub uuid: String,
    pub pci_bus_id: String,
    #[serde(flatten)]
    pub gpu: Gpu,
    pub total_bytes: usize,
    pub free_bytes: usize,
}

impl Card {
    /// Contexts are kept until the process ends, so that free memory means the same to the planner
    /// as to the loader.
    pub fn open(ordinal: usize) -> Result<Self> {
        static CARDS: Mutex<BTreeMap<usize, Card>> = Mutex::new(BTreeMap::new());
        let mut cards = lock(&CARDS);
        if let Some(card) = cards.get(&ordinal) {
            return card.bind().map(|()| *card);
        }
        ensure!(ordinal < gpu_count()?, Device, "there is no GPU {ordinal}"; "list the GPUs with nvidia-smi");
        let (mut device, mut context) = (0, ptr::null_mut());
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        let card = Self { device, context: context as usize, slice: None };
        card.bind()?;
        card.release_stacks();
        cards.insert(ordinal, card);
        Ok(card)
    }

    /// The same card, with only the multiprocessors of `slice` if there is one.
    pub fn confined(self, slice: Option<Slice>) -> Result<Self> {
        let slice = slice.map(|slice| GreenContext::open(self.device, slice)).transpose()?;
        Ok(Self { slice, ..self })
    }

    /// The card must be bound.
    pub(super) fn create_stream(&self, kind: Stream, stream: &mut sys::CUstream) -> Result<()> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        match self.slice {
            Some(slice) => slice.create_stream(kind, stream, flags),
            None => call!(cuStreamCreate(stream, flags)),
        }
    }

    /// Directs this thread's driver calls to the card.
    pub fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context as sys::CUcontext))
    }

    /// The driver sets aside a stack for every thread that the card can hold. Ours need little of
    /// it, and the memory is better spent on experts. The card must be bound.
    pub(super) fn release_stacks(&self) {
        let _ = call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, 0));
    }

    /// Grows the threads' stacks to what a kernel needs. The driver would do so at its first
    /// launch, where a lack of memory fails a step and not a load, which can plan again.
    pub(super) fn reserve_stack(&self, kernel: sys::CUfunction) -> Result<()> {
        let (mut needed_bytes, mut bytes) = (0, 0);
        let local = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
        call!(cuFuncGetAttribute(&mut needed_bytes, local, kernel))?;
        call!(cuCtxGetLimit(&mut bytes, sys::CUlimit::CU_LIMIT_STACK_SIZE))?;
        if needed_bytes as usize <= bytes {
            return Ok(());
        }
        match call!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, needed_bytes as usize)) {
            Err(error) if error.kind == ErrorKind::OutOfMemory => Err(error),
            // A driver that takes no such limit still grows the stacks by itself.
            _ => Ok(()),
        }
    }

    fn attribute(&self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, self.device))?;
        Ok(value as usize)
    }

    pub fn gpu(&self, forced_arch: Option<u32>) -> Result<Gpu> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let all = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let multiprocessors = self.slice.map_or(all, |slice| slice.multiprocessors);
        let clock_khz = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
        if let Some(arch) = forced_arch {
            return Ok(Gpu { multiprocessors, clock_khz, ..Gpu::typical(arch) });
        }
        let shared = Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let arch = (major * 10 + minor) as u32;
        let (shared_bytes, tensor_cores) =
            (self.attribute(shared)?, !lacks_tensor_cores(&self.name()?));
        Ok(Gpu { arch, multiprocessors, shared_bytes, clock_khz, tensor_cores })
    }

    fn name(&self) -> Result<String> {
        let mut name = [0 as c_char; 256];
        call!(cuDeviceGetName(name.as_mut_ptr(), 255, self.device)).map(|()| text(&name))
    }

    /// The free and the total bytes. The card must be bound.
    pub(super) fn memory(&self) -> Result<(usize, usize)> {
        let (mut free_bytes, mut total_bytes) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free_bytes, &mut total_bytes))?;
        Ok((free_bytes, total_bytes))
    }

    pub fn facts(&self) -> Result<Facts> {
        let mut bus = [0 as c_char; 32];
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        call!(cuDeviceGetPCIBusId(bus.as_mut_ptr(), 31, self.device))?;
        call!(cuDeviceGetUuid_v2(&mut uuid, self.device))?;
        let (free_bytes, total_bytes) = self.memory()?;
        Ok(Facts {
            name: self.name()?,
            uuid: uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
            pci_bus_id: text(&bus),
            gpu: self.gpu(None)?,
            total_bytes,
            free_bytes,
        })
    }
}

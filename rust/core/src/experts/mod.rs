//! Brings experts from the host arena to a device, on demand or in the background.

pub mod clerk;
pub mod mailbox;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use self::clerk::{Clerk, Traffic};
use crate::device::{Device, Lane, SharedPool};
use crate::{Error, Result};

/// The routing of this many of a streamed step's last tokens is counted, so that decode starts
/// informed.
pub const REMEMBERED_ROWS: usize = 512;

/// How often a wait for the clerk checks that the device is still at work.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Runs a [`Clerk`] on a thread that makes no driver calls, so that the device gets its answers even
/// while a launch blocks.
pub struct Office {
    clerk: Arc<Mutex<Clerk>>,
    cancel: Arc<AtomicBool>,
    steps: Option<Sender<usize>>,
    outcomes: Receiver<Option<Traffic>>,
    thread: Option<JoinHandle<()>>,
    serving: bool,
}

impl Office {
    pub fn open(clerk: Clerk, pool: SharedPool) -> Self {
        let (clerk, cancel) = (Arc::new(Mutex::new(clerk)), Arc::new(AtomicBool::new(false)));
        let ((steps, inbox), (outbox, outcomes)) = (channel(), channel());
        let (shared, cancelled) = (clerk.clone(), cancel.clone());
        let thread = std::thread::spawn(move || {
            for rows in inbox {
                let serve = || lock(&shared).serve(rows, &pool, &cancelled);
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(serve));
                let _ = outbox.send(outcome.unwrap_or(None));
            }
        });
        Self { clerk, cancel, steps: Some(steps), outcomes, thread: Some(thread), serving: false }
    }

    /// Not to be called between `begin` and `end`, when the clerk is busy.
    pub fn clerk(&self) -> MutexGuard<'_, Clerk> {
        lock(&self.clerk)
    }

    /// Starts answering a step that is about to be launched.
    pub fn begin(&mut self, rows: usize) {
        self.cancel.store(false, Ordering::Relaxed);
        self.serving = self.steps.as_ref().is_some_and(|steps| steps.send(rows).is_ok());
    }

    /// Waits until the last layer has been answered. The device may still be running.
    pub fn end(&mut self, device: &mut dyn Device) -> Result<Traffic> {
        loop {
            match self.outcomes.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {
                    self.cancel.store(device.is_idle(Lane::Compute)?, Ordering::Relaxed);
                }
                outcome => {
                    self.serving = false;
                    return outcome.ok().flatten().ok_or(Error::Stalled);
                }
            }
        }
    }

    /// Stops answering a step that has failed.
    pub fn abandon(&mut self) {
        self.cancel.store(true, Ordering::Relaxed);
        if std::mem::take(&mut self.serving) {
            let _ = self.outcomes.recv();
        }
    }

    /// Starts copying up to `budget_bytes` of experts that are worth caching, unless the last such
    /// copies are still in flight. Returns their size.
    pub fn admit(&self, device: &mut dyn Device, budget_bytes: usize) -> Result<usize> {
        let mut clerk = self.clerk();
        if clerk.cache.has_arrivals() && !device.is_idle(Lane::Copy)? {
            return Ok(0);
        }
        clerk.cache.land();
        let mut bytes = 0;
        for admission in clerk.cache.admit(budget_bytes) {
            let layer = &clerk.layers[admission.layer];
            let from = layer.host + layer.offset(admission.expert);
            device.upload(Lane::Copy, admission.addr, from, layer.spec.blob_bytes)?;
            bytes += layer.spec.blob_bytes;
        }
        Ok(bytes)
    }

    /// Waits for background copies, as must be done before the cache loses any slot.
    pub fn land(&self, device: &mut dyn Device) -> Result<()> {
        device.finish(Lane::Copy)?;
        self.clerk().cache.land();
        Ok(())
    }
}

impl Drop for Office {
    fn drop(&mut self) {
        self.abandon();
        self.steps = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// A panic fails its step, after which the stage resets what the lock guards.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

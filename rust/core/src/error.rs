//! Failures, in the kinds that `orlop.errors` has.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    File(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Context(String),
    #[error("{0}")]
    Device(String),
    #[error("{0}")]
    OutOfMemory(String),
    /// The device gave up waiting for the host. Trying again may well succeed.
    #[error("the CPU did not answer the GPU in time; try again, or close busy programs")]
    Stalled,
    /// The caller's progress callback asked to stop.
    #[error("cancelled")]
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an error of the given kind unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

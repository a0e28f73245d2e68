//! Failures, with the fields that `orlop.errors` has. Callers act on those, never on the words.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    File,
    /// A read of a file that is still the same failed. Trying again may well succeed.
    Read,
    Unsupported,
    Usage,
    Context,
    Device,
    /// The device's context is dead, so every later step would fail too.
    DeviceLost,
    OutOfMemory,
    /// The device gave up waiting for the host. Trying again may well succeed.
    Stalled,
    /// The caller's progress callback asked to stop.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    Host,
    Pinned,
    Vram,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Error {
    #[serde(skip)]
    pub kind: ErrorKind,
    pub cause: String,
    /// The way out, or nothing. It names no command-line flag, since a caller may have none.
    pub hint: &'static str,
    /// The memory that ran out.
    pub memory: Option<Memory>,
    /// The ordinal of the GPU at fault.
    pub device: Option<usize>,
    /// What had been pinned when the system refused to pin more.
    pub pinned_bytes: Option<usize>,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl ToString, hint: &'static str) -> Self {
        let cause = cause.to_string();
        Self { kind, cause, hint, memory: None, device: None, pinned_bytes: None }
    }

    pub fn out_of(memory: Memory, cause: impl ToString, hint: &'static str) -> Self {
        Self { memory: Some(memory), ..Self::new(ErrorKind::OutOfMemory, cause, hint) }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// An error from its kind, a formatted cause and, after a semicolon, a hint.
macro_rules! failure {
    ($kind:ident, $($cause:expr),+ $(; $hint:expr)?) => {
        $crate::Error::new($crate::base::ErrorKind::$kind, format!($($cause),+), concat!($($hint)?))
    };
}

/// Returns such an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::failure!($($error)+));
        }
    };
}
pub(crate) use {ensure, failure};

//! The grids of the IQ types, which the caller supplies once for the process.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use super::Quant;

/// Kept as words, so that entries are aligned.
static TABLES: [OnceLock<Box<[u64]>>; Quant::ALL.len()] =
    [const { OnceLock::new() }; Quant::ALL.len()];

impl Quant {
    /// The length of the type's grid, and the values that its kernels are sound for.
    pub(crate) fn table_shape(self) -> Option<(usize, RangeInclusive<i8>)> {
        match self {
            Quant::IQ2_XXS => Some((256 * 8, 1..=43)),
            Quant::IQ2_XS => Some((512 * 8, 1..=43)),
            Quant::IQ2_S => Some((1024 * 8, 1..=43)),
            Quant::IQ3_XXS => Some((256 * 4, 1..=62)),
            Quant::IQ3_S => Some((512 * 4, 1..=15)),
            Quant::IQ1_S | Quant::IQ1_M => Some((2048 * 8, -1..=1)),
            _ => None,
        }
    }

    /// For the types that need [`set_table`] before any arithmetic, the values that it takes.
    pub fn table_len(self) -> Option<usize> {
        self.table_shape().map(|shape| shape.0)
    }
}

/// Sets the grid of the type called `name`: the `grid` of its class in the gguf Python package,
/// flattened. Setting the same values again does nothing.
pub fn set_table(name: &str, values: &[i8]) -> Result<(), String> {
    let (quant, (len, range)) = Quant::from_name(name)
        .and_then(|quant| Some((quant, quant.table_shape()?)))
        .ok_or_else(|| format!("{name} is not a type with a lookup grid"))?;
    if values.len() != len || !values.iter().all(|value| range.contains(value)) {
        return Err(format!("the grid of {name} must have {len} values in {range:?}"));
    }
    let word = |bytes: &[i8; 8]| u64::from_ne_bytes(bytes.map(i8::cast_unsigned));
    let words: Box<[u64]> = values.as_chunks().0.iter().map(word).collect();
    if *TABLES[quant as usize].get_or_init(|| words.clone()) != words {
        return Err(format!("the grid of {name} is already set to other values"));
    }
    Ok(())
}

/// The type's grid, or null if it has none. Panics if it has one that is not set.
pub(crate) fn table(quant: Quant) -> *const u8 {
    match TABLES[quant as usize].get() {
        Some(values) => values.as_ptr().cast(),
        None if quant.table_len().is_some() => {
            panic!("call set_table before using {}", quant.name())
        }
        None => std::ptr::null(),
    }
}

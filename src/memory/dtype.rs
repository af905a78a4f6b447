//! Element types.

use half::{bf16, f16};
use strum::{Display, EnumString};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// Indices, lengths and tables.
    #[strum(serialize = "int32")]
    I32,
    /// Quantised values, packed cache rows and plain bytes.
    #[strum(serialize = "int8")]
    I8,
}

impl DType {
    /// The bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }

    /// Whether activations can have this type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16 | Self::F32)
    }

    /// Widens elements, which need no alignment, to `f32`.
    pub(crate) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &raw)| *value = widen(raw));
        }
        match self {
            Self::Bf16 => each(bytes, values, |raw| f32::from_bits(u32::from(u16::from_ne_bytes(raw)) << 16)),
            Self::F16 => each(bytes, values, |raw| f16::from_ne_bytes(raw).to_f32()),
            Self::F32 => each(bytes, values, f32::from_ne_bytes),
            Self::I32 => each(bytes, values, |raw| i32::from_ne_bytes(raw) as f32),
            Self::I8 => each(bytes, values, |raw| f32::from(i8::from_ne_bytes(raw))),
        }
    }

    /// Rounds `values` to the nearest element, ties to even.
    pub(crate) fn encode(self, values: &[f32], bytes: &mut [u8]) {
        fn each<const N: usize>(values: &[f32], bytes: &mut [u8], narrow: impl Fn(f32) -> [u8; N]) {
            bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(raw, &value)| *raw = narrow(value));
        }
        match self {
            // The same bits as `bf16::from_f32`, whose branches keep the loop from vectorising.
            Self::Bf16 => each(values, bytes, |value| {
                let bits = value.to_bits();
                let rounded = if value.is_nan() {
                    bits | 0x40_0000
                } else {
                    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
                };
                ((rounded as i32 >> 16) as i16).to_ne_bytes()
            }),
            Self::F16 => each(values, bytes, |value| f16::from_f32(value).to_ne_bytes()),
            Self::F32 => each(values, bytes, f32::to_ne_bytes),
            Self::I32 => each(values, bytes, |value| (value.round_ties_even() as i32).to_ne_bytes()),
            Self::I8 => each(values, bytes, |value| (value.round_ties_even() as i8).to_ne_bytes()),
        }
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod {
    /// Its element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })+
    };
}
elements!(bf16 => Bf16, f16 => F16, f32 => F32, i32 => I32, i8 => I8);

//! The linear-attention layers of GLM-5.3-Flash's family. We do not compute them, but in vllm-ascend their state
//! decides the size of a cache block.

use serde::Deserialize;
use serde_json::Number;

use super::section::Section;
use crate::error::Result;
use crate::plan::MAX_WIDTH;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub(crate) struct LinearAttention {
    pub heads: usize,
    pub head_dim: usize,
    /// The tokens that its convolution spans.
    pub conv_size: usize,
}

#[derive(Deserialize)]
struct Keys {
    linear_num_heads: Option<Number>,
    linear_head_dim: Option<Number>,
    linear_conv_kernel_dim: Option<Number>,
}

/// The same sizes as the checkpoint has them, in `linear_attn_config`. In transformers these win.
#[derive(Deserialize)]
struct NestedKeys {
    num_heads: Option<Number>,
    head_dim: Option<Number>,
    short_conv_kernel_size: Option<Number>,
}

impl LinearAttention {
    /// These are also transformers' defaults.
    pub(super) const GLM_5_3_FLASH: Self = Self { heads: 64, head_dim: 128, conv_size: 4 };

    pub(super) fn read(section: &Section<'_>) -> Result<Self> {
        let keys: Keys = section.parse()?;
        let size = |key, value| section.size(key, value, 1..=MAX_WIDTH);
        let default = Self::GLM_5_3_FLASH;
        let outer = Self {
            heads: size("linear_num_heads", &keys.linear_num_heads)?.unwrap_or(default.heads),
            head_dim: size("linear_head_dim", &keys.linear_head_dim)?.unwrap_or(default.head_dim),
            conv_size: size("linear_conv_kernel_dim", &keys.linear_conv_kernel_dim)?
                .unwrap_or(default.conv_size),
        };

        let Some(nested) = section.child("linear_attn_config")? else { return Ok(outer) };
        let keys: NestedKeys = nested.parse()?;
        let size = |key, value| nested.size(key, value, 1..=MAX_WIDTH);
        Ok(Self {
            heads: size("num_heads", &keys.num_heads)?.unwrap_or(outer.heads),
            head_dim: size("head_dim", &keys.head_dim)?.unwrap_or(outer.head_dim),
            conv_size: size("short_conv_kernel_size", &keys.short_conv_kernel_size)?
                .unwrap_or(outer.conv_size),
        })
    }
}

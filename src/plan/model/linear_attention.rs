//! The linear-attention layers of GLM-5.3-Flash's family. We do not compute them, but in vllm-ascend their state
//! decides the size of a cache block.

use serde::Deserialize;

use super::section::Section;
use crate::error::Result;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub(crate) struct LinearAttention {
    pub heads: u16,
    pub head_dim: u16,
    /// The tokens that its convolution spans.
    pub conv_size: u16,
}

#[derive(Deserialize)]
struct Keys {
    linear_num_heads: Option<u16>,
    linear_head_dim: Option<u16>,
    linear_conv_kernel_dim: Option<u16>,
    linear_attn_config: Option<NestedKeys>,
}

/// The same sizes as the checkpoint has them. In transformers these win.
#[derive(Default, Deserialize)]
struct NestedKeys {
    num_heads: Option<u16>,
    head_dim: Option<u16>,
    short_conv_kernel_size: Option<u16>,
}

impl LinearAttention {
    /// These are also transformers' defaults.
    pub(super) const GLM_5_3_FLASH: Self = Self { heads: 64, head_dim: 128, conv_size: 4 };

    pub(super) fn read(section: &Section<'_>) -> Result<Self> {
        let keys: Keys = section.parse()?;
        let nested = keys.linear_attn_config.unwrap_or_default();
        let default = Self::GLM_5_3_FLASH;
        Ok(Self {
            heads: nested.num_heads.or(keys.linear_num_heads).unwrap_or(default.heads),
            head_dim: nested.head_dim.or(keys.linear_head_dim).unwrap_or(default.head_dim),
            conv_size: nested
                .short_conv_kernel_size
                .or(keys.linear_conv_kernel_dim)
                .unwrap_or(default.conv_size),
        })
    }
}

//! Element types, buffers and strided views, on the host or on a device.
//!
//! A [`View`] behaves like a `&Cell`: it can be copied and written through, but it never leaves its thread.
//! That is what makes the host accessors safe.

#[allow(unsafe_code)]
mod buffer;
mod dtype;
mod layout;
mod overlap;
mod tensor;
#[allow(unsafe_code)]
mod view;

pub use buffer::{Buffer, Device};
pub use dtype::{DType, Element};
pub(crate) use layout::Layout;
pub use overlap::check_outputs;
pub use tensor::Tensor;
pub(crate) use view::HostBytes;
pub use view::View;

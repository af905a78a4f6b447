//! The backend for Atlas A2 and A3, on CANN's operators and our own device kernels.
//!
//! Load a [`Cann`], open or borrow an [`Npu`], and ask it for a backend. [`comm::hccl`](crate::comm::hccl)
//! joins the ranks. None of this has run on hardware: [`ASSUMPTIONS`] lists what only an NPU can confirm.
//!
//! ```no_run
//! use ascend_sfa::backend::ascend::{Cann, Location, Npu, Options};
//!
//! let cann = Cann::load(&Location::default())?;
//! let backend = Npu::open(&cann, 0, Options::default())?.backend();
//! println!("{}", backend.describe());
//! # Ok::<(), ascend_sfa::Error>(())
//! ```

mod attend;
mod dispatch;
mod glue;
mod installation;
mod limits;
mod movement;
#[allow(unsafe_code)]
mod npu;
mod paged;
mod pools;
mod scratch;
mod select;
mod splits;

pub use installation::{ASSUMPTIONS, Cann, Kernels, Location};
pub use npu::{Graph, Npu, Options};

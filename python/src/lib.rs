//! The extension module `ascend_sfa._native`.

//! The mailbox of a backend that runs each operation at once, so that a post has always arrived.

use super::movement::copy_bytes;
use crate::error::{Result, ensure, reserve};
use crate::memory::{Device, View};

#[derive(Default)]
pub(super) struct Mailbox {
    /// The last post.
    contents: Option<Vec<u8>>,
}

impl Mailbox {
    pub fn post(&mut self, source: View<'_>) -> Result<()> {
        source.expect_on("source", Device::Host)?;
        ensure!(source.is_dense(), "source", "must be dense, got strides {:?}", source.strides());
        let len = source.byte_len();
        let contents = match &mut self.contents {
            Some(contents) => contents,
            None => {
                let mut zeros = reserve(len, "the mailbox")?;
                zeros.resize(len, 0);
                self.contents.insert(zeros)
            }
        };
        ensure!(
            contents.len() == len,
            "source",
            "has {len} bytes, but the first post had {}",
            contents.len()
        );
        copy_bytes(View::of_bytes_mut(contents), source)
    }

    /// Fills `target` from the last post, and with zeros past its end.
    pub fn read(&self, target: &mut [u8]) {
        target.fill(0);
        target.iter_mut().zip(self.contents.iter().flatten()).for_each(|(byte, &posted)| *byte = posted);
    }
}

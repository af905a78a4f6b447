//! The memory that a program's buffers share.

use crate::error::{Result, ensure};
use crate::memory::{Buffer, Device, View};

pub(super) struct Workspace {
    memory: Buffer,
    /// Whether a graph may hold addresses in it.
    captured: bool,
    /// Outgrown workspaces that graphs may still use. Only a layer without a bound has any.
    retired: Vec<Buffer>,
}

impl Workspace {
    pub fn empty() -> Result<Self> {
        Ok(Self { memory: Buffer::host(0)?, captured: false, retired: Vec::new() })
    }

    pub fn bytes(&self) -> View<'_> {
        self.memory.bytes()
    }

    /// All that it holds.
    pub fn held(&self) -> usize {
        self.memory.len() + self.retired.iter().map(Buffer::len).sum::<usize>()
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.memory.len() && !self.memory.is_empty()
    }

    /// The size to grow to for a step of `bytes`. The headroom is for a context that grows by a chunk a step.
    pub fn next_size(&self, bytes: usize, bound: Option<usize>) -> usize {
        let with_headroom = self.memory.len() + self.memory.len() / 2;
        bytes.max(with_headroom.min(bound.unwrap_or(usize::MAX))).max(64)
    }

    /// Lets go of the memory, so that it and a larger one are never held together.
    pub fn release(&mut self) -> Result<()> {
        let outgrown = std::mem::replace(&mut self.memory, Buffer::host(0)?);
        if std::mem::take(&mut self.captured) {
            self.retired.push(outgrown);
        }
        Ok(())
    }

    pub fn adopt(&mut self, memory: Buffer, bytes: usize, device: Device) -> Result<()> {
        memory.bytes().expect_on("workspace", device)?;
        ensure!(memory.len() >= bytes, "workspace", "expected {bytes} bytes, got {}", memory.len());
        self.memory = memory;
        Ok(())
    }

    pub fn mark_captured(&mut self) {
        self.captured = true;
    }
}

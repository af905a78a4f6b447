//! Reads and writes safetensors files.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use anyhow::Context;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result, ensure};
use crate::memory::{DType, Tensor};

const MAX_HEADER_BYTES: u64 = 16 << 20;
const TYPES: [(Dtype, DType); 4] = [
    (Dtype::BF16, DType::Bf16),
    (Dtype::F16, DType::F16),
    (Dtype::F32, DType::F32),
    (Dtype::I32, DType::I32),
];

/// A file whose header has been read, so that its shapes can be checked before any tensor is loaded.
pub(super) struct TensorFile {
    file: File,
    header: Metadata,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error| Error::invalid("cannot be read", error);
        let mut file = File::open(path).map_err(unreadable)?;
        let mut length = [0; 8];
        read(&mut file, &mut length, "header")?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, "header", "claims {length} bytes; is this a safetensors file?");
        let mut text = vec![0; length as usize];
        read(&mut file, &mut text, "header")?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| Error::invalid("header", format_args!("is not valid safetensors: {error}")))?;

        // A pipe has no length; there `read` finds the truncation.
        let stat = file.metadata().map_err(unreadable)?;
        if stat.is_file() {
            let held = stat.len().saturating_sub(8 + length);
            let needed = header.data_len() as u64;
            let is_cut =
                |name: &String| header.info(name).is_some_and(|info| info.data_offsets.1 as u64 > held);
            if let Some(name) = header.offset_keys().into_iter().find(is_cut) {
                let reason = format_args!("is truncated: the file has {held} of its {needed} bytes of data");
                return Err(Error::invalid(name, reason));
            }
            ensure!(held == needed, "header", "describes {needed} bytes of data, but the file has {held}");
        }
        Ok(Self { file, header })
    }

    /// The tensors' names, in file order.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| &info.shape[..])
    }

    /// The type that [`load`](Self::load) gives a tensor. int64, which `torch.topk` returns, becomes int32, and
    /// float64 becomes float32.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let stored = self.header.info(name).ok_or_else(|| Error::invalid(name, "is missing"))?.dtype;
        let narrowed = match stored {
            Dtype::I64 => Dtype::I32,
            Dtype::F64 => Dtype::F32,
            other => other,
        };
        let known = TYPES.iter().find(|&&(known, _)| known == narrowed).map(|&(_, dtype)| dtype);
        known.ok_or_else(|| {
            Error::invalid(name, format_args!("has type {stored}; expected BF16, F16, F32, F64, I32 or I64"))
        })
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// Reads the tensors named in `wanted`, straight into their final memory. Each takes the shape given there.
    pub fn load(mut self, wanted: &BTreeMap<&str, Vec<usize>>) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for name in self.names() {
            let Some(info) = self.header.info(&name) else { continue };
            let stored_bytes = info.data_offsets.1 - info.data_offsets.0;
            let Some(shape) = wanted.get(name.as_str()) else {
                std::io::copy(&mut (&self.file).take(stored_bytes as u64), &mut std::io::sink())
                    .map_err(|error| Error::invalid(&name, error))?;
                continue;
            };
            let too_large = |cause| Error::invalid(&name, format_args!("is too large: {cause}"));
            let mut tensor = Tensor::zeros(self.dtype(&name)?, shape).map_err(too_large)?;
            match info.dtype {
                Dtype::I64 => read_narrowed(&mut self.file, tensor.bytes_mut(), &name, int32)?,
                Dtype::F64 => read_narrowed(&mut self.file, tensor.bytes_mut(), &name, float32)?,
                _ => read(&mut self.file, tensor.bytes_mut(), &name)?,
            }
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }
}

fn read(file: &mut File, bytes: &mut [u8], part: &str) -> Result<()> {
    file.read_exact(bytes).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => Error::invalid(part, "is truncated"),
        _ => Error::invalid(part, format_args!("cannot be read: {error}")),
    })
}

/// Turns an element of 8 bytes into one of 4, or says why it does not fit.
type Narrowing = fn([u8; 8]) -> Result<[u8; 4], String>;

fn int32(wide: [u8; 8]) -> Result<[u8; 4], String> {
    let value = i64::from_le_bytes(wide);
    i32::try_from(value).map(i32::to_ne_bytes).map_err(|_| format!("holds {value}, which is past int32"))
}

fn float32(wide: [u8; 8]) -> Result<[u8; 4], String> {
    let value = f64::from_le_bytes(wide);
    let overflows = value.is_finite() && (value as f32).is_infinite();
    if overflows {
        Err(format!("holds {value:e}, which is past float32"))
    } else {
        Ok((value as f32).to_ne_bytes())
    }
}

fn read_narrowed(file: &mut File, target: &mut [u8], name: &str, narrow: Narrowing) -> Result<()> {
    let mut wide = [[0; 8]; 1024];
    for piece in target.as_chunks_mut().0.chunks_mut(wide.len()) {
        read(file, wide[..piece.len()].as_flattened_mut(), name)?;
        for (element, value) in piece.iter_mut().zip(wide) {
            *element = narrow(value).map_err(|reason| Error::invalid(name, reason))?;
        }
    }
    Ok(())
}

/// Writes a file that appears whole or not at all.
pub(super) fn write(
    path: &Path,
    tensors: &[(&str, &Tensor)],
    metadata: HashMap<String, String>,
) -> anyhow::Result<()> {
    let mut infos = Vec::new();
    let mut end = 0;
    for &(name, tensor) in tensors {
        let dtype = TYPES.iter().find(|(_, ours)| *ours == tensor.dtype()).context("unknown tensor type")?.0;
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        infos.push((name.to_owned(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets }));
    }
    let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let folder = path.parent().context("no folder to write in")?;
    // `File::create_new` gives the usual permissions; a temporary file's own are private.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

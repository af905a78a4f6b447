//! The embedded store.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::store::ensure_one_each;
use super::{Keys, Presence, Store};
use crate::error::{Error, Result, reserve};

type Values = HashMap<String, Vec<u8>>;

/// A store in this process's memory. It never evicts: values stay until they are removed.
#[derive(Debug, Default)]
pub struct MemoryStore(RwLock<Values>);

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a key's value. Unlike [`Store::put`], this replaces an old one.
    pub fn insert(&self, key: &str, value: &[u8]) {
        self.write().insert(key.to_owned(), value.to_owned());
    }

    /// Removes a key, and returns its value.
    pub fn remove(&self, key: &str) -> Option<Vec<u8>> {
        self.write().remove(key)
    }

    /// Every key, sorted.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = self.read().keys().cloned().collect();
        keys.sort_unstable();
        keys
    }

    fn read(&self) -> RwLockReadGuard<'_, Values> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Values> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Store for MemoryStore {
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>> {
        let stored = self.read();
        Ok(keys.iter().map(|key| Presence::from_code(stored.contains_key(key).into())).collect())
    }

    fn put(&self, keys: &Keys, values: &[&[u8]]) -> Result<Vec<Result<()>>> {
        ensure_one_each(keys, values.len())?;
        let put = |(key, value): (&str, &&[u8])| {
            let mut copy = reserve(value.len(), "a value of the KV pool")?;
            copy.extend_from_slice(value);
            self.write().entry(key.to_owned()).or_insert(copy);
            Ok(())
        };
        Ok(keys.iter().zip(values).map(put).collect())
    }

    fn get(&self, keys: &Keys, buffers: &mut [&mut [u8]]) -> Result<Vec<Result<usize>>> {
        ensure_one_each(keys, buffers.len())?;
        let stored = self.read();
        let get = |(key, buffer): (&str, &mut &mut [u8])| {
            let value = stored.get(key).ok_or_else(|| Error::Store("the key does not exist".into()))?;
            let size = value.len();
            let room = buffer.len();
            let too_large =
                || Error::Store(format!("the value has {size} bytes, more than the expected {room}"));
            buffer.get_mut(..size).ok_or_else(too_large)?.copy_from_slice(value);
            Ok(size)
        };
        Ok(keys.iter().zip(buffers).map(get).collect())
    }

    fn size(&self, key: &str) -> Option<usize> {
        self.read().get(key).map(Vec::len)
    }
}

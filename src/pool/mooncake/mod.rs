//! A Mooncake store, through its C interface.
//!
//! Mooncake's calls can block for minutes and cannot be cancelled. So each runs on a thread of its own, which takes
//! the client and its memory along and hands them back. A caller that gives up leaves nothing borrowed behind.

#[allow(unsafe_code)]
mod client;
mod library;

use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::client::Client;
use super::store::{batches, ensure_one_each};
use super::{Keys, Presence, Store};
use crate::error::{Error, Result, ensure};

/// Mooncake's TCP queue to a peer is bounded: 1024 transfers at once pass, and 4096 partly fail.
const MAX_TRANSFER_KEYS: usize = 512;
const MAX_TRANSFER_BYTES: usize = 64 << 20;
const MAX_EXISTS_KEYS: usize = 16_384;

/// How to reach a Mooncake store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MooncakeOptions {
    /// The master's `HOST:PORT`.
    pub master: String,
    /// The name under which other clients reach this one. Default `127.0.0.1`; change it to lend to other hosts.
    pub local_host: String,
    /// The transfer engine's metadata service. Default `P2PHANDSHAKE`, which needs none.
    pub metadata_server: String,
    /// Mooncake's transport. Default `tcp`. `rpc_only` starts none, which is enough for lookups.
    pub protocol: String,
    /// The RDMA devices. Default none.
    pub devices: String,
    /// The memory that this client lends to the store. Default 0: some other client must lend.
    pub lent_bytes: usize,
    /// The longest wait for one batch, and for connecting. Default 10 s.
    pub timeout: Duration,
    /// `libmooncake_store.so` or its folder. By default `ASCEND_SFA_MOONCAKE_LIBRARY` names it; failing that, it is
    /// sought on the loader's path, then in the `mooncake` package of `python3`.
    pub library: Option<PathBuf>,
}

impl MooncakeOptions {
    /// The defaults, for the master at `HOST:PORT` or `mooncake://HOST:PORT`.
    pub fn new(address: &str) -> Result<Self> {
        let master = address.strip_prefix("mooncake://").unwrap_or(address).trim_end_matches('/');
        let valid = master.rsplit_once(':').is_some_and(|(host, port)| {
            let is_host = |c: char| c.is_ascii_alphanumeric() || ".-_:[]%".contains(c);
            !host.is_empty() && host.chars().all(is_host) && port.parse::<u16>().is_ok_and(|port| port > 0)
        });
        ensure!(valid, "store", "expected mooncake://HOST:PORT, got {address:?}");
        Ok(Self {
            master: master.to_owned(),
            local_host: "127.0.0.1".into(),
            metadata_server: "P2PHANDSHAKE".into(),
            protocol: "tcp".into(),
            devices: String::new(),
            lent_bytes: 0,
            timeout: Duration::from_secs(10),
            library: None,
        })
    }
}

/// A client of a Mooncake store. Threads may share it, and take turns.
///
/// After a time-out, calls fail at once until the overdue one has returned.
pub struct MooncakeStore {
    /// Holds the client between calls.
    home: Mutex<Receiver<Client>>,
    timeout: Duration,
}

impl MooncakeStore {
    /// Loads the library and connects. [`Error::Unavailable`] is about the library, [`Error::Store`] the master.
    pub fn connect(options: &MooncakeOptions) -> Result<Self> {
        let (api, timeout) = (library::load(options.library.as_deref())?, options.timeout);
        let (action, options) = (format!("connecting to {}", options.master), options.clone());
        let client = within(timeout, &action, move || {
            // Mooncake would retry a dead address for over a minute, and then not say why.
            let unreachable =
                |error| Error::Store(format!("no Mooncake master at {}: {error}", options.master));
            TcpStream::connect(&options.master).map_err(unreachable)?;
            Client::connect(api, &options)
        })??;
        let (sender, home) = channel();
        sender.send(client).ok();
        Ok(Self { home: Mutex::new(home), timeout })
    }

    fn turn(&self) -> Turn<'_> {
        Turn { home: self.home.lock().unwrap_or_else(PoisonError::into_inner), timeout: self.timeout }
    }
}

/// One thread's exclusive use of the client.
struct Turn<'a> {
    home: MutexGuard<'a, Receiver<Client>>,
    timeout: Duration,
}

impl Turn<'_> {
    /// Takes the client, with a function that hands it back.
    fn take(&mut self) -> Result<(Client, impl FnOnce(Client) + use<>)> {
        let client = self.home.try_recv().map_err(|error| match error {
            TryRecvError::Empty => Error::Store("Mooncake has still not answered an earlier call".into()),
            TryRecvError::Disconnected => Error::Store("the Mooncake client was lost; connect again".into()),
        })?;
        let sender;
        (sender, *self.home) = channel();
        Ok((client, move |client| drop(sender.send(client))))
    }

    fn call<T: Send + 'static>(
        &mut self,
        action: &str,
        work: impl FnOnce(&mut Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut client, hand_back) = self.take()?;
        within(self.timeout, action, move || {
            let result = work(&mut client);
            hand_back(client);
            result
        })?
    }

    /// Lends the staging memory, which involves no call into Mooncake.
    fn staging<T>(&mut self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let (mut client, hand_back) = self.take()?;
        let result = work(&mut client.staging);
        hand_back(client);
        Ok(result)
    }
}

fn within<T: Send + 'static>(
    timeout: Duration,
    action: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, result) = channel();
    let thread = std::thread::Builder::new().name("mooncake".into());
    let started = thread.spawn(move || drop(sender.send(work())));
    started.map_err(|error| Error::Store(format!("cannot start a thread for Mooncake: {error}")))?;
    result
        .recv_timeout(timeout)
        .map_err(|_| Error::Store(format!("Mooncake: {action} got no answer in {timeout:?}")))
}

impl Store for MooncakeStore {
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>> {
        let mut answers = Vec::with_capacity(keys.len());
        for start in (0..keys.len()).step_by(MAX_EXISTS_KEYS) {
            let batch = keys.pick(start..keys.len().min(start + MAX_EXISTS_KEYS));
            let codes = self.turn().call("exists", move |client| client.exists(&batch))?;
            // One code for all keys is about the store, and is worth explaining.
            if let Some(&code) = codes.first().filter(|&first| codes.iter().all(|code| code == first)) {
                client::check("exists", code.into())?;
            }
            answers.extend(codes.into_iter().map(Presence::from_code));
        }
        Ok(answers)
    }

    fn put(&self, keys: &Keys, values: &[&[u8]]) -> Result<Vec<Result<()>>> {
        ensure_one_each(keys, values.len())?;
        let sizes: Vec<_> = values.iter().map(|value| value.len()).collect();
        let mut results = Vec::with_capacity(keys.len());
        for batch in batches(&sizes, MAX_TRANSFER_KEYS, MAX_TRANSFER_BYTES) {
            let (keys, sizes, mut turn) =
                (keys.pick(batch.clone()), sizes[batch.clone()].to_vec(), self.turn());
            let bytes = sizes.iter().sum();
            turn.call("registering memory", move |client| client.reserve(bytes))?;
            turn.staging(|staging| {
                values[batch].iter().fold(0, |start, value| {
                    staging[start..][..value.len()].copy_from_slice(value);
                    start + value.len()
                })
            })?;
            results.extend(turn.call("put", move |client| client.put(&keys, &sizes))?);
        }
        Ok(results)
    }

    fn get(&self, keys: &Keys, buffers: &mut [&mut [u8]]) -> Result<Vec<Result<usize>>> {
        ensure_one_each(keys, buffers.len())?;
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.len()).collect();
        let mut results = Vec::with_capacity(keys.len());
        for batch in batches(&sizes, MAX_TRANSFER_KEYS, MAX_TRANSFER_BYTES) {
            let (keys, sizes, mut turn) =
                (keys.pick(batch.clone()), sizes[batch.clone()].to_vec(), self.turn());
            let read = turn.call("get", move |client| {
                client.reserve(sizes.iter().sum())?;
                client.get(&keys, &sizes)
            })?;
            turn.staging(|staging| {
                buffers[batch].iter_mut().zip(&read).fold(0, |start, (buffer, result)| {
                    let size = result.as_ref().map_or(0, |&size| size.min(buffer.len()));
                    buffer[..size].copy_from_slice(&staging[start..][..size]);
                    start + buffer.len()
                })
            })?;
            results.extend(read);
        }
        Ok(results)
    }
}

impl Drop for MooncakeStore {
    fn drop(&mut self) {
        // Closing talks to the master. If the client is away, the overdue call's thread closes it.
        if let Ok((client, _)) = self.turn().take() {
            within(self.timeout, "closing", move || drop(client)).ok();
        }
    }
}

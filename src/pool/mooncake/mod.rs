//! A Mooncake store, through its C interface.
//!
//! Mooncake's calls can block for minutes and cannot be cancelled. So each runs on a thread of its own, which takes
//! the client and its memory along and hands them back. A caller that gives up leaves nothing borrowed behind.

#[allow(unsafe_code)]
mod client;
mod codes;
#[allow(unsafe_code)]
mod device;
mod library;
mod options;

use std::net::TcpStream;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::client::Client;
pub use self::options::MooncakeOptions;
use super::store::{batches, ensure_one_each};
use super::{Keys, Presence, Store};
use crate::error::{Error, Result};

/// Mooncake's TCP queue to a peer is bounded: 1024 transfers at once pass, and 4096 partly fail.
const MAX_TRANSFER_KEYS: usize = 512;
const MAX_TRANSFER_BYTES: usize = 64 << 20;
const MAX_EXISTS_KEYS: usize = 16_384;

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
    ///
    /// For the `ascend` transport, call it on a thread that has set its NPU, or name [one](MooncakeOptions::npu).
    pub fn connect(options: &MooncakeOptions) -> Result<Self> {
        options.check_tenant()?;
        let api = library::load(options.library.as_deref())?;
        let npu = api.npu_for(options)?;
        let timeout = options.timeout;
        let action = format!("connecting to {}", options.master);
        let options = options.clone();
        let client = within(timeout, &action, move || {
            reach(&options)?;
            Client::connect(api, &options, npu)
        })??;
        let (sender, home) = channel();
        sender.send(client).ok();
        Ok(Self { home: Mutex::new(home), timeout })
    }

    fn turn(&self) -> Turn<'_> {
        Turn { home: self.home.lock().unwrap_or_else(PoisonError::into_inner), timeout: self.timeout }
    }

    /// Reads one batch. Returns the size of each value, or its error code.
    fn get_batch(&self, keys: Keys, buffers: &mut [&mut [u8]]) -> Result<Vec<i64>> {
        let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.len()).collect();
        let mut turn = self.turn();
        let codes = turn.call("get", move |client| {
            client.reserve(sizes.iter().sum())?;
            client.get(&keys, &sizes)
        })?;
        turn.staging(|staging| {
            let mut start = 0;
            for (buffer, &code) in buffers.iter_mut().zip(&codes) {
                let size = usize::try_from(code).unwrap_or(0).min(buffer.len());
                buffer[..size].copy_from_slice(&staging[start..][..size]);
                start += buffer.len();
            }
        })?;
        Ok(codes)
    }

    /// Reads once more the values whose codes say that it may help.
    fn retry(&self, keys: &Keys, buffers: &mut [&mut [u8]], codes: &mut [i64]) {
        let failed: Vec<_> = (0..codes.len()).filter(|&index| codes::is_transient(codes[index])).collect();
        if failed.is_empty() {
            return;
        }
        let buffers = buffers.iter_mut().zip(&*codes).filter(|(_, code)| codes::is_transient(**code));
        let mut buffers: Vec<_> = buffers.map(|(buffer, _)| &mut **buffer).collect();
        // If this fails as a whole, the first codes still explain it, and the other values are good.
        if let Ok(again) = self.get_batch(keys.pick(failed.clone()), &mut buffers) {
            failed.into_iter().zip(again).for_each(|(index, code)| codes[index] = code);
        }
    }
}

/// Checks that something listens. Mooncake would retry a dead address for over a minute, and then not say why.
fn reach(options: &MooncakeOptions) -> Result<()> {
    let (server, endpoints) = options.endpoints();
    // All at once, so that a member that is silent does not use up the time of those that answer.
    let (sender, outcomes) = channel();
    for endpoint in endpoints {
        let sender = sender.clone();
        let endpoint = endpoint.to_owned();
        spawn(move || {
            let outcome = TcpStream::connect(&endpoint).map_err(|error| format!("{endpoint}: {error}"));
            sender.send(outcome).ok();
        })?;
    }
    drop(sender);
    let mut failures = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(_) => return Ok(()),
            Err(failure) => failures.push(failure),
        }
    }
    Err(Error::Store(format!("no {server} at {}", failures.join("; "))))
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
            let result = client.enter().and_then(|()| work(&mut client));
            hand_back(client);
            result
        })?
    }

    /// Lends the staging memory, which involves no call into Mooncake.
    fn staging<T>(&mut self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let (mut client, hand_back) = self.take()?;
        let result = work(client.staging());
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
    spawn(move || drop(sender.send(work())))?;
    result
        .recv_timeout(timeout)
        .map_err(|_| Error::Store(format!("Mooncake: {action} got no answer in {timeout:?}")))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = std::thread::Builder::new().name("mooncake".into()).spawn(work);
    started.map(drop).map_err(|error| Error::Store(format!("cannot start a thread for Mooncake: {error}")))
}

impl Store for MooncakeStore {
    fn exists(&self, keys: &Keys) -> Result<Vec<Presence>> {
        let mut answers = Vec::with_capacity(keys.len());
        for start in (0..keys.len()).step_by(MAX_EXISTS_KEYS) {
            let batch = keys.pick(start..keys.len().min(start + MAX_EXISTS_KEYS));
            let codes = self.turn().call("exists", move |client| client.exists(&batch))?;
            // One code for all keys is about the store, and is worth explaining.
            if let Some(&code) = codes.first().filter(|&first| codes.iter().all(|code| code == first)) {
                codes::check("exists", code.into())?;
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
            let keys = keys.pick(batch.clone());
            let sizes = sizes[batch.clone()].to_vec();
            let mut turn = self.turn();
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
            let keys = keys.pick(batch.clone());
            let buffers = &mut buffers[batch];
            let mut codes = self.get_batch(keys.clone(), buffers)?;
            self.retry(&keys, buffers, &mut codes);
            results.extend(codes.into_iter().map(|code| codes::check("get", code)));
        }
        Ok(results)
    }

    fn size(&self, key: &str) -> Option<usize> {
        let keys = Keys::new([key]).ok()?;
        self.turn().call("size", move |client| client.size(&keys)).ok()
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

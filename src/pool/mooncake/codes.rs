//! Mooncake's error codes (`types.h`).

use crate::error::{Error, Result};

const LEASE_EXPIRED: i64 = -707;
const CHECKSUM_MISMATCH: i64 = -801;

/// Whether a read that failed with this code may well succeed at once. A second one takes a new lease.
pub(super) fn is_transient(code: i64) -> bool {
    matches!(code, LEASE_EXPIRED | CHECKSUM_MISMATCH)
}

/// A result that is not negative, or what the code means.
pub(super) fn check(action: &str, code: i64) -> Result<usize> {
    usize::try_from(code).map_err(|_| {
        let meaning = meaning(action, code).map(|meaning| format!(" ({meaning})")).unwrap_or_default();
        Error::Store(format!("Mooncake: {action} failed with code {code}{meaning}"))
    })
}

fn meaning(action: &str, code: i64) -> Option<&'static str> {
    Some(match code {
        -200 if action == "get" => "the value is on disk, and buffer_bytes leaves no room to read it",
        -200 => "no space: every value is leased, or no client lends memory",
        -600 => "an invalid argument, or a value larger than expected",
        -703 => "the value is still being written",
        -704 => "the key does not exist",
        LEASE_EXPIRED => "the read outlasted its lease: raise the master's --default_kv_lease_ttl",
        -800 => "the transfer failed: the client that lent the memory may be gone, or use another protocol",
        CHECKSUM_MISMATCH => "the bytes that came do not match the value's checksum",
        -900 => "the master cannot be reached",
        -901 => "the master did not answer within MC_RPC_TIMEOUT_MS",
        -1700 => "the default tenant's quota is used up",
        -1701 => "the master has tenants but no quota for the default one, the only one of the C interface",
        _ => return None,
    })
}

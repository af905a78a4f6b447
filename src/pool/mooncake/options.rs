//! How to reach a store.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result, ensure};

const ETCD: &str = "etcd://";
const DEFAULT_TENANT: &str = "default";
const NO_TRANSPORT: &str = "rpc_only";

/// How to reach a Mooncake store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MooncakeOptions {
    /// The master's `HOST:PORT`, or `etcd://HOST:PORT;HOST:PORT...` for masters that elect a leader there.
    pub master: String,
    /// The name under which other clients reach this one. Default `127.0.0.1`; change it to lend to other hosts.
    pub local_host: String,
    /// The transfer engine's metadata service. Default `P2PHANDSHAKE`, which needs none.
    pub metadata_server: String,
    /// Mooncake's transport. Default `tcp`. vllm-ascend lends its memory over `ascend`. `rpc_only` starts none,
    /// which is enough for lookups.
    pub protocol: String,
    /// The RDMA devices. Default none.
    pub devices: String,
    /// The NPU of the `ascend` transport. By default it is the current one of the thread that connects.
    pub npu: Option<u32>,
    /// vllm-ascend's `tenant_id`. Mooncake's C interface has only `default`, so any other is refused.
    pub tenant: String,
    /// The memory that this client lends to the store. Default 0: some other client must lend.
    pub lent_bytes: usize,
    /// The memory through which Mooncake reads values that have moved to disk. Default 128 MiB, for any batch.
    pub buffer_bytes: usize,
    /// The longest wait for one batch, and for connecting. Default 10 s.
    pub timeout: Duration,
    /// `libmooncake_store.so` or its folder. By default `ASCEND_SFA_MOONCAKE_LIBRARY` names it; failing that, it is
    /// sought on the loader's path, then in the `mooncake` package of `python3`.
    pub library: Option<PathBuf>,
}

impl MooncakeOptions {
    /// The defaults, for the master at `HOST:PORT`, `mooncake://HOST:PORT` or `etcd://HOST:PORT;HOST:PORT...`.
    pub fn new(address: &str) -> Result<Self> {
        let options = Self {
            master: address.strip_prefix("mooncake://").unwrap_or(address).trim_end_matches('/').to_owned(),
            local_host: "127.0.0.1".into(),
            metadata_server: "P2PHANDSHAKE".into(),
            protocol: "tcp".into(),
            devices: String::new(),
            npu: None,
            tenant: DEFAULT_TENANT.into(),
            lent_bytes: 0,
            buffer_bytes: 128 << 20,
            timeout: Duration::from_secs(10),
            library: None,
        };
        let (_, endpoints) = options.endpoints();
        ensure!(
            !endpoints.is_empty() && endpoints.into_iter().all(is_endpoint),
            "store",
            "expected mooncake://HOST:PORT or etcd://HOST:PORT, got {address:?}"
        );
        Ok(options)
    }

    /// What a client contacts first, and the addresses of which one must answer.
    pub(super) fn endpoints(&self) -> (&'static str, Vec<&str>) {
        match self.master.strip_prefix(ETCD) {
            Some(list) => {
                ("etcd server", list.split([';', ',']).map(str::trim).filter(|at| !at.is_empty()).collect())
            }
            None => ("Mooncake master", vec![&self.master]),
        }
    }

    pub(super) fn moves_values(&self) -> bool {
        self.protocol != NO_TRANSPORT
    }

    /// Refuses a tenant whose keys would all look absent. As in vllm-ascend, a blank one is the default.
    pub(super) fn check_tenant(&self) -> Result<()> {
        match self.tenant.trim() {
            "" | DEFAULT_TENANT => Ok(()),
            tenant => Err(Error::unsupported(
                format_args!("the Mooncake tenant {tenant:?}"),
                "Mooncake's C interface reaches only the default tenant. Share that one; or leave the tenant out \
                 if the master runs without --enable_multi_tenants, since it then ignores tenants",
            )),
        }
    }
}

fn is_endpoint(text: &str) -> bool {
    let Some((host, port)) = text.rsplit_once(':') else { return false };
    let is_host = |c: char| c.is_ascii_alphanumeric() || ".-_:[]%".contains(c);
    !host.is_empty() && host.chars().all(is_host) && port.parse::<u16>().is_ok_and(|port| port > 0)
}

//! Communicators: in-process, HCCL, and one made of the host program's callbacks.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use super::arguments::{Growing, create, growing, required, timeout, write_array};
use super::backend::{SfaBackend, npu};
use super::topology::{SfaTopology, axis_code};
use super::{SfaStatus, c_string, destroy, guard};
use crate::comm::{Collective, Communicator, Pattern, Traffic, hccl, local_ranks};
use crate::error::{Error, Result, ensure};

const LOCAL_TIMEOUT: Duration = Duration::from_secs(120);

/// Every member sends all of its bytes to every member.
pub const SFA_PATTERN_ALL_GATHER: u32 = 0;
/// All shares are of one size, and lie in the members' order.
pub const SFA_PATTERN_ALL_TO_ALL: u32 = 1;
/// Shares have any size, 0 included. Those sent may overlap.
pub const SFA_PATTERN_UNEVEN: u32 = 2;

/// One rank's end of the collectives, for one layer handle.
pub struct SfaComm {
    /// None once a layer has taken it.
    pub(super) unused: Option<Box<dyn Communicator>>,
}

/// What one rank exchanges with one member of its group, which may be itself. Offsets and sizes count bytes.
#[repr(C)]
pub struct SfaShare {
    pub send_offset: usize,
    pub send_bytes: usize,
    pub recv_offset: usize,
    pub recv_bytes: usize,
}

/// One collective, as one member sees it. It is valid during the callback, and its buffers until `wait` returns.
#[repr(C)]
pub struct SfaCollective {
    pub struct_size: usize,
    /// What it carries, for messages.
    pub name: *const c_char,
    /// The `SFA_AXIS_` of the group.
    pub axis: u32,
    /// An `SFA_PATTERN_`. `shares` describes each of them in full.
    pub pattern: u32,
    /// The number of members.
    pub size: usize,
    /// This rank's place among them.
    pub index: usize,
    /// In the backend's memory, as `recv` is.
    pub send: *const c_void,
    pub recv: *mut c_void,
    /// One for each member, in the order of `sfa_topology_group`.
    pub shares: *const SfaShare,
}

/// Collectives that the host program carries. Callbacks run on the thread of the layer's call,
/// return 0 for success, must not call that layer, and must bound their own waits.
#[repr(C)]
pub struct SfaCommCallbacks {
    pub struct_size: usize,
    pub context: *mut c_void,
    /// Begins a collective, ordered after the backend's queued work.
    pub start: Option<unsafe extern "C" fn(context: *mut c_void, collective: *const SfaCollective) -> i32>,
    /// Orders the backend's later work after the collective. May be null if `start` has done so.
    pub wait: Option<unsafe extern "C" fn(context: *mut c_void, collective: *const SfaCollective) -> i32>,
    /// Hears that this rank has failed and will not join the others. May be null.
    pub abort: Option<unsafe extern "C" fn(context: *mut c_void, cause: *const c_char)>,
    /// How many collectives may be started and not yet waited for; 1 by default. Waits come in the order of the
    /// starts. The collectives must run one after another in that order, even those of different groups.
    pub max_in_flight: usize,
}

growing!(SfaCommCallbacks);

impl SfaComm {
    fn new(communicator: impl Communicator + 'static) -> Self {
        Self { unused: Some(Box::new(communicator)) }
    }
}

struct HostCommunicator {
    callbacks: SfaCommCallbacks,
    name: Vec<u8>,
    shares: Vec<SfaShare>,
    traffic: Traffic,
}

// SAFETY: callbacks run only on the thread that the host program itself calls the layer from.
unsafe impl Send for HostCommunicator {}

impl HostCommunicator {
    fn call(
        &mut self,
        role: &str,
        callback: Option<unsafe extern "C" fn(*mut c_void, *const SfaCollective) -> i32>,
        collective: &Collective<'_>,
    ) -> Result<()> {
        let Some(callback) = callback else { return Ok(()) };
        self.name.clear();
        self.name.extend(collective.name.bytes().chain([0]));
        self.shares.clear();
        self.shares.extend((0..collective.size).map(|member| {
            let send = collective.send_range(member);
            let recv = collective.recv_range(member);
            SfaShare {
                send_offset: send.start,
                send_bytes: send.len(),
                recv_offset: recv.start,
                recv_bytes: recv.len(),
            }
        }));
        let described = SfaCollective {
            struct_size: size_of::<SfaCollective>(),
            name: self.name.as_ptr().cast(),
            axis: axis_code(collective.axis),
            pattern: match collective.pattern {
                Pattern::AllGather => SFA_PATTERN_ALL_GATHER,
                Pattern::AllToAll => SFA_PATTERN_ALL_TO_ALL,
                Pattern::Uneven { .. } => SFA_PATTERN_UNEVEN,
            },
            size: collective.size,
            index: collective.index,
            send: collective.send.address().cast(),
            recv: collective.recv.address().cast(),
            shares: self.shares.as_ptr(),
        };
        // SAFETY: the module's contract, and all that `described` points to outlives the call.
        match unsafe { callback(self.callbacks.context, &described) } {
            0 => Ok(()),
            code => {
                Err(Error::collective(collective.name, format_args!("the {role} callback returned {code}")))
            }
        }
    }
}

impl Communicator for HostCommunicator {
    fn max_in_flight(&self) -> usize {
        self.callbacks.max_in_flight.max(1)
    }

    fn start(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.call("start", self.callbacks.start, collective).map(|()| self.traffic.count(collective))
    }

    fn wait(&mut self, collective: &Collective<'_>) -> Result<()> {
        self.call("wait", self.callbacks.wait, collective)
    }

    fn abort(&mut self, cause: &Error) {
        if let Some(abort) = self.callbacks.abort {
            // SAFETY: the module's contract, and the text outlives the call.
            unsafe { abort(self.callbacks.context, c_string(cause).as_ptr()) }
        }
    }

    fn traffic(&self) -> Traffic {
        self.traffic
    }
}

/// Creates the communicators of one pipeline stage in rank order, for a thread each and for host memory.
/// `count` must be `tp * pcp`. A wait ends after `timeout_ms`, or 120 s if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_comm_local(
    topology: Option<&SfaTopology>,
    timeout_ms: u32,
    out: *mut *mut SfaComm,
    count: usize,
) -> SfaStatus {
    guard(|| {
        let topology = &required("topology", topology)?.0;
        ensure!(!out.is_null(), "out", "is null");
        ensure!(
            count == topology.stage_size(),
            "count",
            "must be tp * pcp = {}, got {count}",
            topology.stage_size()
        );
        let ranks = local_ranks(topology, timeout(timeout_ms).unwrap_or(LOCAL_TIMEOUT));
        let handles = ranks.into_iter().map(|rank| Box::into_raw(Box::new(SfaComm::new(rank))));
        // SAFETY: the module's contract.
        unsafe { write_array(handles, out, count, Some(&mut MaybeUninit::uninit())) }
    })
}

/// Joins `rank` to its groups over HCCL, on the backend's stream. Every rank of the stage must call it.
///
/// `broadcast` is called once for each `SFA_AXIS_` of `sfa_topology_collective_axes`, and returns 0 for success.
/// It must copy `bytes` bytes of host memory at `data` from rank `root` to the other members of that group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_comm_hccl(
    backend: Option<&SfaBackend>,
    topology: Option<&SfaTopology>,
    rank: usize,
    broadcast: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            axis: u32,
            root: usize,
            data: *mut c_void,
            bytes: usize,
        ) -> i32,
    >,
    context: *mut c_void,
    out: Option<&mut MaybeUninit<*mut SfaComm>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            let topology = required("topology", topology)?.0;
            let broadcast = required("broadcast", broadcast)?;
            let joined = hccl::connect(&npu(backend)?, &topology, rank, |axis, group, info| {
                // SAFETY: the module's contract, and `info` outlives the call.
                match unsafe {
                    broadcast(context, axis_code(axis), group.rank(0), info.as_mut_ptr().cast(), info.len())
                } {
                    0 => Ok(()),
                    code => Err(Error::collective(
                        "start-up",
                        format_args!("the broadcast callback returned {code}"),
                    )),
                }
            });
            Ok(SfaComm { unused: Some(joined?) })
        })
    })
}

/// A communicator over the host program's own transport. `context` must outlive the layer that takes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sfa_comm_callbacks(
    callbacks: *const SfaCommCallbacks,
    out: Option<&mut MaybeUninit<*mut SfaComm>>,
) -> SfaStatus {
    guard(|| {
        create(out, || {
            // SAFETY: the module's contract.
            let callbacks = unsafe { SfaCommCallbacks::read("callbacks", callbacks) }?;
            required("callbacks.start", callbacks.start)?;
            let (name, shares, traffic) = Default::default();
            Ok(SfaComm::new(HostCommunicator { callbacks, name, shares, traffic }))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sfa_comm_destroy(comm: Option<Box<SfaComm>>) {
    destroy(comm);
}
